"""Which words of an English pathology text are negated: cues and their scopes, in the manner of NegEx."""

import re
from functools import lru_cache
from typing import NamedTuple

_SEEN = "identified|seen|present|noted|observed|detected|found|evident|demonstrated|appreciated|reported|involved"
_ENDS_PHRASE = r"(?= *(?:[.,;)\n]|$))"
# The first kind that matches wins, so a longer cue stands above the shorter one that it holds.
_KINDS = {
    "idiom": r"no (?:special|specific) (?:sub)?type|not otherwise specified|not only|no (?:more|less) than"
    r"|triple negative|(?:cannot|not)(?: be)? (?:excluded|ruled out)",
    "after": rf"(?:not|no longer)(?: been| \w+ly)? (?:{_SEEN})(?! by| with)|ruled out|(?:no|none){_ENDS_PHRASE}",
    "before": r"(?:negative for|(?:free|clear|devoid) (?:of|from|for)|absence of|lack of|uninvolved by)"
    r"|no|not|none|without|neither|nor|lacks?|lacking",
    "either": rf"negative|absent|uninvolved|(?:free|clear)(?={_ENDS_PHRASE}| and| with| (?:\w+ )?margins?)",
    "stop": r"but|however|although|though|except|while|whereas|which|despite|apart from|aside from|other than",
    "copula": r"is|are|was|were|has been|have been",
    "verb": r"show(?:s|ed|ing)?|reveal(?:s|ed|ing)?|exhibit(?:s|ing)?|indicat(?:es|ing)|has|present|positive",
    "word": r"\d+(?:\.\d+)?\+?(?![^\W\d])|[^\W_]+\+?",
}
_TOKEN = re.compile(
    "|".join(rf"(?P<{kind}>(?:{pattern})(?![^\W_]))" for kind, pattern in _KINDS.items())
    + r"|(?P<end>[.;!?\n])|(?P<comma>,)|(?P<colon>:)"
)
_SPELLINGS = {"tumour": "tumor", "haem": "hem", "oesoph": "esoph", "oestro": "estro", "oedema": "edema"}
_PLURALS = {"metastases": "metastasis", "mitoses": "mitosis", "nuclei": "nucleus", "foci": "focus"}
# "Margins free of tumor" and "negative margins" say the same, so both negate the site.
_SITES = {"margin", "node"}
_DISEASE = re.compile("tumor|carcinoma|cancer|malignan|metasta|involve|neoplas|disease")
_LONGEST_LIST_ITEM = 4


class Word(NamedTuple):
    text: str  # Lower case, singular, in American spelling. Punctuation is kept, so that no phrase spans it.
    negated: bool
    is_cue: bool


class _Token(NamedTuple):
    text: str
    kind: str


@lru_cache(maxsize=4096)
def read_words(text: str) -> tuple[Word, ...]:
    """The words of `text`, each marked as negated or not. Hedges ("cannot be excluded") count as affirmed."""
    tokens = _tokenize(text)
    scopes = {"before": _scope_after, "after": _scope_before, "either": _scope_of_adjective}
    negated: set[int] = set()
    for at, token in enumerate(tokens):
        if token.kind in scopes:
            scope = scopes[token.kind](tokens, at)
            negated.update(scope)
            if any(_DISEASE.search(tokens[i].text) for i in scope):
                negated.update(_sites_before(tokens, at))
    return tuple(
        Word(_singular(word), at in negated, token.kind in scopes)
        for at, token in enumerate(tokens)
        for word in token.text.split(" ")
    )


def _tokenize(text: str) -> list[_Token]:
    text = re.sub(r"\bnon[- ]", "non", text.casefold().replace("n't", " not"))
    text = re.sub(r"(?:[^\S\n]|[-\u2010-\u2015])+", " ", text)
    text = re.sub(r"(?<=\d)(?=[cm]m\b|x\d)|(?<=\dx)(?=\d)", " ", text)
    # A line break is only wrapping, unless a blank line or a "label: value" line follows it.
    text = re.sub(r" ?\n(?![^\n]*:| ?\n) ?", " ", text)
    text = re.sub("|".join(_SPELLINGS), lambda match: _SPELLINGS[match[0]], text)
    return [_Token(match[0], str(match.lastgroup)) for match in _TOKEN.finditer(text)]


