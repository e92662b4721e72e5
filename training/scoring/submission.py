"""Reads any system's predictions, and gives each its true answer and its task."""

import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from dataset_builder.answers import answer_key, match_option
from dataset_builder.changes import Changes
from dataset_builder.folder import SlideDataset
from dataset_builder.pairs import Pair, parse_event
from dataset_builder.survival import add_outcomes
from dataset_builder.task_table import (
    describe_tasks,
    find_labels,
    find_survival,
    name_tasks,
    others_as_text,
    unify_spellings,
)
from dataset_builder.wording import load_knowledge
from training.scoring.study import Answer, Row, column
from w2t_hf.patients import barcode_patient, site_of
from w2t_hf.tables import clean_text, column_key, read_text
from w2t_hf.tasks import Task

_ANSWER_KEYS = ("prediction", "generated", "probabilities", "risk")
# The benchmark's own files, with a prediction added, work as they are.
_ALIASES = {"id": "patient_id", "choice": "choices"}


class Submission(NamedTuple):
    rows: list[Row]
    answers: list[Answer]
    tasks: dict[str, Task]
    notes: list[str]


def read_submission(path: Path, dataset: SlideDataset | None) -> Submission:
    lines = _read_lines(path)
    folds: dict[str, Any] = {}
    for number, line in lines.items():
        if folds.setdefault(line["patient_id"], line.get("fold")) != line.get("fold"):
            raise ValueError(f"{path}, line {number}: {line['patient_id']} is in two folds. A patient belongs in one.")
    if None in folds.values() and len(set(folds.values())) > 1:
        raise ValueError(f"{path} gives some patients a fold and others none. Give it on every line or on none.")
    return _join(path, lines, dataset) if dataset else _stand_alone(path, lines)


def _join(path: Path, lines: dict[int, Row], dataset: SlideDataset) -> Submission:
    """The truth is the dataset's. A question that the file skips is wrong, so skipping hard ones gains nothing."""
    splits = {split: dataset.rows(split) for split in dataset.splits}
    waiting: dict[tuple[str, str], list[Row]] = {}
    for row in (row for rows in splits.values() for row in rows):
        waiting.setdefault(_identity(row), []).append(row)
    rows, answers, unmatched = [], [], []
    for number, line in lines.items():
        options = set(map(answer_key, line["choices"]))
        candidates = waiting.get(_identity(line), [])
        fitting = [row for row in candidates if not options or options == set(map(answer_key, row["choices"]))]
        if not fitting:
            unmatched.append(number)
            continue
        candidates.remove(row := fitting[0])
        # A letter counts along the options as the system saw them.
        rows.append(row | {"choices": line["choices"] or row["choices"], "fold": line.get("fold")})
        answers.append(_answer(line))
    if not rows:
        raise ValueError(
            f"No line of {path} has the patient_id and question of a row of {dataset.name}. Check --dataset."
        )
    folds, tasks = {row["patient_id"]: row["fold"] for row in rows}, set(column(rows, "task"))
    skipped = [row for left in waiting.values() for row in left if row["patient_id"] in folds and row["task"] in tasks]
    rows += [row | {"fold": folds[row["patient_id"]]} for row in skipped]
    answers += [{"prediction": ""}] * len(skipped)
    notes = []
    if unmatched:
        notes.append(
            f"Left out, as repeated or not in the dataset: {len(unmatched):,} lines, from line {unmatched[0]}."
        )
    if skipped:
        notes.append(f"Counted as empty answers: {len(skipped):,} questions about these patients that the file skips.")
    for split, members in splits.items():
        patients = {row["patient_id"] for row in members if row["task"] in tasks}
        if 0 < (covered := len(patients & folds.keys())) < len(patients):
            notes.append(f"The file covers only {covered:,} of the {len(patients):,} patients of the {split} split.")
    return Submission(rows, answers, dataset.tasks, notes)


