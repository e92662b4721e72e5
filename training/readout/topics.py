"""What rows have in common, so that a question which recurs can be learnt as a label is."""

from collections.abc import Hashable, Iterable

from training.trainer import Row


def topics_of(row: Row, kind: str) -> list[Hashable]:
    """A label's task. For other questions, the wording and the set of options, since either may be what recurs."""
    if kind == "survival":
        return []
    return [row["task"]] if kind == "label" else list(filter(None, [row["question"], frozenset(row["choices"])]))


def recurring_answers(closed: Iterable[Row], *, fewest_patients: float) -> list[dict[str, bool]]:
    """For each answer of a topic that many patients share, whether it is each one's. Even splits come first."""
    topics: dict[Hashable, dict[str, str]] = {}
    for row in closed:
        for topic in topics_of(row, "choice"):
            topics.setdefault(topic, {}).setdefault(row["patient_id"], row["answer"])
    splits = {
        tuple((patient, own == answer) for patient, own in answers.items()): None
        for answers in topics.values()
        if len(answers) >= fewest_patients and len(set(answers.values())) > 1
        for answer in sorted(set(answers.values()))
    }
    return sorted(map(dict, splits), key=lambda split: -min(sum(split.values()), len(split) - sum(split.values())))
