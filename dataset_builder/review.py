"""The sheet in which a pathologist checks pairs, and the reading of the verdicts."""

import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

from dataset_builder.answers import match_option
from dataset_builder.filters import Reject
from dataset_builder.pairs import Pair
from w2t_hf.tables import column_key, read_table, write_table

_VERDICTS = {
    **dict.fromkeys(("keep", "accept", "ok", "yes", "y", "correct"), True),
    **dict.fromkeys(("reject", "drop", "remove", "no", "n", "wrong"), False),
}
_TO_FILL = ("verdict", "corrected_question", "corrected_answer", "comment")


class Review(NamedTuple):
    kept: list[Pair]  # In their first order, with those that have no verdict unless they were to be left out.
    rejects: list[Reject]
    corrected: int
    unreviewed: int


def write_review_sheet(
    path: str | Path, pairs: Sequence[Pair], *, reports: Mapping[str, str], sample: int | None = None, seed: int = 0
) -> int:
    """Write one row a pair, or a random sample of them. Gives the number of rows."""
    if Path(path).exists():
        raise FileExistsError(f"{path} exists, and may hold verdicts. Name a new file with --out.")
    distinct = list({_key(pair): pair for pair in pairs}.values())
    chosen = sorted(random.Random(seed).sample(range(len(distinct)), min(sample or len(distinct), len(distinct))))
    width = max((len(pair.choices) for pair in distinct), default=0)
    rows = [
        {"id": pair.id, **_shown(pair, width), **dict.fromkeys(_TO_FILL), "origin": pair.origin, "key": _key(pair)}
        | ({"report": reports.get(pair.id)} if reports else {})
        for pair in (distinct[at] for at in chosen)
    ]
    write_table(path, rows)
    return len(rows)


def apply_review(pairs: Sequence[Pair], sheet: str | Path, *, reviewed_only: bool = False) -> Review:
    """Rows are matched by their key, so the sheet may be sorted or cut down."""
    by_key = {_key(pair): pair for pair in pairs}
    outcomes: dict[str, Pair | Reject] = {}
    for line, row in read_table(sheet, required=("key", "verdict")).to_dict("index").items():
        try:
            if row["key"] not in by_key:
                raise ValueError(f"no pair has the key {row['key']!r}. Give the file that the sheet was made from.")
            outcome = _outcome(by_key[row["key"]], row)
            if outcome and outcomes.setdefault(row["key"], outcome) != outcome:
                raise ValueError("an earlier row has another verdict on this pair. Keep one of them.")
        except ValueError as error:
            raise ValueError(f"{sheet}, line {line}: {error}") from None
    if not outcomes:
        raise ValueError(f"{sheet} holds no verdict. Write keep or reject in its verdict column, and save it.")
    kept, rejects, corrected, unreviewed = [], [], 0, 0
    for pair in pairs:
        outcome = outcomes.get(_key(pair))
        unreviewed += outcome is None
        if isinstance(outcome, Reject):
            rejects.append(outcome._replace(pair=pair))
        elif outcome:
            is_changed = (outcome.question, outcome.answer) != (pair.question, pair.answer)
            corrected += is_changed
            origin = "; ".join(filter(None, (pair.origin, "corrected in review" if is_changed else "kept in review")))
            kept.append(replace(pair, question=outcome.question, answer=outcome.answer, origin=origin))
        elif reviewed_only:
            rejects.append(Reject(pair, "not reviewed"))
        else:
            kept.append(pair)
    return Review(kept, rejects, corrected, unreviewed)


def _key(pair: Pair) -> str:
    # The letter in front stops a spreadsheet from reading the key as a number.
    return (
        "k" + hashlib.sha256(json.dumps([pair.id, pair.question, pair.choices, pair.answer]).encode()).hexdigest()[:12]
    )


def _shown(pair: Pair, width: int) -> dict[str, str]:
    options = dict(zip(ascii_lowercase.upper(), (*pair.choices, *[""] * (width - len(pair.choices))), strict=False))
    # With columns named question and answer, a build from this folder would take the sheet for more pairs.
    return {"question_asked": pair.question, **options, "answer_given": pair.answer}


def _outcome(pair: Pair, row: Mapping[str, str]) -> Pair | Reject | None:
    verdict = _VERDICTS.get(column_key(row["verdict"]))
    if row["verdict"] and verdict is None:
        raise ValueError(f"the verdict is {row['verdict']!r}. Write keep or reject, or leave it empty.")
    if verdict is False:
        return Reject(pair, "rejected in review", row.get("comment", ""))
    for column, text in _shown(pair, len(pair.choices)).items():
        if (cell := row.get(column_key(column), text)).casefold().split() != text.casefold().split():
            raise ValueError(
                f"{column} was {text!r} and is now {cell!r}. Restore it, and put changes in corrected_question or "
                "corrected_answer. If a spreadsheet changed it, use an .xlsx sheet, whose cells stay text."
            )
    question, answer = row.get("corrected_question"), row.get("corrected_answer")
    if answer and pair.time is not None:
        raise ValueError("survival cannot be corrected here. Reject the pair, or correct the clinical table.")
    if answer and pair.choices:
        letters = dict(zip(ascii_lowercase, pair.choices, strict=False))
        if not (answer := match_option(answer, pair.choices) or letters.get(answer.casefold())):
            raise ValueError(f"{row['corrected_answer']!r} is not one of the options. Write its letter or its text.")
    if verdict or question or answer:
        return replace(pair, question=question or pair.question, answer=answer or pair.answer)
    return None
