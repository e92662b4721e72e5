"""Finds pathology entities in text, under any of their synonyms, and says whether each is negated."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from dataset_builder.negation import Word, read_words
from w2t_hf.tables import read_text

DEFAULT_LEXICON = Path(__file__).with_name("lexicon.txt")
_HOW = "Write one entity a line, as: entity | synonym | synonym"


class Mention(NamedTuple):
    entity: str
    negated: bool
    start: int  # Positions in `read_words(text)`.
    end: int


class Lexicon:
    """Entities and their synonyms. Matching ignores case, hyphens and plurals, and takes the longest phrase."""

    def __init__(self, synonyms: Mapping[str, Iterable[str]]) -> None:
        self.entities = list(synonyms)
        self._entities: dict[tuple[str, ...], str] = {}
        for entity, phrases in synonyms.items():
            for phrase in (entity, *phrases):
                key = tuple(word.text for word in read_words(phrase))
                if not key:
                    raise ValueError(f"The lexicon's phrase {phrase!r} holds no word. Remove it.")
                if self._entities.setdefault(key, entity) != entity:
                    raise ValueError(
                        f"The lexicon lists {phrase!r} under both {self._entities[key]!r} and {entity!r}. Keep one."
                    )
        self._lengths: dict[str, list[int]] = {}
        for key in sorted(self._entities, key=len, reverse=True):
            self._lengths.setdefault(key[0], []).append(len(key))

    @classmethod
    def load(cls, path: str | Path | None = None) -> Self:
        """Read one entity a line, as `entity | synonym | synonym`. A line that starts with # is a comment."""
        path = Path(path or DEFAULT_LEXICON)
        synonyms: dict[str, list[str]] = {}
        for line in read_text(path).splitlines():
            phrases = [phrase.strip() for phrase in line.split("|") if phrase.strip()]
            if phrases and not phrases[0].startswith("#"):
                synonyms.setdefault(phrases[0], []).extend(phrases[1:])
        if not synonyms:
            raise ValueError(f"{path} lists no entity. {_HOW}")
        if not any(synonyms.values()) and any(mark in entity for entity in synonyms for mark in ",;\t"):
            raise ValueError(f"{path} parts its phrases with commas, semicolons or tabs. {_HOW}")
        return cls(synonyms)

    def mentions(self, text: str) -> list[Mention]:
        """Every entity in `text`, in reading order."""
        words = read_words(text)
        found: list[Mention] = []
        for start in range(len(words)):
            if (not found or start >= found[-1].end) and (mention := self._mention_at(words, start)):
                found.append(mention)
        return found

    def findings(self, text: str) -> set[tuple[str, bool]]:
        """The (entity, negated) pairs that `text` states."""
        return {(mention.entity, mention.negated) for mention in self.mentions(text)}

    def _mention_at(self, words: tuple[Word, ...], start: int) -> Mention | None:
        for length in self._lengths.get(words[start].text, ()):
            phrase = words[start : start + length]
            if entity := self._entities.get(tuple(word.text for word in phrase)):
                return Mention(entity, any(word.negated for word in phrase), start, start + len(phrase))
        return None
