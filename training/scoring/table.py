"""Lays metrics.json out as rows and columns, for the terminal and the report alike."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from training.scoring.bootstrap import Figure, absent
from training.scoring.controls import DESCRIPTIONS

HEADLINE = {"Accuracy", "AUROC", "C-index", "BLEU-4", "METEOR", "ROUGE-L", "Fact_ent"}
_CAPTION_HEADLINE = {"Diagnosis: Macro-F1", "Slide to caption: Recall at 10"}
_LOWER_IS_BETTER = {"Calibration error"}


@dataclass(frozen=True)
class Cell:
    figure: Figure
    gain: Figure | None = None
    # "better" or "worse" when the gain is large enough to print, and its paired interval excludes zero.
    verdict: str = ""


@dataclass(frozen=True)
class Line:
    section: dict[str, Any]
    label: str
    cells: list[Cell]

    @property
    def is_headline(self) -> bool:
        return self.label in HEADLINE or self.name in _CAPTION_HEADLINE

    @property
    def name(self) -> str:
        return f"{self.section['title']}: {self.label}"


def title(system: str) -> str:
    return DESCRIPTIONS[system][0] if system in DESCRIPTIONS else system


def present(systems: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: figures for name, figures in systems.items() if "absent" not in figures}


def lines(
    sections: list[dict[str, Any]], model: dict[str, Any], others: dict[str, Any], gains: dict[str, Any]
) -> Iterator[Line]:
    """A line for each figure, with the model's cell and then one for each of `others`."""
    for section in sections:
        for key, label in section["figures"].items():
            cells = [_cell(figures[key], gains.get(name, {}).get(key), label) for name, figures in others.items()]
            yield Line(section, label, [Cell(model[key]), *cells])


def preset_lines(metrics: dict[str, Any]) -> list[Line]:
    """The figures by which presets are compared, where any of them has one."""
    every = lines(metrics["about"]["sections"], metrics, metrics["compared"], metrics["gains"])
    wanted = [line for line in every if line.is_headline or line.label in {"Precision", "Recall", "F1"}]
    comparable = [replace(line, cells=[_if_same_rows(cell, line.cells[0]) for cell in line.cells]) for line in wanted]
    return [line for line in comparable if any("absent" not in cell.figure for cell in line.cells)]


def _if_same_rows(cell: Cell, model: Cell) -> Cell:
    """A baseline's text figures cover the label questions alone, and would look better than the model's."""
    if "absent" in cell.figure or cell.figure["n"] >= model.figure["n"]:
        return cell
    return Cell(absent("It answers only some of these questions."))


def _cell(figure: Figure, gain: Figure | None, label: str) -> Cell:
    if gain is None or gain["low"] is None:
        return Cell(figure)
    if gain["low"] <= 0 <= gain["high"] or percent(gain["value"]) == percent(0):
        return Cell(figure, gain)
    return Cell(figure, gain, "better" if (gain["low"] > 0) != (label in _LOWER_IS_BETTER) else "worse")


def absences(shown: list[Line], systems: dict[str, dict[str, Any]]) -> dict[str, str]:
    """For each reason, the absent controls and the model's absent figures that it explains."""
    reasons: dict[str, list[str]] = {}
    for name, figures in systems.items():
        if "absent" in figures:
            reasons.setdefault(figures["absent"], []).append(title(name))
    for line in shown:
        if reason := line.cells[0].figure.get("absent"):
            reasons.setdefault(reason, []).append(line.name)
    return {reason: "; ".join(names) for reason, names in reasons.items()}


def percent(value: float | None, *, sign: str = "") -> str:
    return "-" if value is None else f"{100 * value:{sign}z.1f}"


def span(figure: Figure, *, sign: str = "") -> str:
    return (
        "" if figure["low"] is None else f"{percent(figure['low'], sign=sign)} to {percent(figure['high'], sign=sign)}"
    )