def _singular(word: str) -> str:
    if word in _PLURALS:
        return _PLURALS[word]
    if len(word) > 4 and word.endswith("ies"):
        return word[:-3] + "y"
    return word[:-1] if len(word) > 3 and word.endswith("s") and not word.endswith(("ss", "us", "is")) else word


def _scope_after(tokens: list[_Token], cue: int) -> range:
    """Up to the next verb or clause. A comma ends it too, unless it is within a list: "no A, B or C"."""
    for at in range(cue + 1, len(tokens)):
        text, kind = tokens[at]
        is_new_clause = text == "and" and any(
            token.kind in ("copula", "verb", "either") or token.text in ("the", "there", "a", "an")
            for token in tokens[at + 1 : at + 2]
        )
        if (
            kind in ("end", "stop", "colon", "before", "after")
            or (kind == "copula" and at > cue + 1)
            or (kind == "comma" and not _list_goes_on(tokens, at))
            or is_new_clause
        ):
            return range(cue + 1, at)
    return range(cue + 1, len(tokens))


def _list_goes_on(tokens: list[_Token], comma: int) -> bool:
    length = 0
    for text, kind in tokens[comma + 1 :]:
        if text in ("or", "nor"):
            return True
        length = 0 if kind == "comma" else length + 1
        if kind not in ("word", "comma") or length > _LONGEST_LIST_ITEM or text in ("with", "and"):
            break
    return False


def _scope_before(tokens: list[_Token], cue: int) -> range:
    """The subject of "... is absent" or "...: none". Under a plural verb it may be a list."""
    end = cue - 1 if cue and tokens[cue - 1].kind in ("copula", "colon") else cue
    is_list = tokens[end].text in ("are", "were")
    start, has_and = end, False
    while start:
        text, kind = tokens[start - 1]
        has_and |= text in ("and", "or")
        # In "A, and B are absent" the comma parts two clauses. In "A, B, and C" another comes just before it.
        is_in_list = kind == "comma" and is_list and has_and and _is_list_comma(tokens, start - 1)
        if text == "with" or not (kind == "word" or is_in_list):
            break
        start -= 1
    if start and tokens[start - 1].kind in ("copula", "verb"):
        # "... shows A and B is absent": A belongs to the earlier verb.
        start = next((at for at in range(start, end) if tokens[at].text == "and"), start)
    return range(start, end)


def _is_list_comma(tokens: list[_Token], comma: int) -> bool:
    item = tokens[max(0, comma - _LONGEST_LIST_ITEM - 1) : comma]
    edge = next((token for token in reversed(item) if token.kind != "word"), None)
    starts_sentence = edge.kind == "end" if edge else len(item) <= _LONGEST_LIST_ITEM
    return (edge is not None and edge.kind == "comma") or (starts_sentence and tokens[comma + 1].text != "and")


def _scope_of_adjective(tokens: list[_Token], cue: int) -> range:
    """As in "ER is negative", "negative resection margins", "absent necrosis" or "ER-negative carcinoma"."""
    previous = tokens[cue - 1] if cue else _Token(".", "end")
    if previous.kind in ("copula", "colon"):
        return _scope_before(tokens, cue)
    following = _scope_after(tokens, cue)[:3]
    site = next((at for at in following if _singular(tokens[at].text) in _SITES), None)
    if site is not None and not any(tokens[at].text in ("and", "with") for at in range(cue, site)):
        return range(cue + 1, site + 1)
    if previous.kind != "word" or previous.text in ("with", "and"):
        return following
    # "ER and PR negative": abbreviations share their result.
    is_pair = cue > 2 and tokens[cue - 2].text == "and" and tokens[cue - 3].kind == "word"
    return range(cue - 3 if is_pair and len(tokens[cue - 3].text) <= 4 else cue - 1, cue)


def _sites_before(tokens: list[_Token], cue: int) -> list[int]:
    sites = []
    for at in range(cue - 1, -1, -1):
        if tokens[at].kind in ("end", "stop") or tokens[at].text in ("positive", "involved", "and"):
            break
        if _singular(tokens[at].text) in _SITES:
            sites.append(at)
    return sites