def _stand_alone(path: Path, lines: dict[int, Row]) -> Submission:
    """The truth is the file's own, and its tasks are worked out as a dataset's are."""
    pairs, rows = [], list(lines.values())
    for at, (number, line) in enumerate(lines.items()):
        if not line.get("answer") and "time" not in line:
            raise ValueError(f"{path}, line {number}: there is no true answer. Add `answer`, or give --dataset.")
        known = {key: line[key] for key in ("task", "time", "event") if key in line}
        answer = line.get("answer", "")
        answer = match_option(answer, line["choices"]) or answer
        pairs.append(
            Pair(line["patient_id"], line["question"], answer, tuple(line["choices"]), source=str(at), **known)
        )
    knowledge, changes = load_knowledge(), Changes()
    declared = {column_key(pair.task) for pair in pairs if pair.task}
    pairs = name_tasks(pairs, knowledge)
    survival = find_survival(pairs, knowledge)
    labels = find_labels(pairs, survival, declared, knowledge)
    pairs = others_as_text(pairs, labels | survival)
    pairs = unify_spellings(add_outcomes(pairs, survival, {}, knowledge, changes), labels, changes)
    if not pairs:
        raise ValueError(f"{path} has only survival rows that lack a time or an event. Add `time` and `event`.")
    kept = [
        rows[int(pair.source)]
        | {"answer": pair.answer, "task": pair.task, "time": pair.time, "event": pair.event}
        | {"site": rows[int(pair.source)].get("site") or site_of(pair.id)}
        for pair in pairs
    ]
    dropped = len(rows) - len(kept)
    notes = [f"Left out: {dropped:,} survival rows that lack a time or an event."] * bool(dropped)
    return Submission(kept, list(map(_answer, kept)), describe_tasks(pairs, survival, knowledge), notes)


def _identity(row: Row) -> tuple[str, str]:
    return row["patient_id"].casefold(), "" if row.get("task") == "caption" else answer_key(row["question"])


def _answer(line: Row) -> Answer:
    return {key: line[key] for key in _ANSWER_KEYS if key in line}


def _read_lines(path: Path) -> dict[int, Row]:
    lines = {}
    for number, text in enumerate(read_text(path).split("\n"), 1):
        try:
            if text.strip():
                lines[number] = _parse(text)
        except ValueError as problem:
            raise ValueError(f"{path}, line {number}: {problem}") from None
    if not lines:
        raise ValueError(f"{path} is empty. It needs one JSON object a line, with patient_id, question and prediction.")
    return lines


def _parse(text: str) -> Row:
    try:
        # Numbers stay as they were written: a grade of 1.10 is not 1.1. NaN is how pandas writes a missing value.
        record = json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)
    except json.JSONDecodeError:
        record = None
    if not isinstance(record, dict):
        raise ValueError("this is not a JSON object. Write one whole object on each line (JSON Lines).")
    record = {_key(key): value for key, value in record.items()}
    needed = {"patient_id", "prediction" if record.get("risk") is None else "risk"}
    if missing := (needed | {"question"} if _key(str(record.get("task"))) != "caption" else needed) - record.keys():
        raise ValueError(f"there is no {' or '.join(sorted(missing))}. Its keys are: {', '.join(record)}.")
    line: Row = {"patient_id": "", "question": "", "choices": [], "prediction": ""}
    for key, (read, expected) in _FIELDS.items():
        if record.get(key) is not None and (record[key] != "" or key == "generated"):
            try:
                line[key] = read(record[key])
            except (TypeError, ValueError, AttributeError):
                raise ValueError(f"{key} is {json.dumps(record[key])[:60]}. It must be {expected}.") from None
    if not line["patient_id"]:
        raise ValueError("patient_id is empty. Intervals resample patients, so each line needs one.")
    return line | {"patient_id": barcode_patient(line["patient_id"]) or line["patient_id"]}


@cache
def _key(name: str) -> str:
    return _ALIASES.get(column_key(name), column_key(name))


def _checked(value: Any, is_valid: bool) -> Any:
    if not is_valid:
        raise ValueError
    return value


def _text(value: Any) -> str:
    return clean_text(_checked(str(value), isinstance(value, str | bool)))


def _number(value: Any, least: float = -math.inf) -> float:
    return _checked(float(value), math.isfinite(float(value)) and float(value) >= least)


_FIELDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(("patient_id", "site", "question", "answer", "prediction", "generated"), (_text, "text")),
    "task": (lambda value: column_key(_text(value)), "a name"),
    "fold": (lambda value: _text(value).removesuffix(".0"), "a number or a name"),
    "choices": (lambda value: list(map(_text, _checked(value, isinstance(value, list)))), "a list of options"),
    "probabilities": (
        lambda value: {label: _number(p, least=0) for label, p in value.items()},
        "an object that maps each label to a probability, not to a logit",
    ),
    "synthetic": (lambda value: _checked(value, isinstance(value, bool)), "true or false"),
    "risk": (_number, "a number"),
    "time": (lambda value: _number(value, least=0), "a number of days, 0 or more"),
    "event": (lambda value: _checked(event := parse_event(_text(value)), event is not None), "true or false"),
}
