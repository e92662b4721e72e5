"""The questions that `w2t predict` puts to every patient."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dataset_builder.records import (
    CHOICE_COLUMNS,
    JSON_SUFFIXES,
    as_text,
    column_options,
    json_records,
    listed_options,
)
from w2t_hf.tables import find_column, read_table, read_text
from w2t_hf.tasks import Task


def own_questions(tasks: Mapping[str, Task]) -> list[dict[str, Any]]:
    questions = [
        {"question": task.questions[0] if task.questions else "", "task": task.name}
        for task in tasks.values()
        if task.kind in ("label", "survival", "caption")
    ]
    if not questions:
        raise ValueError("This checkpoint has no label, survival or caption task of its own. Give --questions.")
    return questions


def read_questions(path: Path) -> list[dict[str, Any]]:
    """The distinct questions of a text file, one a line, or of a table or JSON in the form of a QA file."""
    if path.suffix.lower() == ".txt":
        records = [("", {"question": line}) for line in read_text(path).splitlines() if line.strip()]
    elif path.suffix.lower() in JSON_SUFFIXES:
        records = list(json_records(path))
    else:
        records = [(f"line {n}", row) for n, row in read_table(path, required=["question"]).to_dict("index").items()]
    distinct = {}
    for place, record in records:
        try:
            if not (question := as_text(record.get("question"))):
                raise ValueError("there is no Question. Fill it in, or remove the entry.")
            options = listed_options(record.get(find_column(record, *CHOICE_COLUMNS) or "")) or column_options(record)
        except ValueError as problem:
            raise ValueError(f"{path}, {place}: {problem}") from None
        choices = list(filter(None, options))
        distinct[question, *choices] = {"question": question, "choices": choices}
    if not distinct:
        raise ValueError(f"{path} holds no question.")
    return list(distinct.values())
