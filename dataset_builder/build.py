"""`w2t dataset build`: from questions and bags to a folder that `load_dataset` opens."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dataset_builder.answers import drop_repeats, repair_pairs
from dataset_builder.builder import store_bags, write_rows
from dataset_builder.card import write_card
from dataset_builder.changes import Changes
from dataset_builder.clinical import read_clinical
from dataset_builder.clinical.records import name_some
from dataset_builder.cohort import Cohort
from dataset_builder.folder import DESCRIPTION_FILE, FORMAT_VERSION, open_dataset
from dataset_builder.pairs import Pair, read_captions, read_sources
from dataset_builder.report import BuildReport
from dataset_builder.splits import draw_splits, honour_splits, split_of_file
from dataset_builder.survival import OVERALL, Outcome, add_outcomes
from dataset_builder.task_table import (
    describe_tasks,
    find_labels,
    find_survival,
    name_tasks,
    others_as_text,
    unify_spellings,
)
from dataset_builder.wording import Knowledge, load_knowledge
from w2t_hf.bags import encoder_terms
from w2t_hf.bags.finding import choose_bags, visible_files
from w2t_hf.files import atomic_folder, check_folder, write_json
from w2t_hf.patients import SPLITS, read_manifest
from w2t_hf.tables import column_key
from w2t_hf.tasks import Task


def build_dataset(
    *,
    qa: Sequence[Path] = (),
    bags: Path,
    out: Path,
    clinical: Sequence[Path] = (),
    clinical_columns: Mapping[str, Any] | None = None,
    captions: Path | None = None,
    manifest: Path | None = None,
    tasks: Path | None = None,
    bag_encoder: str | None = None,
    mpp: float | None = None,
    patch_size: int | None = None,
    dx1_only: bool = False,
    seed: int = 0,
    synthetic: bool = False,
    terms: Sequence[str] = (),
) -> BuildReport:
    """Write the dataset `out`. `clinical_columns` holds options of `read_clinical`, such as `id_column`."""
    out = check_folder(out, "dataset").resolve()
    for source in filter(None, (*qa, bags, *clinical, captions, manifest, tasks)):
        if Path(source).resolve().is_relative_to(out):
            raise ValueError(f"{source} is inside {out}, which a build replaces. Move it, or change --out.")
    knowledge, changes = load_knowledge(tasks), Changes()
    read, notes = _read_pairs(qa, captions)
    cohort = _find_cohort(Path(bags), out, manifest, dx1_only)
    whole = list(repair_pairs(read, changes))
    attached = cohort.attach(whole, changes)
    if whole and not attached:
        raise ValueError(_no_match(whole[0].id, cohort))
    outcomes = _read_outcomes(clinical, clinical_columns or {}, cohort, notes)
    placed = honour_splits(attached, cohort.identities, changes)
    pairs, table = _work_out_tasks(placed, outcomes, knowledge, changes, seed)
    if not pairs:
        reasons = "; ".join(f"{reason} ({count})" for (_, reason), count in changes.counts().items())
        raise ValueError(f"No pair is left to build from: {reasons}.")
    splits = {split: rows for split in SPLITS if (rows := [pair for pair in pairs if pair.split == split])}

    with atomic_folder(out, "dataset") as folder:
        placement = {pair.id: pair.split for pair in pairs}
        stored = store_bags(cohort, placement, folder, encoder=bag_encoder, mpp=mpp, patch_size=patch_size)
        description = {
            "format_version": FORMAT_VERSION,
            "tasks": [asdict(task) for task in table.values()],
            "provenance": asdict(stored.provenance),
            "feature_dim": stored.feature_dim,
            "synthetic": synthetic,
        }
        content = [description, stored.hashes, stored.paths, {patient: cohort.site(patient) for patient in placement}]
        fingerprint = _fingerprint(content, pairs)
        # `load_dataset` caches by file name, so a name with the content's hash is never served stale.
        files = {
            split: file.rename(file.with_stem(f"{split}-{fingerprint[:16]}")).relative_to(folder).as_posix()
            for split, file in write_rows(splits, cohort, stored, folder).items()
        }
        terms = list(dict.fromkeys(filter(None, [*terms, encoder_terms(stored.provenance.encoder)])))
        write_json(
            folder / DESCRIPTION_FILE, description | {"fingerprint": fingerprint, "terms": terms, "files": files}
        )
        changes.write(folder)
        report = BuildReport(
            dataset=replace(open_dataset(folder), root=out, name=out.name),
            pairs_read=len(read),
            sizes={split: _size(rows, cohort) for split, rows in splits.items()},
            task_sizes=Counter(pair.task or "" for pair in pairs),
            changes=changes,
            notes=notes + _cohort_notes(cohort, placement, stored.provenance.encoder),
        )
        write_card(folder, report, pairs)
    return report


def _read_pairs(qa: Sequence[Path], captions: Path | None) -> tuple[list[Pair], list[str]]:
    if not qa and not captions:
        raise ValueError("There is nothing to build from. Give --qa or --captions.")
    files, skipped = read_sources(qa)
    sources = [*files.items(), *([(Path(captions), read_captions(captions))] if captions else [])]
    pairs = []
    for path, own in sources:
        split = split_of_file(path)
        pairs += [replace(pair, split=pair.split or split, origin=pair.origin or path.name) for pair in own]
    if not pairs:
        raise ValueError(f"There are no pairs in {', '.join(str(path) for path, _ in sources)}.")
    return pairs, [f"Not question files, so not read: {name_some(path.name for path in skipped)}."] if skipped else []


def _find_cohort(bags: Path, out: Path, manifest: Path | None, dx1_only: bool) -> Cohort:
    # An earlier build may lie inside the folder of bags.
    files = choose_bags(file for file in visible_files(bags.resolve()) if not file.is_relative_to(out))
    if not files:
        raise FileNotFoundError(f"{bags} holds no bags. If it holds slides, run `w2t embed` on it first.")
    return Cohort(files, read_manifest(manifest) if manifest else None, dx1_only=dx1_only)


def _no_match(example: str, cohort: Cohort) -> str:
    if not cohort.bags:
        return "No bag is left after --manifest and --dx1-only. Check that they name slides as the bag files do."
    return (
        f"No question's id matches a bag: ids look like {example}, and the bags' patients like {min(cohort.bags)}. "
        "Name each file after its id, or give --manifest with the columns slide and patient."
    )


def _read_outcomes(
    paths: Sequence[Path], columns: Mapping[str, Any], cohort: Cohort, notes: list[str]
) -> dict[str, Outcome]:
    if not paths:
        if any(columns.values()):
            raise ValueError("The id, time and event columns are those of a clinical table. Name it with --clinical.")
        return {}
    records = read_clinical(paths, **columns, note=lambda note: notes.append(f"Clinical tables, {note}"))
    outcomes: dict[str, Outcome] = {}
    for name, patient in cohort.patients_of(records, "The clinical tables").items():
        time, event = records[name].time, records[name].event
        if patient is None or time is None or event is None:
            continue
        if outcomes.setdefault(patient, (time, event)) != (time, event):
            raise ValueError(f"The clinical tables give the slides of {patient} different outcomes. Keep one.")
    if not outcomes.keys() & cohort.bags.keys():
        raise ValueError(
            "The clinical tables give no patient with a bag both a time and an event. "
            "Check their ids, or name the columns with --id-column, --time-column and --event-column."
        )
    return outcomes


def _work_out_tasks(
    pairs: list[Pair], outcomes: Mapping[str, Outcome], knowledge: Knowledge, changes: Changes, seed: int
) -> tuple[list[Pair], dict[str, Task]]:
    declared = {column_key(name) for name in {pair.task or pair.subject for pair in pairs} if name}
    pairs = name_tasks(pairs, knowledge)
    survival = find_survival(pairs, knowledge)
    if outcomes:
        survival.add(OVERALL)
    events = {knowledge.about(name).event_task or "" for name in survival}
    pairs = drop_repeats(pairs, changes, once=survival | events)
    pairs = draw_splits(add_outcomes(pairs, survival, outcomes, knowledge, changes), seed=seed)
    labels = find_labels(pairs, survival, declared, knowledge)
    pairs = others_as_text(pairs, labels | survival)
    pairs = unify_spellings(drop_repeats(pairs, changes, once=labels), labels, changes)
    return pairs, describe_tasks(pairs, survival, knowledge)


def _fingerprint(content: Any, pairs: Iterable[Pair]) -> str:
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode())
    for pair in pairs:
        digest.update(json.dumps(pair.to_record()).encode())
    return digest.hexdigest()


def _size(pairs: Sequence[Pair], cohort: Cohort) -> tuple[int, int, int]:
    patients = {pair.id for pair in pairs}
    return len(patients), sum(len(cohort.bags[patient]) for patient in patients), len(pairs)


def _cohort_notes(cohort: Cohort, used: Mapping[str, Any], encoder: str | None) -> list[str]:
    notes = []
    if cohort.unlisted:
        notes.append(f"Not in the manifest, so not stored: {name_some(file.name for file in cohort.unlisted)}.")
    if unused := sorted(cohort.bags.keys() - used.keys()):
        notes.append(f"No question asks about these patients, so their bags are not stored: {name_some(unused)}.")
    if encoder is None:
        notes.append("The bags' encoder is unknown, so a model will refuse raw slides. Declare it with --bag-encoder.")
    return notes
