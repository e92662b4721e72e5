"""Whether one text says what another claims, judged by words, synonyms and negation."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dataset_builder.lexicon import Lexicon
from dataset_builder.negation import Word, read_words

_STEM_LENGTH = 6
_SHARE_OF_WORDS = 2 / 3
_NUMBER_OR_STAGE = re.compile(r"([ycp]*[tnmr])?\d")
_YES = "yes|positive|present|involved|identified|detected|seen"
_NO = rf"no|none|negative|absent|free|clear|uninvolved|not (?:{_YES})"
# Words that state no finding, in the form that `read_words` gives them.
_FILLER = frozenset(
    word.text
    for word in read_words(
        f"""{_YES} a an the this that these it its they their there is are was were be been has have had do does did
        of in on at to for from by with within into as and or but also both all any what which where how whether
        evidence presence status result finding show shows showed showing reveal reveals revealed noted observed found
        indicate indicates indicating exhibit exhibits demonstrate demonstrates including consistent based according
        slide specimen sample section report patient case tissue tumor examination examined pathological pathology
        histological microscopic diagnosis feature type additionally"""
    )
)


class Claim(NamedTuple):
    """An entity with the words that named it, or one word outside the lexicon."""

    name: str
    stems: tuple[str, ...]
    negated: bool
    is_entity: bool

    @property
    def is_number(self) -> bool:
        return any(re.search(r"\d|^(i+|iv|[cm]m)$", stem) for stem in self.stems)


def read_claims(text: str, lexicon: Lexicon) -> list[Claim]:
    words, mentions = read_words(text), lexicon.mentions(text)
    covered = {at for mention in mentions for at in range(mention.start, mention.end)}
    entities = [Claim(name, tuple(map(_stem, words[start:end])), no, True) for name, no, start, end in mentions]
    return entities + [
        Claim(word.text, (_stem(word),), word.negated, False)
        for at, word in enumerate(words)
        if at not in covered and word.text[0].isalnum() and not word.is_cue and word.text not in _FILLER
    ]


class Evidence:
    """What a text states."""

    def __init__(self, text: str, lexicon: Lexicon) -> None:
        self.findings = lexicon.findings(text)
        self._stems = {(_stem(word), word.negated) for word in read_words(text)}
        self.words = {word.text for word in read_words(text)}

    def states(self, claim: Claim, negated: bool) -> bool:
        if (claim.name, negated) in self.findings:
            return True
        if not claim.is_entity and _NUMBER_OR_STAGE.match(claim.name):  # "No metastasis (pN0)" does not deny pN0.
            return claim.name in self.words
        # "Invasive carcinoma" is in "invasive ductal carcinoma", but "grade 3" is not in "grade 2, 3 cm".
        if claim.is_entity and (claim.is_number or not set(claim.name.split()) & self.words):
            return False
        spellings = (claim.stems, [word[:_STEM_LENGTH] for word in claim.name.split()])
        return any(all((stem, negated) in self._stems for stem in stems) for stems in spellings)

    def mentions(self, claim: Claim) -> bool:
        return self.states(claim, False) or self.states(claim, True)


class Report:
    """Checks answers against one report."""

    def __init__(self, text: str, lexicon: Lexicon) -> None:
        self._lexicon, self._whole = lexicon, Evidence(text, lexicon)
        self._sentences = [Evidence(sentence, lexicon) for sentence in re.split(r"(?<=[.!?])\s+|\n\s*\n", text)]

    def objection(self, question: str, answer: str) -> str | None:
        """Why the report does not support the answer, or None if it does."""
        claims = read_claims(answer, self._lexicon)
        verdict = re.match(rf"\W*(?:({_NO})|{_YES})\b", answer.casefold())
        if verdict and not claims:
            return self._objection_to_verdict(question, says_no=bool(verdict[1]))
        if verdict and re.match(r"\W*(yes|no) *[,.;:]", answer.casefold()):
            claims = read_claims(answer[verdict.end() :], self._lexicon)
        if not claims:
            return None if answer.casefold().strip(" .") in self._whole.words else "the report does not say it"
        for claim in claims:
            if (claim.is_entity or claim.is_number) and not self._whole.states(claim, claim.negated):
                verb = "says the opposite of" if self._whole.mentions(claim) else "does not mention"
                return f"the report {verb} {claim.name!r}"
        # Findings may be gathered from anywhere. Other words, and numbers with their units, must stand together.
        words = [claim for claim in claims if not claim.is_entity]
        if not words or any(_holds(sentence, words) for sentence in self._sentences):
            return None
        return "no sentence of the report says it"

    def _objection_to_verdict(self, question: str, *, says_no: bool) -> str | None:
        """A bare "yes" or "absent" is about whatever the question names."""
        claims = read_claims(question, self._lexicon)
        subjects = [claim for claim in claims if claim.is_entity] or claims
        known = [claim for claim in subjects if self._whole.mentions(claim)]
        if not known or len(known) < len(subjects) * _SHARE_OF_WORDS:
            return "the report does not mention what is asked"
        if says_no != any(claim.negated for claim in subjects):  # "Are the margins free?" "Yes."
            agrees = any(self._whole.states(claim, True) for claim in known)
        else:
            agrees = all(self._whole.states(claim, False) for claim in known)
        return None if agrees else "the report says the opposite"


def _holds(sentence: Evidence, words: Sequence[Claim]) -> bool:
    stated = [claim for claim in words if sentence.states(claim, claim.negated)]
    return len(stated) >= len(words) * _SHARE_OF_WORDS and all(claim in stated for claim in words if claim.is_number)


def _stem(word: Word) -> str:
    return word.text[:_STEM_LENGTH] if word.text.isalpha() else word.text
