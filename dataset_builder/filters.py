"""Screens question-answer pairs, gives a reason for each one that it rejects, and balances the answers' positions."""

import random
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dataset_builder.answers import match_option
from dataset_builder.lexicon import Lexicon
from dataset_builder.pairs import Pair
from dataset_builder.support import Report
from w2t_hf.tables import write_table

MALFORMED = "malformed"
_UNSEEN = tomllib.loads(Path(__file__).with_name("filters.toml").read_text(encoding="utf-8"))
_SIDE = re.compile(r"\b(left|right|bilateral)\b")
# Such an option means something else once the options are reordered.
_NAMES_POSITION = re.compile(r"\b(above|below)\W*$|^(both |options? )*[a-e]((, ?| and | & |, and )[a-e])+\W*$", re.I)


class Reject(NamedTuple):
    pair: Pair
    reason: str
    detail: str = ""


def screen(
    pairs: Iterable[Pair], *, reports: Mapping[str, str] | None = None, lexicon: Lexicon | None = None
) -> tuple[list[Pair], list[Reject]]:
    """Split pairs into kept and rejected. Support is checked for closed questions whose id is in `reports`."""
    texts, entities = reports or {}, lexicon or Lexicon.load()
    report_of = lru_cache(maxsize=64)(lambda id_: Report(texts[id_], entities))
    kept, rejects = [], []
    seen: set[tuple[str, str]] = set()
    for given in pairs:
        pair = (
            replace(given, answer=match_option(given.answer, given.choices) or given.answer) if given.choices else given
        )
        key = (pair.id.casefold(), _plain(pair.question))
        fault = _fault_of_form(pair)
        if not fault and (topic := _unseen_topic(pair)):
            fault = "not inferable from a slide", topic
        if not fault and pair.choices and pair.id in texts:
            objection = report_of(pair.id).objection(pair.question, pair.answer)
            fault = ("not supported by the report", objection) if objection else None
        if not fault and key in seen:
            fault = "duplicate", "an earlier pair asks this of the same id"
        if fault:
            rejects.append(Reject(given, *fault))
        else:
            seen.add(key)
            kept.append(pair)
    return kept, rejects


def balance_positions(pairs: Sequence[Pair], *, seed: int = 0) -> list[Pair]:
    """Reorder options so that each position holds the answer equally often. "All of the above" pins a pair's order."""
    rng = random.Random(seed)
    decks: dict[int, list[int]] = {}
    balanced = []
    for pair in pairs:
        if pair.answer in pair.choices and not any(map(_NAMES_POSITION.search, pair.choices)):
            count = len(pair.choices)
            deck = decks[count] = decks.get(count) or rng.sample(range(count), count)
            options = list(pair.choices)
            options.remove(pair.answer)
            rng.shuffle(options)
            options.insert(deck.pop(), pair.answer)
            pair = replace(pair, choices=tuple(options))
        balanced.append(pair)
    return balanced


def write_rejects(path: str | Path, rejects: Iterable[Reject]) -> None:
    # With columns named question and answer, a build from this folder would take the rejects for pairs.
    columns = ("id", "reason", "detail", "rejected_question", "rejected_options", "rejected_answer", "source")
    rows = (
        (pair.id, reason, detail, pair.question, " | ".join(pair.choices), pair.answer, pair.source)
        for pair, reason, detail in rejects
    )
    write_table(path, (dict(zip(columns, row, strict=True)) for row in rows), columns=columns)


def _plain(text: str) -> str:
    """Signs stay: "ER+" is not "ER-", nor "<1 mm" ">1 mm"."""
    return "".join(text.casefold().split()).rstrip(".?!")


def _fault_of_form(pair: Pair) -> tuple[str, str] | None:
    if empty := [name for name in ("id", "question", "answer") if not _plain(getattr(pair, name))]:
        return MALFORMED, f"no {' or '.join(empty)}"
    if len(pair.choices) == 1:
        return MALFORMED, "one option"
    options = [_plain(option) for option in pair.choices]
    if repeated := [text for text, option in zip(pair.choices, options, strict=True) if options.count(option) > 1]:
        return "repeated options", repeated[0]
    if pair.choices and pair.answer not in pair.choices:
        return "answer not among the options", ""
    return None


def _unseen_topic(pair: Pair) -> str | None:
    for part, text in (("questions", pair.question), ("answers", pair.answer)):
        for topic, pattern in _UNSEEN[part].items():
            if re.search(pattern, text.casefold().replace("_", " ")):
                return topic
    # "Where is the tumor?" is about laterality when a wrong option differs from the answer only by its side.
    answer = pair.answer.casefold()
    sideless = [_plain(_SIDE.sub("side", option.casefold())) for option in pair.choices]
    return "laterality" if _SIDE.search(answer) and sideless.count(_plain(_SIDE.sub("side", answer))) > 1 else None
