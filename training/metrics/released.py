"""The rules of the code released with the WSI-VQA paper. They flatter, and serve only to compare with its tables."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from training.metrics.labels import classification
from training.metrics.statistic import Array, Statistic, Unavailable, mean_of, ratio
from training.metrics.survival import c_index


@lru_cache(maxsize=2**16)
def released_words(text: str) -> str:
    """Lower case without most punctuation. A full stop is a word, and hyphens, slashes and percent signs stay."""
    text = re.sub(r"[\"'\\]", "", text.lower())
    text = re.sub(r"\.(?=\s|$)", " . ", text)
    return " ".join(re.sub(r"[!#&()*+,:;<=>?@\[\]^_{}]", " ", text).split())


def choice_accuracy(
    predictions: Sequence[str], references: Sequence[str], choices: Sequence[Sequence[str]]
) -> Statistic:
    """Right unless some option shares strictly more characters with the text than the true answer does."""

    def unbeaten(text: str, reference: str, options: Sequence[str]) -> bool:
        matcher = SequenceMatcher(b=text.lower())
        likeness = []
        for candidate in (reference, *options):
            matcher.set_seq1(candidate.lower())
            likeness.append(matcher.quick_ratio())
        return likeness[0] == max(likeness)

    return mean_of("choice_accuracy", [unbeaten(*row) for row in zip(predictions, references, choices, strict=True)])


def mean_above_zero(name: str, scores: ArrayLike) -> Statistic:
    per_row = np.asarray(scores, dtype=float)
    return lambda weights: {name: ratio(weights @ per_row, weights @ (per_row > 0))}


def majority_class_f1(predicted: ArrayLike, true: ArrayLike) -> Statistic:
    """F1 of the commonest class, with precision and recall in each other's place."""
    majority = np.bincount(np.asarray(true)).argmax()
    swapped = classification(np.equal(true, majority), np.equal(predicted, majority), classes=2, positive=1)

    def statistic(weights: Array) -> dict[str, Array]:
        figures = swapped(weights)
        return {name: figures[name] for name in ("precision", "recall", "f1")}

    return statistic


def uncensored_c_index(texts: Sequence[str], times: ArrayLike) -> Statistic:
    """Every patient counts as an event, the predicted time stands as the risk, and other answers are dropped."""
    kept = [row for row, text in enumerate(texts) if text.strip().isdecimal()]
    if not kept:
        raise Unavailable("This rule reads only answers that are a bare number of days, and there are none.")
    ranked = c_index([float(texts[row]) for row in kept], np.asarray(times)[kept], np.ones(len(kept)))
    return lambda weights: ranked(weights[:, kept])
