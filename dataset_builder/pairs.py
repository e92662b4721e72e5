"""A question with its answer, and the files that hold them: JSON, JSON Lines and tables."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from dataset_builder.records import (
    CHOICE_COLUMNS,
    JSON_SUFFIXES,
    NotQuestionsError,
    as_text,
    column_options,
    json_records,
    listed_options,
)
from w2t_hf.files import write_text
from w2t_hf.patients import PATIENT_COLUMNS, SLIDE_COLUMNS, split_name
from w2t_hf.tables import TABLE_SUFFIXES, column_key, find_column, read_table

_EVENTS = {
    **dict.fromkeys(("1", "1_0", "true", "yes", "dead", "deceased"), True),
    **dict.fromkeys(("0", "0_0", "false", "no", "alive", "living", "censored"), False),
}
# A patient column comes first: to pass it over would let one patient's slides straddle splits.
# SlideBench's ID is a row number, so a slide column comes next.
_ID_COLUMNS = (*PATIENT_COLUMNS[:3], *SLIDE_COLUMNS[:3], "id", *SLIDE_COLUMNS[3:], *PATIENT_COLUMNS[3:])


@dataclass(frozen=True)
class Pair:
    """`id` names a patient or a slide. `choices` is empty for an open question. `time` is in days."""

    id: str
    question: str
    answer: str
    choices: tuple[str, ...] = ()
    task: str | None = None
    subject: str | None = None
    time: float | None = None
    event: bool | None = None
    origin: str | None = None
    split: str | None = None
    label: str | None = None
    # Where it was read, for messages: the file's name, and a line or a pair's number.
    source: str = field(default="", compare=False)

    def to_record(self) -> dict[str, Any]:
        """The benchmark's own form, with further keys where they are set."""
        record = {"Id": self.id, "Question": self.question, "Choice": list(self.choices) or None, "Answer": self.answer}
        for name in ("task", "subject", "time", "event", "origin", "split", "label"):
            record[name.title()] = getattr(self, name)
        return {key: value for key, value in record.items() if value is not None}


def write_pairs(path: str | Path, pairs: Iterable[Pair]) -> None:
    """Write JSON or JSON Lines, by suffix, one pair a line."""
    suffix = Path(path).suffix.lower()
    if suffix not in JSON_SUFFIXES:
        raise ValueError(f"Pairs are written as JSON. Give {path} the suffix .json or .jsonl.")
    lines = [json.dumps(pair.to_record(), ensure_ascii=False, allow_nan=False) for pair in pairs]
    write_text(path, "[\n" + ",\n".join(lines) + "\n]\n" if suffix == ".json" else "\n".join([*lines, ""]))


def read_pairs(path: str | Path) -> list[Pair]:
    """Read one file. Nothing is repaired or left out: a missing answer is ''."""
    return _read(Path(path), captions=False)


def read_captions(path: str | Path) -> list[Pair]:
    """Read ids and captions. Any prompt is left behind, since it may name the organ."""
    return _read(Path(path), captions=True)


def read_sources(paths: Iterable[str | Path]) -> tuple[dict[Path, list[Pair]], list[Path]]:
    """Read files and folders. Gives the pairs of each file, and the files in folders that hold no questions."""
    found: dict[Path, list[Pair]] = {}
    skipped = []
    for path in map(Path, paths):
        if not path.is_dir():
            found[path.resolve()] = read_pairs(path)
            continue
        files = [file for file in sorted(path.iterdir()) if file.is_file() and not file.name.startswith((".", "~$"))]
        for file in files:
            try:
                found[file.resolve()] = read_pairs(file)
            except NotQuestionsError:
                skipped.append(file)
            except ValueError:
                # A .txt file may be prose, which is no table at all.
                if file.suffix.lower() != ".txt":
                    raise
                skipped.append(file)
        if not any(file.resolve() in found for file in files):
            raise ValueError(f"{path} holds no JSON, JSON Lines, CSV or xlsx file with Id, Question and Answer.")
    return found, skipped


