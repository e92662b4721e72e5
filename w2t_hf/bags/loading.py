"""Loading, checking, pooling and saving bags."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from w2t_hf.bags.bag import Bag, Provenance
from w2t_hf.bags.encoder_table import ENCODERS, canonical_encoder
from w2t_hf.bags.finding import slide_id
from w2t_hf.bags.formats import FORMAT_VERSION, READERS
from w2t_hf.files import atomic_file


def load_bag(
    source: str | Path | Sequence[str | Path],
    *,
    dataset: str | Path | None = None,
    encoder: str | None = None,
    mpp: float | None = None,
    patch_size: int | None = None,
    slide_mpp: float | None = None,
) -> Bag:
    """Load one slide's bag, or pool those of one patient's slides.

    `dataset` is the folder or Hub id that relative paths belong to. `encoder`, `mpp` and `patch_size` declare the
    origin of files that do not state it. `slide_mpp` is the slide's own scale, for coordinates stored in micrometres.
    """
    for option, value in (("mpp", mpp), ("patch size", patch_size), ("slide's mpp", slide_mpp)):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"The {option} must be a number above zero, not {value}.")
    declared = Provenance(canonical_encoder(encoder) if encoder else None, mpp, patch_size)
    names = [source] if isinstance(source, str | Path) else source
    return pool_bags([_load(_locate(name, dataset), declared, slide_mpp) for name in names])


def pool_bags(bags: Sequence[Bag]) -> Bag:
    """One patient's slides as one bag, in the order given. Patches of several slides share no coordinates."""
    if not bags:
        raise ValueError("No bag was given. Name at least one.")
    first = bags[0]
    for bag in bags[1:]:
        if (bag.provenance, bag.features.shape[1]) != (first.provenance, first.features.shape[1]):
            both = "; ".join(f"{b.slide_id}: {b.features.shape[1]} wide, {b.provenance}" for b in (first, bag))
            raise ValueError(f"Bags made in different ways cannot be pooled ({both}). Embed both in the same way.")
    return first if len(bags) == 1 else Bag(torch.cat([bag.features for bag in bags]), provenance=first.provenance)


def save_bag(bag: Bag, path: str | Path, *, notes: Mapping[str, str] | None = None) -> None:
    """Write `bag` as safetensors, with `notes` as further header entries."""
    if Path(path).suffix != ".safetensors":
        raise ValueError(f"{path} must end in .safetensors, or it could not be loaded again.")
    if fault := _fault(bag):
        raise ValueError(f"{path} was not written: {fault}.")
    tensors = {"features": bag.features.contiguous()}
    if bag.coords is not None:
        tensors["coords"] = bag.coords.contiguous()
    described = {"slide_size": bag.slide_size, "patch_extent": bag.patch_extent, "provenance": asdict(bag.provenance)}
    header = {key: json.dumps(value) for key, value in described.items()}
    header |= {"format_version": str(FORMAT_VERSION), "slide_id": bag.slide_id or slide_id(path)}
    with atomic_file(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(tensors, partial, metadata={**(notes or {}), **header})
        partial.chmod(mode)  # safetensors makes its file private, whatever the umask.
        _sort_header(partial)


def _sort_header(path: Path) -> None:
    """safetensors shuffles its header on each write. Sorted, equal bags are equal files with equal hashes."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.dumps(json.loads(file.read(length)), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        file.seek(8)
        file.write(header.encode().ljust(length))


def _locate(name: str | Path, dataset: str | Path | None) -> Path:
    path = Path(name)
    if dataset is None:
        return path
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name} lies outside the dataset {dataset}. A dataset's bags have paths inside its folder.")
    if Path(dataset).is_dir():
        return Path(dataset) / path
    if isinstance(dataset, Path) or dataset.count("/") != 1 or dataset.startswith((".", "/")):
        raise FileNotFoundError(f"{dataset} is neither a dataset folder nor a Hub id such as user/wsi-vqa.")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(dataset, path.as_posix(), repo_type="dataset"))


def _load(path: Path, declared: Provenance, slide_mpp: float | None) -> Bag:
    if not path.is_file():
        raise FileNotFoundError(f"There is no bag file at {path}.")
    if path.suffix.lower() not in READERS:
        raise ValueError(f"{path} is not a bag ({', '.join(READERS)}). If it is a slide, run `w2t embed` on it.")
    try:
        bag = READERS[path.suffix.lower()](path, slide_mpp)
    except Exception as error:  # Each library has errors of its own for a damaged file.
        cause = str(error).partition("\n")[0].rstrip(".") or "it is empty"
        advice = "" if isinstance(error, ValueError) else " If it is cut short or damaged, copy or embed it again."
        raise ValueError(f"{path} cannot be read as a bag: {cause}.{advice}") from error
    if bag.features.is_floating_point():
        bag = replace(bag, features=bag.features.float())
    if fault := _fault(bag):
        raise ValueError(f"{path} is not a usable bag: {fault}. Embed the slide again, or leave it out.")
    coords = bag.coords if bag.coords is None else bag.coords.double().round().long()
    made = _declare(path, bag, declared)
    return replace(bag, coords=coords, slide_id=bag.slide_id or slide_id(path), provenance=made)


def _fault(bag: Bag) -> str | None:
    features, coords = bag.features, bag.coords
    if not features.numel():
        return "it holds no patches"
    if features.ndim != 2 or not features.is_floating_point():
        return f"its features are {features.dtype} of shape {tuple(features.shape)}, not floats of (patches, width)"
    # The extremes show any NaN or infinity, without a mask as large as the bag.
    if not all(extreme.isfinite() for extreme in features.aminmax()):
        return "its features hold NaN or infinite values"
    if coords is not None and (coords.shape != (len(features), 2) or not coords.isfinite().all()):
        return (
            f"its coordinates, of shape {tuple(coords.shape)}, are not one (x, y) for each of {len(features)} patches"
        )
    return None


def _declare(path: Path, bag: Bag, declared: Provenance) -> Provenance:
    made: dict[str, Any] = asdict(bag.provenance)
    for key, option in (("encoder", "--bag-encoder"), ("mpp", "--mpp"), ("patch_size", "--patch-size")):
        stated, given = made[key], getattr(declared, key)
        if stated is None:
            made[key] = given
        elif given not in (None, stated) and not (key == "mpp" and math.isclose(stated, given, rel_tol=0.01)):
            raise ValueError(f"{path} says that its {key} is {stated}, but {option} declares {given}. Drop the option.")
    if spec := ENCODERS.get(made["encoder"]):
        if spec.width != bag.features.shape[1]:
            raise ValueError(
                f"{path} has features {bag.features.shape[1]} wide, but those of {spec.id} are {spec.width} wide. "
                "Give --bag-encoder the encoder that made it."
            )
        made["pooling"] = made["pooling"] or spec.pooling
        made["normalisation"] = made["normalisation"] or str(spec.preprocessing)
    return Provenance(**made)
