"""The record of every pair that a build repaired, left out, added or found in disagreement."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from dataset_builder.pairs import Pair
from w2t_hf.tables import write_table

CHANGES_FILE = "changes.csv"
Action = Literal["left out", "repaired", "added", "disagrees"]


class Change(NamedTuple):
    action: str
    reason: str
    detail: str
    source: str
    id: str
    question: str
    answer: str


@dataclass
class Changes:
    entries: list[Change] = field(default_factory=list)

    def add(self, pair: Pair, action: Action, reason: str, detail: str = "") -> None:
        self.entries.append(Change(action, reason, detail, pair.source, pair.id, pair.question, pair.answer))

    def counts(self) -> dict[tuple[str, str], int]:
        """How many pairs met each (action, reason)."""
        return dict(sorted(Counter((entry.action, entry.reason) for entry in self.entries).items()))

    def write(self, folder: Path) -> None:
        write_table(folder / CHANGES_FILE, (entry._asdict() for entry in self.entries), columns=Change._fields)
