"""Writes a dataset's two kinds of data: the bags, and the Parquet rows that point at them."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
from tqdm import tqdm

from dataset_builder.cohort import Cohort
from dataset_builder.pairs import Pair
from w2t_hf.bags import Provenance, load_bag, save_bag, slide_id

_TEXT = datasets.Value("string")
FEATURES = datasets.Features(
    patient_id=_TEXT,
    site=_TEXT,
    bags=datasets.List(_TEXT),
    question=_TEXT,
    choices=datasets.List(_TEXT),
    answer=_TEXT,
    task=_TEXT,
    time=datasets.Value("float64"),
    event=datasets.Value("bool"),
    origin=_TEXT,
    label=_TEXT,
)
_HUB_FILES_PER_FOLDER = 10_000


@dataclass
class StoredBags:
    provenance: Provenance = field(default_factory=Provenance)
    feature_dim: int = 0
    # Each patient's files, relative to the dataset.
    paths: dict[str, list[str]] = field(default_factory=dict)
    hashes: list[str] = field(default_factory=list)


def store_bags(cohort: Cohort, splits: Mapping[str, str | None], folder: Path, **declared: Any) -> StoredBags:
    """Check and copy the bags of the patients in `splits`, one at a time. A link would change with its source."""
    files = [(patient, file) for patient in sorted(splits) for file in cohort.bags[patient]]
    stored = StoredBags()
    owners: dict[str, tuple[str, Path]] = {}
    for number, (patient, file) in enumerate(tqdm(files, "Storing bags", unit="bag", disable=None, leave=False)):
        bag = load_bag(file, **declared)
        if not number:
            stored.provenance, stored.feature_dim = bag.provenance, bag.features.shape[1]
        if (bag.provenance, bag.features.shape[1]) != (stored.provenance, stored.feature_dim):
            raise ValueError(
                f"{files[0][1]} ({stored.feature_dim} wide, {stored.provenance}) and {file} ({bag.features.shape[1]} "
                f"wide, {bag.provenance}) were made in different ways. Embed all slides alike, or declare the origin "
                "of files that do not state it with --bag-encoder, --mpp and --patch-size."
            )
        digest = hashlib.sha256(bag.features.contiguous().numpy().data)
        twin, twin_file = owners.setdefault(digest.hexdigest(), (patient, file))
        if splits[twin] != splits[patient]:
            raise ValueError(
                f"{twin_file} and {file} hold the same features, but one is in {splits[twin]} and one in "
                f"{splits[patient]}. Remove the copy, or give both to one patient in --manifest."
            )
        if bag.coords is not None:
            digest.update(bag.coords.contiguous().numpy().data)
        # Features that came as float16 keep their size. The first row settles it for nearly all others.
        if all(part.half().float().equal(part) for part in (bag.features[:1], bag.features)):
            bag = replace(bag, features=bag.features.half())
        subfolder = f"{number // _HUB_FILES_PER_FOLDER}/" if len(files) > _HUB_FILES_PER_FOLDER else ""
        path = f"bags/{subfolder}{slide_id(file)}.safetensors"
        save_bag(bag, folder / path)
        stored.paths.setdefault(patient, []).append(path)
        stored.hashes.append(f"{path} {digest.hexdigest()}")
    return stored


class SlideQuestions(datasets.GeneratorBasedBuilder):
    """One row for each question, with the paths of its patient's bags."""

    def __init__(self, splits: Mapping[str, Sequence[Pair]], cohort: Cohort, bags: StoredBags, **options: Any) -> None:
        self._splits, self._cohort, self._bags = splits, cohort, bags
        super().__init__(**options)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(features=FEATURES)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(split, {"split": split}) for split in self._splits]

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, pair in enumerate(self._splits[split]):
            slides = {"patient_id": pair.id, "site": self._cohort.site(pair.id), "bags": self._bags.paths[pair.id]}
            yield number, {name: slides[name] if name in slides else getattr(pair, name) for name in FEATURES}


def write_rows(splits: Mapping[str, Sequence[Pair]], cohort: Cohort, bags: StoredBags, folder: Path) -> dict[str, Path]:
    """Run the builder in a fresh cache, so that it cannot reuse the rows of an earlier build."""
    were_on = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            builder = SlideQuestions(splits, cohort, bags, cache_dir=scratch, dataset_name="rows")
            builder.download_and_prepare(f"{scratch}/out", file_format="parquet", max_shard_size="1TB")
            (folder / "data").mkdir()
            written = {split: Path(scratch, "out", f"rows-{split}.parquet") for split in splits}
            return {split: file.rename(folder / "data" / f"{split}.parquet") for split, file in written.items()}
    finally:
        if were_on:
            datasets.enable_progress_bars()
