"""The table of tasks: written by the dataset builder, read by models and metrics."""

from dataclasses import dataclass, field
from typing import Literal

TaskKind = Literal["label", "survival", "choice", "text", "caption"]


@dataclass(frozen=True)
class Task:
    """One thing that a dataset asks. It is stored as `dataclasses.asdict(task)`."""

    name: str
    kind: TaskKind
    # Labels: the scored classes, the one that AUROC treats as positive, and answers that occur but are not scored.
    classes: list[str] = field(default_factory=list)
    positive: str | None = None
    excluded: list[str] = field(default_factory=list)
    # Labels and survival: wordings that training draws from. The first is what `w2t predict` asks.
    questions: list[str] = field(default_factory=list)

    @property
    def answers(self) -> list[str]:
        return self.classes + self.excluded
