"""Opens a dataset folder, on disk or on the Hub, without importing `datasets`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from w2t_hf.bags import Bag, Provenance, load_bag
from w2t_hf.patients import split_name
from w2t_hf.tasks import Task

FORMAT_VERSION = 1
# Not `dataset_info.json`, which `datasets` would take for its own.
DESCRIPTION_FILE = "w2t_dataset.json"


@dataclass(frozen=True)
class SlideDataset:
    root: Path
    name: str
    tasks: dict[str, Task]
    provenance: Provenance
    feature_dim: int
    # A hash of the rows, the tasks and the bags' contents.
    fingerprint: str
    synthetic: bool
    terms: list[str]
    # Each split's Parquet file, relative to `root`.
    files: dict[str, str]

    @property
    def splits(self) -> list[str]:
        return list(self.files)

    def rows(self, *splits: str) -> list[dict[str, Any]]:
        """The rows of these splits, or of all."""
        rows = []
        for split in splits or self.splits:
            if (file := self.files.get(split_name(split) or split)) is None:
                raise ValueError(f"The dataset {self.name} has no {split} split. It has: {', '.join(self.splits)}.")
            rows += pq.ParquetFile(self.root / file).read().to_pylist()
        return rows

    def load_bag(self, bags: str | Sequence[str]) -> Bag:
        """A row's slides, pooled."""
        return load_bag(bags, dataset=self.root)


def open_dataset(name_or_path: str | Path) -> SlideDataset:
    """Open a folder that `w2t dataset build` wrote, or download one from the Hub."""
    root = Path(name_or_path).expanduser()
    is_local = root.exists()
    root = root.resolve() if is_local else _download(str(name_or_path))
    try:
        description = json.loads((root / DESCRIPTION_FILE).read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
        raise ValueError(
            f"{name_or_path} is not a W2T dataset: it has no readable {DESCRIPTION_FILE}. Run `w2t dataset build`."
        ) from None
    if (version := description.pop("format_version")) > FORMAT_VERSION:
        raise ValueError(f"{name_or_path} has format {version}, and this w2t reads {FORMAT_VERSION}. Upgrade w2t-hf.")
    description["tasks"] = {task["name"]: Task(**task) for task in description["tasks"]}
    description["provenance"] = Provenance(**description["provenance"])
    return SlideDataset(root=root, name=root.name if is_local else str(name_or_path), **description)


def _download(name: str) -> Path:
    missing = f"There is no dataset folder {name}. Check the path, or write one with `w2t dataset build`."
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or Path(name).parent.is_dir():
        raise FileNotFoundError(missing)
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        # The small file first, so that some other dataset is not downloaded whole.
        hf_hub_download(name, DESCRIPTION_FILE, repo_type="dataset")
        return Path(snapshot_download(name, repo_type="dataset"))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{missing} The Hub gave no W2T dataset of that name either: {reason}") from error


def group_by_patient(rows: Iterable[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(row["patient_id"], []).append(row)
    return groups
