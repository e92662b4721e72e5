"""metrics.json as text."""

from itertools import zip_longest
from textwrap import wrap
from typing import Any

from training.scoring.table import Cell, absences, lines, percent, present, preset_lines, span, title

_MARKS = {"better": "*", "worse": "!", "": " "}


def format_metrics(metrics: dict[str, Any]) -> str:
    """The main figures with the controls beside the model, then any comparison of presets."""
    about, controls = metrics["about"], present(metrics["controls"])
    shown = [line for line in lines(about["sections"], metrics, controls, metrics["gains"]) if line.is_headline]
    headers = [["Percent"], ["n"], ["Model (95% interval)"], *(wrap(title(name), 11) for name in controls)]
    table = [list(row) for row in zip_longest(*(header[::-1] for header in headers), fillvalue="")][::-1]
    table = [[*row[:3], *(f"{text} " for text in row[3:])] for row in table]
    for line in shown:
        model, *others = line.cells
        if "absent" not in model.figure:
            marked = [percent(cell.figure["value"]) + _MARKS[cell.verdict] for cell in others]
            table.append([line.name, f"{model.figure['n']:,}", _with_interval(model), *marked])
    data = " ".join(filter(None, [about["dataset"], "(synthetic data)" * about["synthetic"]]))
    text = [
        ", ".join(filter(None, [about["model"], data, about["design"], f"{about['patients']:,} patients"])),
        "",
        *("  ".join(row).rstrip() for row in _align(table)),
        "",
        *["* the model is better, ! the model is worse: the paired 95% interval excludes zero."] * bool(controls),
        *(f"Absent: {names}. {reason}" for reason, names in absences(shown, metrics["controls"]).items()),
        *about["notes"],
    ]
    return "\n".join(text + _comparison(metrics))


def _comparison(metrics: dict[str, Any]) -> list[str]:
    """A Markdown table, so that it can be pasted."""
    about, compared = metrics["about"], metrics["compared"]
    if not compared:
        return []
    table = [["Percent (95% interval)", about["model"], *compared]]
    header, *body = _align(table + [[line.name, *map(_with_interval, line.cells)] for line in preset_lines(metrics)])
    return ["", *(f"| {' | '.join(row)} |" for row in [header, ["-" * len(text) for text in header], *body])]


def _with_interval(cell: Cell) -> str:
    return percent(cell.figure["value"]) + (f" ({span(cell.figure)})" if span(cell.figure) else "")


def _align(table: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    return [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table]
