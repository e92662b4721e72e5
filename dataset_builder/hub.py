"""Uploads a dataset with its bags."""

from pathlib import Path
from typing import Any

from dataset_builder.card import FIGURE_FILE
from dataset_builder.folder import DESCRIPTION_FILE, open_dataset
from w2t_hf.hub import Repository
from w2t_hf.models.sharing import CARD


def push_dataset(folder: str | Path, repo_id: str, **options: Any) -> str:
    """Upload it, and say where it is. `options` are those of `Repository`.

    The list of changes stays here, since it quotes the pairs and patients that were left out.
    """
    dataset = open_dataset(folder)
    bags = sorted({bag for row in dataset.rows() for bag in row["bags"]})
    # A large upload takes several commits. Its rows go last, so that it cannot be read before it is whole.
    names = [DESCRIPTION_FILE, CARD, FIGURE_FILE, *bags, *dataset.files.values()]
    if missing := [name for name in names if not (dataset.root / name).is_file()]:
        raise FileNotFoundError(f"{folder} has lost {missing[0]}. Build the dataset again.")
    repository = Repository(repo_id, mark=DESCRIPTION_FILE, repo_type="dataset", **options)
    return repository.upload({name: dataset.root / name for name in names}, replacing=("data/", "bags/"))
