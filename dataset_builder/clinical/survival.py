"""Reads columns of times and events, and merges a patient's follow-ups. What is ambiguous is refused."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dataset_builder.clinical.formats import RULES
from w2t_hf.tables import column_key

_NUMBER = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d{1,2})?) ?([a-z]*)", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_SURELY_DECIMAL = re.compile(r"([.,])(?!\d{3}(?!\d))\d")


class FollowUp(NamedTuple):
    time: float | None
    event: bool | None


def merge_follow_ups(follow_ups: Iterable[FollowUp]) -> FollowUp:
    """The first event if there was one, or else the last time that the patient was known to be without it."""
    known = [follow_up for follow_up in follow_ups if follow_up.event is not None]
    if not known:
        return FollowUp(None, None)
    event = any(follow_up.event for follow_up in known)
    times = [follow_up.time for follow_up in known if follow_up.event == event and follow_up.time is not None]
    return FollowUp((min if event else max)(times, default=None), event)


def days_per_unit(column: str, unit: str | None) -> float:
    """The unit that the user gave, or that the column's name states."""
    units = RULES["days_per"]
    stated = [name for name in units if re.search(rf"(?<![a-z]){name}?(?![a-z])|{name}$", column)]
    if unit is None and len(stated) != 1:
        raise ValueError(f"column {column} does not name its unit. Add --time-unit with one of: {', '.join(units)}.")
    if unit is not None and unit not in units:
        raise ValueError(f"--time-unit is {unit!r}. Use one of: {', '.join(units)}.")
    if unit is not None and stated and unit not in stated:
        raise ValueError(f"column {column} says {stated[0]}, but --time-unit says {unit}. Correct one of them.")
    return units[unit or stated[0]]


def read_days(cells: Mapping[int, str], column: str, days_per: float) -> dict[int, float | None]:
    """Days by line number."""
    decimal_marks = {match[1] for cell in cells.values() if (match := _SURELY_DECIMAL.search(cell))}
    if days_per > 1:
        decimal_marks.add(".")  # Nobody is followed for a thousand months.
    days: dict[int, float | None] = dict.fromkeys(cells)
    for line, cell in cells.items():
        if not cell:
            continue
        match = _NUMBER.fullmatch(cell)
        unit = match[2].lower().rstrip("s") + "s" if match and match[2] else None
        if not match or (unit and RULES["days_per"].get(unit) != days_per):
            raise ValueError(
                f"line {line}: {column} is {cell!r}. It must be the length of follow-up as a plain number in the "
                "column's unit, or be empty."
            )
        if (grouped := _MAYBE_THOUSANDS.fullmatch(match[1])) and grouped[1] not in decimal_marks:
            raise ValueError(
                f"line {line}: {column} is {cell!r}, where '{grouped[1]}' may mark thousands or decimals. "
                "Save the column without thousands separators."
            )
        days[line] = round(float(match[1].replace(",", ".")) * days_per, 1)
    return days


def read_events(cells: Mapping[int, str], column: str, event_value: str | None) -> dict[int, bool | None]:
    """Whether the event happened, by line number."""
    keys = {cell: _event_key(cell) for cell in cells.values() if cell}
    found = ", ".join(sorted(keys)[:8])
    if event_value is not None:
        if len(set(keys.values()) | {_event_key(event_value)}) > 2:
            raise ValueError(
                f"column {column} holds {found}. With --event-value it may hold {event_value!r} and one other value."
            )
        meanings = {key: key == _event_key(event_value) for key in keys.values()}
    else:
        codes = RULES["event_codes"]
        meanings = RULES["event_words"] | ({} if re.search(codes["reversed_name"], column) else codes["values"])
    for line, cell in cells.items():
        if cell and keys[cell] not in meanings:
            raise ValueError(
                f"line {line}: it is not clear whether {cell!r} in column {column} means that the event happened. "
                f"The column holds {found}. Name the value that does with --event-value."
            )
    return {line: meanings[keys[cell]] if cell else None for line, cell in cells.items()}


def _event_key(cell: str) -> str:
    """'1.0' is '1'. cBioPortal's '1:DECEASED' is its word if we know that, or else its code."""
    code, _, word = cell.removesuffix(".0").casefold().partition(":")
    word = column_key(word).replace("_", " ")
    return word if word in RULES["event_words"] else code.strip()
