"""Reads reports from a table or a folder of text files, and builds the prompts that carry them."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dataset_builder.clinical.formats import real_values
from dataset_builder.llm import PromptRefusedError
from dataset_builder.pairs import read_captions
from w2t_hf.patients import barcode_patient, slide_key
from w2t_hf.tables import clean_text, column_key, read_table, read_text

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
LONGEST_REPORT = 30_000


class Source(NamedTuple):
    id: str
    text: str
    place: str
    label: str | None = None


def read_reports(path: str | Path, *, id_column: str | None = None, text_column: str | None = None) -> list[Source]:
    """Every row or .txt file, empty ones included. A placeholder such as "N/A" counts as empty."""
    path = Path(path)
    if bool(id_column) != bool(text_column):
        raise ValueError("Give --id-column and --text-column together.")
    if path.is_dir():
        files = [file for file in sorted(path.rglob("[!.]*")) if file.suffix.lower() == ".txt"]
        reports = [Source(clean_text(file.stem), clean_text(read_text(file)), file.name) for file in files]
    elif id_column and text_column:
        table = read_table(path, required=(id_column, text_column))
        rows = table[[column_key(id_column), column_key(text_column)]].itertuples()
        reports = [Source(id_, text, f"{path.name}, line {line}") for line, id_, text in rows]
    else:
        try:
            reports = [Source(pair.id, pair.answer, pair.source, pair.label) for pair in read_captions(path)]
        except ValueError as error:
            hint = " Name them with --id-column and --text-column." if " has no " in str(error) else ""
            raise ValueError(f"{error}{hint}") from None
    values = real_values([report.text for report in reports])
    if not any(values):
        raise ValueError(
            f"{path} holds no report. Give a table of ids and texts, or a folder of .txt files named by id."
        )
    if nameless := next((report for report in reports if not report.id), None):
        raise ValueError(f"{nameless.place}: the id is empty. Fill it in, or remove the row.")
    return [report if value else report._replace(text="") for report, value in zip(reports, values, strict=True)]


def texts_for(ids: Iterable[str], reports: Iterable[Source]) -> dict[str, str]:
    """The text of each id that has any. A patient's barcode finds the reports of its slides, and the reverse."""
    found: dict[str, list[str]] = {}
    for report in reports:
        if report.text:
            found.setdefault(barcode_patient(report.id) or slide_key(report.id), []).append(report.text)
    return {id_: "\n\n".join(texts) for id_ in ids if (texts := found.get(barcode_patient(id_) or slide_key(id_)))}


def conversation(instruction: str, examples: Iterable[Iterable[str]], text: str) -> list[dict[str, str]]:
    """The examples are earlier turns. The instruction opens the first, as some models take no system message."""
    if not text:
        raise PromptRefusedError("The text is empty.")
    if len(text) > LONGEST_REPORT:
        raise PromptRefusedError(f"The text has {len(text):,} characters, and the limit is {LONGEST_REPORT:,}.")
    turns = [*(turn.strip() for example in examples for turn in example), text]
    turns[0] = f"{instruction.strip()}\n\n{turns[0]}"
    return [{"role": "assistant" if at % 2 else "user", "content": turn} for at, turn in enumerate(turns)]
