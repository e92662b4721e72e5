"""Assigns patients to cross-validation folds: as a table says, or seeded and stratified."""

from collections import Counter
from pathlib import Path

from dataset_builder.folder import SlideDataset
from training.scoring.controls import training_rows
from training.scoring.study import Row
from w2t_hf.patients import PATIENT_COLUMNS, SITE_COLUMNS, barcode_patient
from w2t_hf.tables import column_key, find_column, read_table

_PLACEHOLDERS = ("", "na", "n_a", "nan", "none", "null")


def assign_folds(
    dataset: SlideDataset, *, table: str | Path | None, group_by: str | None, count: int
) -> tuple[list[Row], list[str]]:
    """The rows that take part, each with its `fold`, and notes on who does not."""
    rows = training_rows(dataset)
    notes: list[str] = []
    groups = {row["patient_id"]: row["patient_id"] for row in rows}
    if table:
        groups, notes = _read_groups(Path(table), column_key(group_by or "fold"), dataset)
        if not group_by:
            rows = dataset.rows()
    elif group_by:
        groups = _hospitals(rows, group_by)
    rows = [row for row in rows if row["patient_id"] in groups]
    if table and not group_by:
        if tested := groups.keys() - {row["patient_id"] for row in training_rows(dataset)}:
            notes.append(f"The folds hold {len(tested):,} patients of the dataset's test split.")
        folds = _numbered(groups, table)
    else:
        folds = _draw(rows, dataset, groups, count)
    if len(set(folds.values())) < 2:
        raise ValueError("Every patient is in one fold. Cross-validation needs two or more.")
    return [row | {"fold": folds[row["patient_id"]]} for row in rows], notes


def _hospitals(rows: list[Row], column: str) -> dict[str, str]:
    if column_key(column) not in SITE_COLUMNS:
        raise ValueError(
            f"The dataset has no column {column}. Use site, or give --folds a table of patient_id and {column}."
        )
    if unknown := {row["patient_id"] for row in rows if not row["site"]}:
        raise ValueError(
            f"{len(unknown):,} patients, such as {min(unknown)}, have no hospital. "
            "Build the dataset with a --manifest that has a site column."
        )
    return {row["patient_id"]: row["site"] for row in rows}


def _read_groups(path: Path, column: str, dataset: SlideDataset) -> tuple[dict[str, str], list[str]]:
    table = read_table(path, required=[column])
    if (patient_column := find_column(table, *PATIENT_COLUMNS, "id")) is None:
        raise ValueError(f"{path} has no column patient_id. Its columns are: {', '.join(table)}.")
    patients = {row["patient_id"].casefold(): row["patient_id"] for row in dataset.rows()}
    groups: dict[str, str] = {}
    unknown = []
    for line, name, group in table[[patient_column, column]].itertuples():
        if not name or column_key(group) in _PLACEHOLDERS:
            raise ValueError(
                f"{path}, line {line}: the patient or the {column} is empty. Fill it in, or remove the row."
            )
        # One group spelled in two ways would be split between folds.
        group = " ".join(group.casefold().split()).removesuffix(".0")
        if (patient := patients.get((barcode_patient(name) or name).casefold())) is None:
            unknown.append(name)
        elif groups.setdefault(patient, group) != group:
            raise ValueError(f"{path}, line {line}: {patient} already has {column} {groups[patient]}. Keep one.")
    if not groups:
        raise ValueError(f"{path} names no patient of {dataset.name}, whose ids look like {min(patients.values())}.")
    notes = []
    if unknown:
        notes.append(f"{len(unknown):,} rows of {path.name}, such as {unknown[0]}, name no patient of the dataset.")
    if unlisted := {row["patient_id"] for row in training_rows(dataset)} - groups.keys():
        notes.append(
            f"{len(unlisted):,} training patients, such as {min(unlisted)}, are not in {path.name} and are left out."
        )
    return groups, notes


def _numbered(folds: dict[str, str], table: str | Path) -> dict[str, int | str]:
    """Numbers stay numbers. Other names lose what a folder's name cannot hold."""
    names = {name: int(name) if name.isdecimal() else column_key(name) for name in set(folds.values())}
    if len(set(map(type, names.values()))) > 1:
        odd = min(name for name in names if not name.isdecimal())
        raise ValueError(
            f"{table} numbers its folds from 0 or 1, but one is {odd!r}. Correct those rows, or remove them."
        )
    return {patient: names[name] for patient, name in folds.items()}


def _draw(rows: list[Row], dataset: SlideDataset, groups: dict[str, str], count: int) -> dict[str, int | str]:
    from sklearn.model_selection import StratifiedGroupKFold

    patients = sorted({row["patient_id"] for row in rows})
    if (available := len({groups[patient] for patient in patients})) < count:
        raise ValueError(f"There are {available} patients or groups to share among {count} folds. Lower --num-folds.")
    # A patient counts once as a patient and once for each class and event, so all of these are balanced together.
    marks = [(patient, "patient") for patient in patients]
    for row in rows:
        if (kind := dataset.tasks[row["task"]].kind) in ("label", "survival"):
            marks.append((row["patient_id"], f"{row['task']}: {row['answer' if kind == 'label' else 'event']}"))
    sizes = Counter(mark for _, mark in marks)
    owners, strata = zip(*((patient, mark) for patient, mark in marks if sizes[mark] >= count), strict=True)
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=0)
    splits = splitter.split(strata, strata, [groups[patient] for patient in owners])
    return {owners[at]: fold for fold, (_, held_out) in enumerate(splits) for at in held_out}
