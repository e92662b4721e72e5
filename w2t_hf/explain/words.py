"""The words of a question or an answer, and which of them is the keyword."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Part = Literal["question", "answer"]
_WORD = re.compile(r"\w+(?:[-'’/.]\w+)*\+?")
# Words that frame a question about any field, and so name none.
_FRAME = """
a about according an and any are as assess assessment at based be been by can case could describe described determine
did do does estimate finding findings following for found from has have help how identified identify image in indicate
indicated infer is it its kind likely many mention mentioned most much observed of on or pathologist patient patient's
pattern please predict presence present provide provided receptor report reported result results sample seen show shown
slide slides specimen status tell that the there these this tissue to type was were what what's when where whether which
will with would you
"""
FRAME_WORDS = frozenset(_FRAME.split())


@dataclass(frozen=True)
class Word:
    """`tokens` are the places of its sub-word tokens among those of its `part`."""

    text: str
    part: Part
    tokens: tuple[int, ...]


def split_words(text: str, part: Part, offsets: Sequence[tuple[int, int]]) -> list[Word]:
    """`offsets` holds each token's span in `text`. A word keeps the punctuation that follows it, for display."""
    words = []
    for chunk in re.finditer(r"\S+", text):
        spans = [match.span() for match in _WORD.finditer(text, *chunk.span())] or [chunk.span()]
        start, end = spans[0][0], spans[-1][1]
        tokens = tuple(place for place, (first, last) in enumerate(offsets) if first < end and last > start)
        if tokens:
            words.append(Word(chunk[0], part, tokens))
    return words


def bare(text: str) -> str:
    return " ".join(_WORD.findall(text.replace("_", " ").casefold())) or text


def find_keyword(words: Sequence[Word]) -> Word:
    """The longest word that is not part of a question's frame."""
    return max(words, key=lambda word: (bare(word.text) not in FRAME_WORDS, len(bare(word.text))))


def find_phrase(words: Sequence[Word], phrase: str) -> list[Word]:
    """The first run of `words`, within one part, that reads as `phrase`."""
    wanted = bare(phrase)
    for start, first in enumerate(words):
        for end in range(start + 1, min(start + len(wanted.split()), len(words)) + 1):
            run = list(words[start:end])
            if run[-1].part == first.part and bare(" ".join(word.text for word in run)) == wanted:
                return run
    known = ", ".join(dict.fromkeys(bare(word.text) for word in words))
    raise ValueError(f"The keyword {phrase!r} is in neither the question nor its answer. Choose from: {known}.")
