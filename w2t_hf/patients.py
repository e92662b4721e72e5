"""Whose slide is this? A manifest or a TCGA barcode says so. Otherwise the slide is its own patient."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from w2t_hf.tables import clean_text, column_key, find_column, read_table

SPLITS = ("train", "validation", "test")
SLIDE_COLUMNS = ("slide", "slide_id", "slide_name", "file", "file_name", "wsi", "image")
PATIENT_COLUMNS = ("patient", "patient_id", "case_id", "case")
SITE_COLUMNS = ("site", "hospital", "centre", "center")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BARCODE = re.compile(r"TCGA-([A-Z0-9]{2})-[A-Z0-9]{4}(?![A-Z0-9])", re.IGNORECASE)
_FILE_SUFFIX = re.compile(
    r"(\.ome)?\.(svs|tiff?|ndpi|mrxs|scn|vms|vmu|bif|svslide|czi|dcm|qptiff|safetensors|h5|hdf5|pth?|np[yz])$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Identity:
    patient_id: str
    site: str | None = None
    split: str | None = None


Manifest = Mapping[str, Identity]


def split_name(text: str) -> str | None:
    """'Val' is 'validation'. None if `text` names no split."""
    return _SPLIT_NAMES.get(column_key(text))


def site_of(patient_id: str) -> str | None:
    """The hospital in a TCGA barcode."""
    return barcode[1].upper() if (barcode := _BARCODE.match(patient_id)) else None


def barcode_patient(name: str) -> str | None:
    """The patient in a TCGA barcode."""
    return barcode[0].upper() if (barcode := _BARCODE.match(name)) else None


def slide_key(name: str) -> str:
    """What the spellings of one slide share: no folder, file suffix or letter case, and no UUID after a barcode."""
    name = _FILE_SUFFIX.sub("", re.split(r"[/\\]", clean_text(name))[-1])
    if _BARCODE.match(name):
        name = re.sub(r"\.[0-9a-f]{8}-[0-9a-f-]{27}$", "", name, flags=re.IGNORECASE)
    return name.casefold()


def read_manifest(path: str | Path) -> dict[str, Identity]:
    """Read the columns slide, patient, and optionally site and split. The keys are `slide_key`s."""
    table = read_table(path)
    slide, patient = find_column(table, *SLIDE_COLUMNS), find_column(table, *PATIENT_COLUMNS)
    if slide is None or patient is None:
        raise ValueError(f"{path} needs the columns slide and patient. Its columns are: {', '.join(table.columns)}.")
    site = find_column(table, *SITE_COLUMNS)
    manifest: dict[str, Identity] = {}
    spellings: dict[str, str] = {}
    sites: dict[str, str] = {}
    for line, row in table.to_dict("index").items():
        if not row[slide] or not row[patient]:
            raise ValueError(f"{path}, line {line}: the slide or the patient is empty. Fill it in, or remove the row.")
        if (split := row.get("split")) and not split_name(split):
            raise ValueError(f"{path}, line {line}: {split!r} is not a split. Use train, validation or test.")
        # 'p1' and 'P1', or 'Oslo' and 'OSLO', could sit on both sides of a split.
        patient_id = barcode_patient(row[patient]) or spellings.setdefault(row[patient].casefold(), row[patient])
        hospital = sites.setdefault(column_key(row[site]), row[site]) if site else None
        identity = Identity(patient_id, hospital or site_of(patient_id), split_name(split or ""))
        if manifest.setdefault(slide_key(row[slide]), identity) != identity:
            raise ValueError(f"{path}, line {line}: slide {row[slide]} is listed twice, differently. Keep one row.")
    return manifest


def identify(slide_id: str, manifest: Manifest | None = None) -> Identity:
    """A slide that a manifest leaves out is refused, unless it has a barcode: it may belong to a listed patient."""
    if manifest is not None and (listed := manifest.get(slide_key(slide_id))):
        return listed
    if patient_id := barcode_patient(slide_id):
        return Identity(patient_id, site_of(patient_id))
    if manifest is not None:
        raise ValueError(f"The manifest has no row for slide {slide_id}. Add one, and keep any leading zeros.")
    return Identity(slide_id)
