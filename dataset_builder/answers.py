"""When two answers are the same, and which option a garbled answer means."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from dataset_builder.changes import Changes
from dataset_builder.pairs import Pair

_PREAMBLE = re.compile(r"^(the )?(correct )?(option|answer|choice)\b( is\b)?[ :]*")
_LETTERED = re.compile(r"\(?([a-z])(?:\)?|\s*[).:(-]\s*(.+?)\)?)")
# The next question's number, run on after the answer: 'moderate to poor4.'. After a code such as 'pt2' it is unclear.
_RUN_ON = re.compile(r"(.*[a-z]{4})\d\.")


@lru_cache(maxsize=1 << 16)
def answer_key(answer: str) -> str:
    """Letter case, spacing, a closing full stop and a spreadsheet's '.0' change no answer. Signs such as '+' do."""
    key = " ".join(answer.casefold().split()).rstrip(". ")
    return re.sub(r"^(\d+)\.0$", r"\1", key) or answer


def match_option(answer: str, choices: Sequence[str]) -> str | None:
    """The one option that `answer` means, or None if that is in any doubt."""
    if answer in choices:
        return answer
    options = {answer_key(choice): choice for choice in reversed(choices)}
    key = answer_key(answer)
    bare = _PREAMBLE.sub("", key)
    for text in (key, bare, bare.removeprefix("(").removesuffix(")")):
        if text in options:
            return options[text]
    if (lettered := _LETTERED.fullmatch(bare)) and (index := ord(lettered[1]) - ord("a")) < len(choices):
        agrees = lettered[2] is None or answer_key(choices[index]) in (answer_key(lettered[2]), f"{lettered[2]})")
        return choices[index] if agrees else None
    run_on = _RUN_ON.fullmatch(answer.casefold())
    return options.get(answer_key(run_on[1])) if run_on else None


def repair_pairs(pairs: Iterable[Pair], changes: Changes) -> Iterator[Pair]:
    """Yield the pairs that are whole. A closed one then has distinct options, and its answer is one of them."""
    for pair in pairs:
        parts = {
            "id": pair.id,
            "question": pair.question or pair.task == "caption",
            "answer": pair.answer or pair.time is not None,
        }
        if missing := [name for name, value in parts.items() if not value]:
            changes.add(pair, "left out", f"no {missing[0]}")
        elif not pair.choices:
            yield pair
        elif repaired := _repair_closed(pair, changes):
            yield repaired


def _repair_closed(pair: Pair, changes: Changes) -> Pair | None:
    answer, distinct = match_option(pair.answer, pair.choices), {}
    for choice in pair.choices:
        distinct[answer_key(choice)] = answer if answer and answer_key(choice) == answer_key(answer) else choice
    if answer is None or len(distinct) < 2:
        reason = "the answer matches no option" if answer is None else "fewer than two options"
        changes.add(pair, "left out", reason, " | ".join(pair.choices))
        return None
    if answer != pair.answer:
        changes.add(pair, "repaired", "the answer was matched to its option", answer)
    if len(distinct) < len(pair.choices):
        changes.add(pair, "repaired", "a repeated option was removed", " | ".join(pair.choices))
    return replace(pair, answer=answer, choices=tuple(distinct.values()))


def drop_repeats(pairs: Iterable[Pair], changes: Changes, *, once: set[str]) -> list[Pair]:
    """Leave out copies. A patient has one answer in each task of `once`: if theirs conflict, none is kept."""
    groups: dict[tuple[object, ...], list[Pair]] = {}
    for pair in pairs:
        content = () if pair.task in once else (pair.question, pair.choices, pair.answer)
        groups.setdefault((pair.id, pair.task, *content), []).append(pair)
    kept = []
    for first, *others in groups.values():
        if others and len({(answer_key(pair.answer), pair.time, pair.event) for pair in (first, *others)}) > 1:
            for pair in (first, *others):
                changes.add(pair, "left out", "the patient has conflicting answers in one task", pair.task or "")
            continue
        kept.append(first)
        for pair in others:
            changes.add(pair, "left out", "the patient already has this question", first.source)
    return kept
