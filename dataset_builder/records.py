"""The records of a file of questions, and the text and options in them."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from w2t_hf.tables import clean_text, column_key, find_column, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CHOICE_COLUMNS = ("choice", "choices", "options")


class NotQuestionsError(ValueError):
    """The file is readable, but holds something else."""


def json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """A list, an object that wraps one, or one object after another."""
    text, values, position = read_text(path), [], 0
    # Numbers stay as they were written: a grade of 1.10 is not 1.1.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_object)
    start = re.compile(r"\S")
    while found := start.search(text, position):
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}).") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if isinstance(value, dict) and "answer" not in map(_key, value):
            lists = [item for item in value.values() if item and isinstance(item, list) and isinstance(item[0], dict)]
            value = lists[0] if len(lists) == 1 else value
        values += value if isinstance(value, list) else [value]
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            error_type = ValueError if any(isinstance(other, dict) for other in values) else NotQuestionsError
            raise error_type(f"{path}, pair {number}: expected an object with Id, Question and Answer.")
        yield f"pair {number}", {_key(key): item for key, item in value.items()}


def _object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in items:
        if record.setdefault(key, value) != value:
            raise ValueError(f"an object has {key} twice: {record[key]!r} and {value!r}. Keep one.")
    return record


_key = cache(column_key)


@cache
def _option_columns(keys: tuple[str, ...]) -> list[str]:
    columns = []
    for number, letter in enumerate(ascii_lowercase, 1):
        names = [f"{prefix}_{mark}" for prefix in ("option", "choice") for mark in (letter, number)]
        if not (column := find_column(keys, letter, *names)):
            break
        columns.append(column)
    return columns


def column_options(record: Mapping[str, Any]) -> list[str]:
    """The option columns in order, with any gaps, so that letters keep their meaning."""
    options = [as_text(record[column]) for column in _option_columns(tuple(record))]
    return options if any(options) else []


def as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"expected text, but found {json.dumps(value)[:60]}.")
    return "" if value is None else clean_text(str(value))


def listed_options(value: Any) -> list[str]:
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value, parse_int=str, parse_float=str)
        except json.JSONDecodeError:
            value = None
        if not isinstance(value, list):
            raise ValueError('Choice must be a list such as ["yes", "no"]. A table can use columns A, B, C and D.')
    elif not isinstance(value, list | dict):
        return []
    return [as_text(option) for option in (value.values() if isinstance(value, dict) else value)]
