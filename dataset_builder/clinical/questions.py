"""Turns clinical records into open questions."""

import random
from collections.abc import Mapping

from dataset_builder.clinical.records import SURVIVAL, ClinicalRecord
from dataset_builder.pairs import Pair
from dataset_builder.wording import Knowledge, wordings

ORIGIN = "clinical table"


def clinical_pairs(records: Mapping[str, ClinicalRecord], *, knowledge: Knowledge | None = None) -> list[Pair]:
    """One pair for each known field of each patient, and one for survival."""

    def ask(patient: str, task: str, subject: str, answer: str, record: ClinicalRecord | None = None) -> Pair:
        # Seeded by the pair, so that adding a row to the table rewords no other question.
        question = random.Random(f"{patient} {task}").choice(wordings(subject, knowledge))
        time, event = (record.time, record.event) if record else (None, None)
        return Pair(patient, question, answer, task=task, subject=subject, time=time, event=event, origin=ORIGIN)

    pairs = []
    for patient, record in records.items():
        pairs += [ask(patient, name, name.replace("_", " "), value) for name, value in record.fields.items()]
        if record.time is not None:
            pairs.append(ask(patient, SURVIVAL, "survival time", f"{record.time:.0f}", record))
    return pairs
