"""What a build made, as it is printed and as the dataset card counts it."""

from collections.abc import Sequence
from dataclasses import dataclass

from dataset_builder.changes import CHANGES_FILE, Changes
from dataset_builder.folder import SlideDataset
from w2t_hf.tasks import Task


@dataclass(frozen=True)
class BuildReport:
    dataset: SlideDataset
    pairs_read: int
    # Each split's patients, slides and questions.
    sizes: dict[str, tuple[int, int, int]]
    task_sizes: dict[str, int]
    changes: Changes
    # These may name local files, so they are printed and never stored.
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        synthetic = "synthetic " if self.dataset.synthetic else ""
        lines = [f"Wrote the {synthetic}dataset {self.dataset.root}, from {self.pairs_read:,} pairs."]
        for split, (patients, slides, questions) in self.sizes.items():
            lines.append(f"  {split:<10} {patients:>6,} patients {slides:>6,} slides {questions:>7,} questions")
        lines.append("Tasks:")
        for name, task in self.dataset.tasks.items():
            lines.append(f"  {self.task_sizes[name]:>7,}  {name} ({describe(task)})")
        if counts := self.changes.counts():
            lines.append(f"Changes, each listed in {CHANGES_FILE}:")
            lines += [f"  {count:>7,}  {action}: {reason}" for (action, reason), count in counts.items()]
        return "\n".join([*lines, *self.notes])


def describe(task: Task) -> str:
    if task.kind != "label":
        return task.kind
    parts = {"classes": task.classes, "positive": [task.positive] if task.positive else [], "not scored": task.excluded}
    return "; ".join(f"{title}: {' | '.join(answers)}" for title, answers in parts.items() if answers)
