"""Gathers the rows of any number of clinical tables into one record a patient."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from dataset_builder.answers import answer_key
from dataset_builder.clinical.formats import FORMATS, RULES, Format, detect_format, real_values
from dataset_builder.clinical.survival import FollowUp, days_per_unit, merge_follow_ups, read_days, read_events
from w2t_hf.tables import TABLE_SUFFIXES, column_key, find_column, read_table

SURVIVAL, VITAL_STATUS = "survival", "vital_status"
Note = Callable[[str], None]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClinicalRecord:
    """`time` is in days. It is None when no table gives one, even if `event` is known."""

    fields: dict[str, str] = field(default_factory=dict)
    time: float | None = None
    event: bool | None = None


def read_clinical(
    paths: Iterable[str | Path],
    *,
    id_column: str | None = None,
    fields: Sequence[str] = (),
    time_column: str | None = None,
    event_column: str | None = None,
    time_unit: str | None = None,
    event_value: str | None = None,
    note: Note = logger.warning,
) -> dict[str, ClinicalRecord]:
    """Read files and folders. Known formats need no options; `note` hears of everything that is left out."""
    if bool(time_column) != bool(event_column) or ((time_unit or event_value) and not time_column):
        raise ValueError(
            "Survival needs both --time-column and --event-column: a time means nothing without its event."
        )
    asked = [column_key(name) for name in fields]
    if time_column and SURVIVAL in asked:
        asked.remove(SURVIVAL)
    values: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    follow_ups: dict[str, list[FollowUp]] = {}
    found: set[str] = set()
    all_columns: dict[str, None] = {}
    for path, table, layout, ids in _tables(paths, id_column, note):
        all_columns |= dict.fromkeys(table.columns)
        for patient in ids.values():
            follow_ups.setdefault(patient, [])
        for name, column in _field_columns(table, layout, asked).items():
            found.add(name)
            for line, value in _cells(table, column).items():
                if value:
                    values[name][ids[line]].append(RULES["spellings"].get(value.casefold(), value))
        try:
            if time_column and event_column:
                own = {name: find_column(table.columns, name) for name in (time_column, event_column)}
                found.update(name for name, column in own.items() if column)
                rows = _own_follow_ups(table, own[time_column], own[event_column], time_unit, event_value)
            else:
                rows = _known_follow_ups(table, layout)
                found.update((SURVIVAL, VITAL_STATUS) if rows else ())
        except ValueError as error:
            raise ValueError(f"{path}, {error}") from None
        for line, follow_up in rows.items():
            follow_ups[ids[line]].append(follow_up)
    if missing := [name for name in (*asked, time_column, event_column) if name and name not in found]:
        raise ValueError(f"No table has the column {', '.join(missing)}. The columns are: {', '.join(all_columns)}.")
    if not found:
        raise ValueError(
            f"Name the columns to ask about with --fields, or with --time-column and --event-column. "
            f"The columns are: {', '.join(all_columns)}."
        )
    answers = {name: _settle(name, by_patient, note) for name, by_patient in values.items()}
    survival = _settle_survival(follow_ups, note)
    if not time_column and (not asked or VITAL_STATUS in asked):
        statuses = {True: "Dead", False: "Alive"}
        derived = {patient: statuses[event] for patient, (_, event) in survival.items() if event is not None}
        answers[VITAL_STATUS] = answers.get(VITAL_STATUS, {}) | derived
    if not time_column and asked and SURVIVAL not in asked:
        survival = dict.fromkeys(survival, FollowUp(None, None))
    return {
        patient: ClinicalRecord({name: known[patient] for name, known in answers.items() if patient in known}, *outcome)
        for patient, outcome in survival.items()
    }


def name_some(items: Iterable[object]) -> str:
    names = list(map(str, items))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _tables(
    paths: Iterable[str | Path], id_column: str | None, note: Note
) -> Iterator[tuple[Path, pd.DataFrame, Format | None, dict[int, str]]]:
    """Each table with its format and the patient on each line. A folder may hold other tables too."""
    spellings: dict[str, str] = {}
    for given in map(Path, paths):
        files = [given]
        if given.is_dir():
            files = [file for file in sorted(given.rglob("[!.~]*")) if file.suffix.lower() in TABLE_SUFFIXES]
        skipped, columns = [], []
        for path in files:
            table = read_table(path)
            layout, columns = detect_format(table.columns), list(table.columns)
            column = find_column(columns, id_column or (layout.id if layout else ""))
            if column is None:
                skipped.append(path.name)
                continue
            if layout and layout.extra_header_rows:
                table = table[~table[find_column(columns, layout.id)].str.fullmatch(layout.extra_header_rows)]
            ids = {line: spellings.setdefault(cell.casefold(), cell) for line, cell in _cells(table, column).items()}
            if nameless := [line for line, patient in ids.items() if not patient]:
                note(f"{path}: left out for want of an id: line {name_some(nameless)}.")
            yield path, table.drop(nameless), layout, {line: patient for line, patient in ids.items() if patient}
        if len(skipped) == len(files):
            known = ", ".join(dict.fromkeys(layout.name.partition(",")[0] for layout in FORMATS))
            cause = f"has no column {id_column}" if id_column else f"is in none of the known formats ({known})"
            fix = "Name the column of patient ids with `w2t dataset from-clinical --id-column`."
            raise ValueError(
                f"{given} {cause}. {fix} The columns are: {', '.join(columns)}."
                if files
                else f"{given} holds no CSV, TSV or xlsx table."
            )
        if skipped:
            note(f"{given}: skipped for want of a column of patient ids: {name_some(skipped)}.")


def _cells(table: pd.DataFrame, column: str | None) -> dict[int, str]:
    cells = real_values(table[column].tolist()) if column else [""] * len(table)
    return dict(zip(table.index, cells, strict=True))


def _field_columns(table: pd.DataFrame, layout: Format | None, asked: list[str]) -> dict[str, str]:
    """Field to column. A name that the user asks for is one of the format's fields, or else a column."""
    known = layout.fields if layout else {}
    # A registry's vital status comes from all its follow-ups together, not from the column of one table.
    names = [name for name in asked or known if not (layout and name in (SURVIVAL, VITAL_STATUS))]
    columns = {name: find_column(table.columns, *known.get(name, ()), name) for name in names}
    return {name: column for name, column in columns.items() if column}


