"""What a report is made from: the questions, and each system's answers to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from training.metrics.diagnosis import DiagnosisReader
from w2t_hf.tasks import Task

# A dataset row, with `fold` under cross-validation.
Row = dict[str, Any]
# `prediction`, and where they apply `generated`, `probabilities` and `risk`.
Answer = dict[str, Any]
# One answer a row, or None where the system does not take that kind of question.
Run = Sequence[Answer | None]
# One run a seed, or the reason why there is none.
System = Sequence[Run] | str


@dataclass(frozen=True)
class Study:
    rows: list[Row]
    tasks: dict[str, Task]
    model: Sequence[Run]
    controls: dict[str, System]
    # The `about` of metrics.json starts from this: `model`, `dataset`, `synthetic`, `design`, `folds`, `notes`.
    about: dict[str, Any]
    compared: dict[str, System] = field(default_factory=dict)
    seeds: Sequence[int] = ()
    diagnoses: DiagnosisReader | None = None


def folds_of(rows: Sequence[Row]) -> list[str]:
    return [str(row.get("fold")) for row in rows]


def column(records: Sequence[dict[str, Any]], key: str) -> list[Any]:
    return [record.get(key) for record in records]


def answered(runs: Sequence[Run], positions: Sequence[int]) -> list[int]:
    """Those of `positions` that every run answers."""
    for run in runs:
        positions = [at for at in positions if run[at] is not None]
    return list(positions)


def select(records: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [records[at] for at in positions]