def _read(path: Path, *, captions: bool) -> list[Pair]:
    is_table = path.suffix.lower() in (*TABLE_SUFFIXES, ".xls", ".ods")
    if is_table:
        records = [(f"line {line}", row) for line, row in read_table(path).to_dict("index").items()]
    elif path.suffix.lower() in JSON_SUFFIXES:
        records = list(json_records(path))
    else:
        path.stat()
        raise NotQuestionsError(f"{path} is not a file of questions. Use .json, .jsonl, .csv, .tsv or .xlsx.")
    keys = tuple(dict.fromkeys(key for _, record in records for key in record))
    # A review sheet lies beside the pairs that it judges, and would bring back the ones that were turned down.
    if {"verdict", "corrected_answer"} <= set(keys):
        raise NotQuestionsError(f"{path} is a review sheet. Apply it with `w2t dataset apply-review`.")
    columns = _columns(keys, captions)
    missing = [name.title() for name in ("id", "question", "answer")[:: 1 + captions] if not columns[name]]
    if records and missing:
        needed = " or ".join(missing).replace("Answer", "Caption" if captions else "Answer")
        # Half of a question file is a mistake to report, even in a folder of other things.
        error = ValueError if columns["question"] or find_column(keys, "answer") else NotQuestionsError
        raise error(f"{path} has no {needed}. Its keys or columns are: {', '.join(keys)}.")
    for name in (columns["id"], columns["question"], columns["answer"]) if is_table else ():
        if f"{name}_2" in keys and any(record[name] != record[f"{name}_2"] for _, record in records):
            raise ValueError(f"{path} has two columns named {name}. Remove or rename one.")
    # 'B' can be an option's text, too. In a table whose answers are all letters, it is a letter.
    closed = [record for _, record in records if is_table and len(column_options(record)) > 1]
    lettered = bool(closed) and all(len(record[columns["answer"]]) <= 1 for record in closed)
    pairs = []
    for place, record in records:
        try:
            pairs.append(_to_pair(record, f"{path.name}, {place}", captions=captions, lettered=lettered))
        except ValueError as problem:
            raise ValueError(f"{path}, {place}: {problem}") from None
    return pairs


@cache
def _columns(keys: tuple[str, ...], captions: bool) -> dict[str, Any]:
    return {
        "id": find_column(keys, *_ID_COLUMNS),
        "question": None if captions else find_column(keys, "question"),
        "answer": find_column(keys, *(("caption", "report", "text") if captions else ("correct_answer",)), "answer"),
        "choices": find_column(keys, *CHOICE_COLUMNS),
        "label": find_column(keys, "label", "tumor", "tumour", "tumor_type", "tumour_type"),
    }


def parse_days(text: str) -> float | None:
    """A plain number, with or without 'days'. '1,234' is none, as it could mean either of two."""
    match = re.fullmatch(r"([+-]?\d+(?:\.\d*)?(?:e[+-]?\d+)?) ?(?:days?|d)?\.?", text, re.IGNORECASE)
    return float(match[1]) if match and math.isfinite(float(match[1])) else None


def parse_event(text: str) -> bool | None:
    return _EVENTS.get(column_key(text))


def _to_pair(record: Mapping[str, Any], source: str, *, captions: bool, lettered: bool) -> Pair:
    columns = _columns(tuple(record), captions)

    def get(name: str) -> str:
        return as_text(record.get(columns.get(name, name)))

    def parsed(name: str, parse: Any, expected: str) -> Any:
        value = parse(text) if (text := get(name)) else None
        if text and value is None:
            raise ValueError(f"{name.title()} is {text!r}. Use {expected}.")
        return value

    answer = get("answer")
    listed = record.get(columns["choices"])
    options = [] if captions else listed_options(listed) or column_options(record)
    # A letter is resolved here if its meaning would be lost with the options' own keys, or with a gap among them.
    if lettered or (answer not in options and (isinstance(listed, dict) or not all(options))):
        letters = map(str.lower, listed) if isinstance(listed, dict) else ascii_lowercase
        answer = dict(zip(letters, options, strict=False)).get(answer.lower(), answer)
    return Pair(
        id=get("id"),
        question=get("question"),
        answer=answer,
        choices=tuple(filter(None, options)),
        task="caption" if captions else get("task") or None,
        subject=get("subject") or None,
        time=parsed("time", parse_days, "a number of days, such as 1234.5"),
        event=parsed("event", parse_event, "1 if the event happened and 0 if it did not"),
        origin=get("origin") or None,
        split=parsed("split", split_name, "train, validation or test"),
        label=get("label") or None,
        source=source,
    )
