"""Which patient an id means, and which bag files are theirs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dataset_builder.changes import Changes
from dataset_builder.pairs import Pair
from w2t_hf.bags import slide_id
from w2t_hf.patients import Identity, Manifest, barcode_patient, identify, slide_key

_FIRST_DIAGNOSTIC = re.compile(r"-DX1(?![0-9A-Z])", re.IGNORECASE)


class Cohort:
    def __init__(self, files: Sequence[Path], manifest: Manifest | None, *, dx1_only: bool = False) -> None:
        self.bags: dict[str, list[Path]] = defaultdict(list)
        self.identities: dict[str, list[Identity]] = defaultdict(list)
        # Files that the manifest leaves out.
        self.unlisted: list[Path] = []
        self._dx1_only = dx1_only
        self._slides: dict[str, set[str]] = defaultdict(set)
        self._patients: dict[str, set[str]] = defaultdict(set)
        for key, identity in (manifest or {}).items():
            self._add(key, identity)
        for file in files:
            try:
                identity = identify(slide_id(file), manifest)
            except ValueError:
                self.unlisted.append(file)
                continue
            self._add(slide_key(slide_id(file)), identity)
            if not dx1_only or _FIRST_DIAGNOSTIC.search(file.name):
                self.bags[identity.patient_id].append(file)
        self.bags = dict(self.bags)
        found = {slide_key(slide_id(file)) for file in files}
        _refuse_lost_zeros(set(manifest or ()) - found, (slide_id(file) for file in self.unlisted), "The manifest")

    def _add(self, slide: str, identity: Identity) -> None:
        self._slides[slide].add(identity.patient_id)
        self._patients[identity.patient_id.casefold()].add(identity.patient_id)
        self.identities[identity.patient_id].append(identity)

    def site(self, patient: str) -> str | None:
        return next((identity.site for identity in self.identities[patient] if identity.site), None)

    def patient_of(self, name: str) -> str | None:
        """`name` is a patient or one of their slides, in any letter case."""
        as_slide = self._slides.get(slide_key(name), set())
        as_patient = self._patients.get(name.casefold(), set())
        if name in as_patient:
            return name
        if len(candidates := as_patient or as_slide) > 1:
            raise ValueError(f"The id {name} could mean {' or '.join(sorted(candidates))}. Spell it as one of them.")
        return next(iter(candidates), barcode_patient(name))

    def patients_of(self, names: Iterable[str], holder: str) -> dict[str, str | None]:
        patients = {name: self.patient_of(name) for name in names}
        unused = self.bags.keys() - set(patients.values())
        spare = {*unused, *(slide_id(file) for patient in unused for file in self.bags[patient])}
        _refuse_lost_zeros((name for name, patient in patients.items() if patient is None), spare, holder)
        return patients

    def attach(self, pairs: Sequence[Pair], changes: Changes) -> list[Pair]:
        """The pairs whose patient has a bag, each with that patient as its id."""
        patients = self.patients_of({pair.id for pair in pairs}, "The questions")
        kept = []
        for pair in pairs:
            if (patient := patients[pair.id]) and patient in self.bags:
                kept.append(replace(pair, id=patient))
            elif self._dx1_only and patient in self.identities:
                changes.add(pair, "left out", "the patient has no DX1 slide")
            else:
                changes.add(pair, "left out", "no bag has this id")
        return kept


def _refuse_lost_zeros(unmatched: Iterable[str], spare: Iterable[str], holder: str) -> None:
    """Spreadsheets turn 007 into 7. The two may also be different people, so this is not repaired."""

    def bare(name: str) -> str:
        return re.sub(r"(?<!\d)0+(?=\d)", "", name.casefold().removesuffix(".0"))

    padded = {bare(name): name for name in sorted(spare)}
    for name in sorted(unmatched):
        if other := padded.get(bare(name)):
            raise ValueError(
                f"{holder} and the bags spell an id differently: {name} and {other}. Spreadsheets drop leading zeros. "
                "Format the column as text, and write each id as its file or patient is named."
            )
