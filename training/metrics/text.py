"""BLEU and ROUGE-L with the definitions of pycocoevalcap, on text whose words are separated by spaces."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from rapidfuzz.distance import LCSseq

from training.metrics.statistic import Array, Statistic, mean_of, ratio

ORDERS = (1, 2, 3, 4)
ROUGE_BETA = 1.2
_WORD = re.compile(r"(?:\d\.(?=\d)|[^\W_])+")


@lru_cache(maxsize=2**16)
def spaced_words(text: str) -> str:
    """Lower-case words without punctuation. A decimal number stays one word."""
    return " ".join(_WORD.findall(text.casefold()))


def bleu(predictions: Sequence[str], references: Sequence[str]) -> Statistic:
    counts = np.array([_bleu_counts(*pair) for pair in zip(predictions, references, strict=True)], dtype=float)
    # Against references that are all shorter than the n-gram, even perfect answers would score zero.
    too_long = np.array(ORDERS) > counts[:, -1].max()

    def statistic(weights: Array) -> dict[str, Array]:
        matched, proposed, reference_length = np.split(weights @ counts, [len(ORDERS), 2 * len(ORDERS)], axis=1)
        brevity = np.exp(np.minimum(0, 1 - ratio(reference_length, proposed[:, :1], undefined=np.inf)))
        # The two constants are pycocoevalcap's smoothing, which matters when no answer is as long as the n-gram.
        precisions = (matched + 1e-15) / (proposed + 1e-9)
        scores = brevity * np.cumprod(precisions, axis=1) ** (1 / np.array(ORDERS))
        scores[:, too_long] = np.nan
        return {f"bleu_{order}": scores[:, order - 1] for order in ORDERS}

    return statistic


def rouge_l(predictions: Sequence[str], references: Sequence[str]) -> Statistic:
    return mean_of("rouge_l", [_rouge_l(*pair) for pair in zip(predictions, references, strict=True)])


@lru_cache(maxsize=2**16)
def _bleu_counts(prediction: str, reference: str) -> tuple[int, ...]:
    said, true = prediction.split(), reference.split()
    matched = [(_ngrams(said, order) & _ngrams(true, order)).total() for order in ORDERS]
    return *matched, *(max(0, len(said) - order + 1) for order in ORDERS), len(true)


def _ngrams(words: list[str], order: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def _rouge_l(prediction: str, reference: str) -> float:
    said, true = prediction.split(), reference.split()
    common = LCSseq.similarity(said, true)
    return (1 + ROUGE_BETA**2) * common / (len(said) + ROUGE_BETA**2 * len(true)) if common else 0.0
