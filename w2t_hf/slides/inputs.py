"""Finding slides among files and folders, and giving each a name of its own."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from w2t_hf.bags import is_bag, slide_id
from w2t_hf.bags.finding import choose_bags, visible_files
from w2t_hf.files import MARKER

MASKS = "masks"
_PICTURES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2"}
# With formats that OpenSlide lacks, so that such a slide is refused by name rather than passed over.
_SLIDES = {".svs", ".tif", ".tiff", ".btf", ".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".svslide", ".bif", ".dcm"}
_SLIDES |= {".czi", ".avs", ".qptiff", ".isyntax", ".vsi", ".kfb", ".sdpc"}
_PICTURE_OF = re.compile(r"[._ -](thumb|thumbnail|mask|label|macro|preview|overview)$", re.IGNORECASE)

Paths = str | Path | Iterable[str | Path]


def find_inputs(paths: Paths) -> list[Path]:
    """The slides and bags among files and folders. A slide that has a bag among them is left to its bag."""
    files = _files(paths)
    bags = {slide_id(path): path for path in choose_bags(files)}
    slides = _name_slides(path for path in files if not is_bag(path))
    return sorted({**slides, **bags}.values())


def find_slides(paths: Paths) -> dict[str, Path]:
    """The slides among files and folders, by the id that their bags get.

    An id is the file's name less its suffix. Different slides with one name get their folders' names in front.
    """
    return _name_slides(path for path in _files(paths) if not is_bag(path))


def fingerprint(path: Path) -> str:
    """Tells slides apart from a few megabytes of each, wherever they are moved."""
    size, chunk = path.stat().st_size, 1 << 16
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(chunk, size // 64)):
            file.seek(offset)
            digest.update(file.read(chunk))
    return digest.hexdigest()[:16]


def _files(paths: Paths) -> list[Path]:
    files: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder at {path}.")
        files += _folder_files(path) if path.is_dir() else [path]
    return list({path.absolute(): path for path in files}.values())


def _folder_files(folder: Path) -> list[Path]:
    files = [p for p in visible_files(folder) if not (p.parent.name == MASKS and (p.parents[1] / MARKER).exists())]
    main = [path for path in files if path.suffix.lower() in _SLIDES or is_bag(path)]
    names = {slide_id(path) for path in main}
    # A VMS slide is an index beside its JPEG strips.
    strips = {path.parent for path in main if path.suffix.lower() == ".vms"}
    pictures = [path for path in files if path.suffix.lower() in _PICTURES and path.parent not in strips]
    return sorted(main + [path for path in pictures if _PICTURE_OF.sub("", path.stem) not in names])


def _name_slides(paths: Iterable[Path]) -> dict[str, Path]:
    by_name: dict[str, list[Path]] = defaultdict(list)
    named: dict[str, Path] = {}
    for path in _one_file_a_series(paths):
        by_name[slide_id(path).casefold()].append(path)  # Some file systems ignore case.
    for same in by_name.values():
        if len(same) > 1:
            same = list({fingerprint(path) if path.exists() else path: path for path in reversed(same)}.values())
        for name, path in zip(_distinct_names(same), same, strict=True):
            if named.setdefault(name, path) != path:
                raise ValueError(f"{named[name]} and {path} would share the name {name}. Rename one.")
    return dict(sorted(named.items()))


def _distinct_names(paths: list[Path]) -> list[str]:
    parents = [path.absolute().parent.parts[1:] for path in paths]
    for depth in range(max(map(len, parents)) + 1):
        names = ["_".join([*above[::-1][:depth][::-1], slide_id(p)]) for above, p in zip(parents, paths, strict=True)]
        if len({name.casefold() for name in names}) == len(paths):
            return names
    return [f"{slide_id(path)}_{fingerprint(path)[:8]}" for path in paths]


def _one_file_a_series(paths: Iterable[Path]) -> list[Path]:
    """A DICOM slide is a file for each level, and any of them opens it whole."""
    kept: dict[object, Path] = {}
    for path in paths:
        key: object = path
        if path.suffix.lower() == ".dcm":
            import openslide

            with suppress(openslide.OpenSlideError), openslide.OpenSlide(path) as slide:
                key = (path.parent, slide.properties.get("dicom.SeriesInstanceUID", path))
        kept.setdefault(key, path)
    return list(kept.values())