def _own_follow_ups(
    table: pd.DataFrame, time: str | None, event: str | None, unit: str | None, event_value: str | None
) -> dict[int, FollowUp]:
    if not time and not event:
        return {}
    if not time or not event:
        raise ValueError(
            f"column {time or event} has no {'event' if time else 'time'} column beside it. Check --time-column and "
            f"--event-column against the columns: {', '.join(table.columns)}."
        )
    days = read_days(_cells(table, time), time, days_per_unit(time, unit))
    events = read_events(_cells(table, event), event, event_value)
    return {line: FollowUp(days[line], events[line]) for line in table.index}


def _known_follow_ups(table: pd.DataFrame, layout: Format | None) -> dict[int, FollowUp]:
    if not layout or not (event := find_column(table.columns, layout.event)):
        return {}
    events = read_events(_cells(table, event), event, None)
    living, dead = (
        read_days(_cells(table, find_column(table.columns, name)), name, layout.days_per_unit)
        for name in (layout.time, layout.death_time or layout.time)
    )
    return {line: FollowUp((dead if event else living)[line], event) for line, event in events.items()}


def _settle(name: str, by_patient: dict[str, list[str]], note: Note) -> dict[str, str]:
    """One answer a patient, in the spelling that the column uses most."""
    spellings: dict[str, str] = {}
    for value, _ in Counter(value for values in by_patient.values() for value in values).most_common():
        spellings.setdefault(answer_key(value), value)
    distinct = {patient: {spellings[answer_key(value)] for value in values} for patient, values in by_patient.items()}
    if torn := [patient for patient, values in distinct.items() if len(values) > 1]:
        note(f"{name}: left out for {len(torn)} patients whose rows disagree: {name_some(torn)}.")
    return {patient: values.pop() for patient, values in distinct.items() if len(values) == 1}


def _settle_survival(follow_ups: dict[str, list[FollowUp]], note: Note) -> dict[str, FollowUp]:
    merged, unusable, torn = {}, [], []
    for patient, rows in follow_ups.items():
        time, event = merge_follow_ups(rows)
        if time is not None and time < 0:
            time = None
        if time is None and any(row != (None, None) for row in rows):
            unusable.append(patient)
        if event and time is not None and any(row.event is not None and (row.time or 0) > time + 1 for row in rows):
            torn.append(patient)
        merged[patient] = FollowUp(time, event)
    if unusable:
        note(
            f"survival: left out for {len(unusable)} patients whose event is missing, or whose time is missing or "
            f"negative: {name_some(unusable)}."
        )
    if torn:
        note(
            f"survival: {len(torn)} patients have a row dated after their first event, which stands: {name_some(torn)}."
        )
    return merged
