"""Hashed words, by which the readout knows a question or an option whatever the tokenizer."""

import re
from enum import IntEnum
from functools import lru_cache
from zlib import crc32

QUESTION_BUCKETS = 2**14
BUCKETS_PER_KIND = 2**19


class TermKind(IntEnum):
    WORD = 0
    WORD_PAIR = 1
    PHRASE = 2
    LETTERS = 3


# How freely each kind may be fitted: a larger value is a weaker penalty.
KIND_VALUES = {TermKind.WORD: 0.35, TermKind.WORD_PAIR: 1.5, TermKind.PHRASE: 0.35, TermKind.LETTERS: 1.0}


@lru_cache(maxsize=2**14)
def words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?|[+<>]|-(?!\w)", text.casefold()))


def text_terms(text: str) -> list[int]:
    """Bucket 0 is kept for padding."""
    return sorted({1 + crc32(word.encode()) % (QUESTION_BUCKETS - 1) for word in words(text)}) or [0]


def option_terms(question: str, option: str) -> tuple[list[int], list[float]]:
    """The terms of one option and their values. None depends on the option's position or on the other options."""
    own = words(option)
    phrase = f" {' '.join(own)} "
    by_kind = {
        TermKind.WORD: own,
        TermKind.WORD_PAIR: [f"{asked} {offered}" for asked in words(question) for offered in own],
        TermKind.PHRASE: [phrase, *map(" ".join, zip(own, own[1:], strict=False))],
        TermKind.LETTERS: [phrase[start : start + 4] for start in range(len(phrase) - 3)],
    }
    ids: list[int] = []
    values: list[float] = []
    for kind, terms in by_kind.items():
        buckets = sorted({kind * BUCKETS_PER_KIND + crc32(term.encode()) % BUCKETS_PER_KIND for term in terms})
        ids += buckets
        values += [KIND_VALUES[kind] / max(len(buckets), 1) ** 0.5] * len(buckets)
    return ids, values
