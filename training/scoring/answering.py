"""Asks a checkpoint the questions of a dataset, on each patient's own slides and on other patients'."""

import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from dataset_builder.folder import SlideDataset
from training.scoring.captions import rank_captions
from training.scoring.controls import NO_HOSPITALS, knows_hospitals
from training.scoring.study import Answer, Row, Run, System
from w2t_hf import processes
from w2t_hf.bags import Bag
from w2t_hf.captioning import BATCH_SLIDES

if TYPE_CHECKING:
    from w2t_hf.checkpoint import Checkpoint

OWN_SLIDES = "model"
# For each swap control, the column whose value a patient must share with the owner of the slides.
SWAPS = {"swapped_slides": None, "swapped_within_hospital": "site"}
BATCH_PATIENTS, BATCH_PATCHES = 16, 20_000
_KEPT = ("generated", "probabilities", "risk", "out_of_scope", "notice", "embedding")


def answer_rows(
    checkpoint: "Checkpoint", dataset: SlideDataset, rows: list[Row], *, full: bool
) -> dict[str, list[Answer | None]]:
    """One answer a row under OWN_SLIDES and, when `full`, with free text and under each of SWAPS too."""
    positions: dict[str, list[int]] = {}
    for at, row in enumerate(rows):
        positions.setdefault(row["patient_id"], []).append(at)
    patients = {patient: rows[own[0]] for patient, own in positions.items()}
    # For each system, whose questions are put to each patient's slides.
    own = {OWN_SLIDES: {patient: patient for patient in patients}}
    swapped = {name: derangement(patients, within=column) for name, column in SWAPS.items() if full}
    found: list[tuple[tuple[str, int], Answer | None]] = []
    size = BATCH_SLIDES if any(task.kind == "caption" for task in checkpoint.tasks.values()) else BATCH_PATIENTS
    for bags in _batches(dataset, processes.my_share(list(patients.values())), size):
        for systems, free_text in ((own, full), (swapped, False)):
            asked = {
                owner: [(name, at) for name, of in systems.items() if owner in of for at in positions[of[owner]]]
                for owner in bags
            }
            if asked := {owner: places for owner, places in asked.items() if places}:
                questions = [[_question(rows[at]) for _, at in places] for places in asked.values()]
                replies = checkpoint.answer([bags[owner] for owner in asked], questions, free_text=free_text)
                for places, answers in zip(asked.values(), replies, strict=True):
                    found += zip(places, map(_answer, answers), strict=True)
    runs: dict[str, list[Answer | None]] = {name: [None] * len(rows) for name in own | swapped}
    for (name, at), answer in processes.gather(found):
        runs[name][at] = answer
    rank_captions(checkpoint, rows, runs)
    return runs


def derangement(patients: dict[str, Row], *, within: str | None) -> dict[str, str]:
    """Map each patient to another with the same value of `within`, one to one. A patient with no peer is left out."""
    groups: dict[str, list[str]] = {}
    for patient in sorted(patients):
        if group := patients[patient].get(within) if within else "all":
            groups.setdefault(group, []).append(patient)
    pairs: dict[str, str] = {}
    for members in groups.values():
        random.Random(0).shuffle(members)
        if len(members) > 1:
            pairs |= zip(members, members[1:] + members[:1], strict=True)
    return pairs


def swap_controls(rows: list[Row], runs: Sequence[dict[str, Any]]) -> dict[str, System]:
    """The swap controls among the results of `answer_rows`, one for each seed, or why each is absent."""
    controls: dict[str, System] = {}
    for name, within in SWAPS.items():
        swapped: list[Run] = [run.get(name, []) for run in runs]
        if within and not knows_hospitals(rows):
            controls[name] = NO_HOSPITALS
        elif not all(swapped):
            controls[name] = "A --quick run swaps no slides."
        else:
            controls[name] = swapped if any(swapped[0]) else "No scored patient has another to swap slides with."
    return controls


def _batches(dataset: SlideDataset, patients: Sequence[Row], size: int) -> Iterator[dict[str, Bag]]:
    batch: dict[str, Bag] = {}
    for row in tqdm(patients, "Answering", unit="patient", leave=False, disable=None if processes.is_main() else True):
        batch[row["patient_id"]] = dataset.load_bag(row["bags"])
        if len(batch) == size or sum(len(bag.features) for bag in batch.values()) > BATCH_PATCHES:
            yield batch
            batch = {}
    yield batch


def _question(row: Row) -> dict[str, Any]:
    return {key: row[key] for key in ("question", "choices", "task")}


def _answer(reply: dict[str, Any] | None) -> Answer | None:
    if reply is None:
        return None
    return {"prediction": reply["answer"]} | {key: reply[key] for key in _KEPT if reply.get(key) not in (None, [])}
