"""Classification figures. Classes are indices, and -1 is an answer that names no scored class."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from dataset_builder.answers import answer_key
from training.metrics.choice import pick_option
from training.metrics.statistic import Array, Statistic, defined_mean, ratio
from w2t_hf.tasks import Task

CALIBRATION_BINS = 10


def class_indices(texts: Sequence[str], task: Task) -> list[int]:
    """The scored class that each answer names. An excluded answer names none, and classes have no letters."""
    index = {name: position for position, name in enumerate(task.classes)}
    named = {text: index.get(pick_option(text, task.answers, letters=False) or "", -1) for text in set(texts)}
    return [named[text] for text in texts]


def positive_index(task: Task) -> int | None:
    return task.classes.index(task.positive) if task.positive else None


def class_probabilities(given: Sequence[Mapping[str, float] | None], classes: Sequence[str]) -> Array:
    """(rows, classes), renormalised over the scored classes. A row that gives them nothing is uniform."""
    by_name = ({answer_key(label): value for label, value in (row or {}).items()} for row in given)
    table = np.array([[row.get(answer_key(name), 0) for name in classes] for row in by_name], dtype=float)
    return ratio(table, table.sum(axis=1, keepdims=True), undefined=1 / len(classes))


def classification(predicted: ArrayLike, true: ArrayLike, *, classes: int, positive: int | None) -> Statistic:
    """Precision, recall and F1 are the positive class's, or else means over the classes that occur."""
    said, actual = (np.equal.outer(indices, np.arange(classes)) for indices in (predicted, true))
    counts = np.hstack([said & actual, said, actual]).astype(float)

    def statistic(weights: Array) -> dict[str, Array]:
        hits, called, present = np.split((weights @ counts).T, 3)
        unseen = np.where(called + present > 0, 0, np.nan)
        per_class = {
            "precision": ratio(hits, called, undefined=0) + unseen,
            "recall": ratio(hits, present, undefined=0) + unseen,
            "f1": ratio(2 * hits, called + present),
        }
        return {
            "accuracy": ratio(hits.sum(axis=0), present.sum(axis=0)),
            **{name: defined_mean(list(x)) if positive is None else x[positive] for name, x in per_class.items()},
            "macro_f1": defined_mean(list(per_class["f1"])),
        }

    return statistic


def auroc(probabilities: Array, true: ArrayLike, *, positive: int | None) -> Statistic:
    """The positive class against the rest, or else the mean of that over the classes."""
    targets = range(probabilities.shape[1]) if positive is None else [positive]
    tables = []
    for target in targets:
        # Rounding keeps equal scores tied when renormalising has moved their last bit.
        ranks = np.unique(probabilities[:, target].round(12), return_inverse=True)[1]
        is_target = np.equal(true, target)
        tables.append((_tally(ranks, is_target), _tally(ranks, ~is_target)))

    def area(positives: Array, negatives: Array) -> Array:
        below = negatives.cumsum(axis=1) - negatives / 2
        return ratio((positives * below).sum(axis=1), positives.sum(axis=1) * negatives.sum(axis=1))

    return lambda weights: {"auroc": defined_mean([area(weights @ yes, weights @ no) for yes, no in tables])}


def calibration_error(probabilities: Array, true: ArrayLike) -> Statistic:
    """The gap between the top class's probability and how often it is right, averaged over equal-width bins."""
    confidence = probabilities.max(axis=1)
    gaps = _tally(confidence_bins(confidence), np.equal(probabilities.argmax(axis=1), true) - confidence)
    return lambda weights: {"ece": ratio(np.abs(weights @ gaps).sum(axis=1), weights.sum(axis=1))}


def confidence_bins(confidence: Array) -> np.ndarray:
    return np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


def _tally(bins: np.ndarray, values: np.ndarray) -> sparse.csc_array:
    """A (rows, bins) matrix: weights times it gives each bin's weighted sum of `values`."""
    return sparse.csc_array((values.astype(float), (np.arange(len(bins)), bins)))
