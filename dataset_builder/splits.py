"""Puts each patient in one split: the one they were given, or a seeded and stratified one."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dataset_builder.answers import answer_key
from dataset_builder.changes import Changes
from dataset_builder.pairs import Pair
from w2t_hf.patients import SPLITS, Identity, split_name

SHARES = {"train": 0.7, "validation": 0.15, "test": 0.15}
_MOST_STRATA = 50


def split_of_file(path: Path) -> str | None:
    """'WsiVQA_val.json' is validation. 'latest.json' and 'train_and_test.json' are nothing."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.stem)
    named = set(filter(None, map(split_name, words)))
    return named.pop() if len(named) == 1 else None


def honour_splits(pairs: Sequence[Pair], identities: Mapping[str, list[Identity]], changes: Changes) -> list[Pair]:
    """A patient who was given several splits goes to the one furthest from training."""
    given: dict[str, set[str]] = defaultdict(set)
    for pair in pairs:
        given[pair.id].update([pair.split] if pair.split else [])
    chosen = {}
    for patient, splits in given.items():
        listed = {identity.split for identity in identities[patient] if identity.split}
        chosen[patient] = max(splits | listed, key=SPLITS.index, default=None)
    kept = []
    for pair in pairs:
        split = chosen[pair.id]
        if pair.split not in (None, split):
            # Moving them would change a test set that is already published.
            if split in given[pair.id]:
                changes.add(pair, "left out", f"the patient is also in {split}", f"this pair was in {pair.split}")
                continue
            changes.add(pair, "repaired", f"the manifest puts the patient in {split}", f"it was in {pair.split}")
        kept.append(pair if pair.split == split else replace(pair, split=split))
    return kept


def draw_splits(pairs: Sequence[Pair], *, seed: int) -> list[Pair]:
    """Share the patients who have no split among train and the splits that nobody was given."""
    unplaced = [pair for pair in pairs if pair.split is None]
    given = {pair.split for pair in pairs}
    shares = {split: share for split, share in SHARES.items() if split == "train" or split not in given}
    drawn = _stratify(_strata(unplaced), shares, seed)
    return [pair if pair.split else replace(pair, split=drawn[pair.id]) for pair in pairs]


def _strata(pairs: Iterable[Pair]) -> dict[str, list[tuple[str, str]]]:
    """Each patient's classes, events and tumour type."""
    marks: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for pair in pairs:
        marks[pair.id].add(("", pair.label or ""))
        if pair.event is not None:
            marks[pair.id].add((pair.task or "", str(pair.event)))
        elif pair.task and pair.task not in ("choice", "text", "caption"):
            marks[pair.id].add((pair.task, answer_key(pair.answer)))
    counts = Counter(mark for own in marks.values() for mark in own)
    values = Counter(task for task, _ in counts)
    return {
        patient: sorted(mark for mark in own if values[mark[0]] <= _MOST_STRATA and counts[mark] > 1)
        for patient, own in marks.items()
    }


def _stratify(strata: Mapping[str, list[tuple[str, str]]], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """Rare classes first, each patient joins the split that is furthest behind its share of their classes."""
    sizes = Counter(mark for marks in strata.values() for mark in marks)

    def rank(patient: str) -> tuple[object, ...]:
        rarest = min(((sizes[mark], mark) for mark in strata[patient]), default=(0, ("", "")))
        return rarest, hashlib.sha256(f"{seed} {patient}".encode()).digest()

    total = sum(shares.values())
    owed: dict[object, dict[str, float]] = defaultdict(lambda: dict.fromkeys(shares, 0.0))
    placed = {}
    for patient in sorted(strata, key=rank):
        accounts = [owed[mark] for mark in (*strata[patient], "everyone")]
        weights = [1 / sizes[mark] for mark in strata[patient]] + [1 / len(strata)]
        for account in accounts:
            for split, share in shares.items():
                account[split] += share / total
        behind = {split: sum(w * a[split] for w, a in zip(weights, accounts, strict=True)) for split in shares}
        placed[patient] = max(behind, key=behind.__getitem__)
        for account in accounts:
            account[placed[patient]] -= 1
    # A tiny cohort still fills every split, if train can spare a patient.
    for split in shares:
        spare = [patient for patient in placed if placed[patient] == "train"]
        if split not in placed.values() and len(spare) > 1:
            placed[spare[-1]] = split
    return placed
