"""Finding the bags in a folder, among the other files that tools write beside them."""

import os
from collections.abc import Iterable
from pathlib import Path

from w2t_hf.bags.formats import FEATURE_KEYS, READERS

# CLAM writes each bag twice, in these two folders.
_TWIN_FOLDERS = ("h5_files", "pt_files")


def slide_id(path: str | Path) -> str:
    """The file's name less its format suffix. Other dots stay: TCGA's names have one."""
    path = Path(path)
    return path.stem.removesuffix(".ome") if path.suffix.lower() in (".tif", ".tiff", ".btf") else path.stem


def is_bag(path: str | Path) -> bool:
    return Path(path).suffix.lower() in READERS


def visible_files(folder: str | Path) -> list[Path]:
    """Every file under `folder` that is not hidden, through linked folders too, sorted."""
    if not Path(folder).is_dir():
        raise NotADirectoryError(f"There is no folder at {folder}.")
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def find_bags(folder: str | Path) -> list[Path]:
    """One bag file for each slide under `folder`, sorted."""
    return choose_bags(visible_files(folder))


def choose_bags(files: Iterable[Path]) -> list[Path]:
    chosen: dict[str, Path] = {}
    bags = [path for path in files if is_bag(path) and not _is_side_file(path)]
    for path in sorted(bags, key=lambda path: list(READERS).index(path.suffix.lower())):
        first = chosen.setdefault(slide_id(path), path)
        if _home(first) != _home(path):
            raise ValueError(f"{first} and {path} have one name. Name the folder of one set of bags, or rename one.")
    return sorted(chosen.values())


def _home(path: Path) -> Path:
    return path.parent.parent if path.parent.name in _TWIN_FOLDERS else path.parent


def _is_side_file(path: Path) -> bool:
    """CLAM and TRIDENT keep the patches' positions in .h5 files of their own."""
    if path.suffix.lower() not in (".h5", ".hdf5"):
        return False
    import h5py

    try:
        with h5py.File(path) as file:
            return "coords" in file and not any(key in file for key in FEATURE_KEYS)
    except OSError:
        return False  # A damaged bag is kept, to be refused by name when it is loaded.
