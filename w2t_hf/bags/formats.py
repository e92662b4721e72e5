"""One reader for each kind of bag file. They convert coordinates and leave the checks to `load_bag`."""

import json
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from w2t_hf.bags.bag import Bag, Provenance
from w2t_hf.bags.encoder_table import ENCODERS, canonical_encoder

FORMAT_VERSION = 1
FEATURE_KEYS = ("features", "feats")


def read_header(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
    if int(header.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise ValueError(f"it has format version {header['format_version']}, from a newer W2T. Upgrade this package")
    return header


def _read_safetensors(path: Path, slide_mpp: float | None) -> Bag:
    header = read_header(path)
    with safe_open(path, "pt") as file:
        features, coords = _arrays({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    size, extent, made = (json.loads(header.get(key, "null")) for key in ("slide_size", "patch_extent", "provenance"))
    return Bag(features, coords, header.get("slide_id"), size and tuple(size), extent, Provenance(**made or {}))


def _read_h5(path: Path, slide_mpp: float | None) -> Bag:
    import h5py

    with h5py.File(path) as file:
        features, coords = _arrays(file)
        parts = [file, *(file[key] for key in (*FEATURE_KEYS, "coords") if key in file)]
        said = {key: value for part in parts for key, value in part.attrs.items()}
    if "extractor" in said or "unit" in said:
        return _stamp_bag(features, coords, said, slide_mpp)
    size = (int(said["level0_width"]), int(said["level0_height"])) if "level0_width" in said else None
    extent = float(said["patch_size_level0"]) if "patch_size_level0" in said else _grid_step(coords)
    encoder = _named_by("trident", said.get("encoder"), features)
    made = Provenance(encoder)
    if "target_magnification" in said:
        made = Provenance(encoder, 10 / float(said["target_magnification"]), int(said["patch_size"]))
    return Bag(features, coords, slide_size=size, patch_extent=extent, provenance=made)


def _stamp_bag(features: torch.Tensor, coords: Any, said: Mapping[str, Any], slide_mpp: float | None) -> Bag:
    name = re.sub(r"-[0-9a-f]{8}$", "", str(said.get("extractor", "")))
    encoder = _named_by("stamp", "virchow2-cls" if name == "virchow2" else name, features)
    microns, pixels = float(said.get("tile_size_um", said.get("tile_size", 0))), int(said.get("tile_size_px", 0))
    made = Provenance(encoder, microns / pixels if microns and pixels else None, pixels or None)
    # STAMP stores micrometres and not the slide's scale, without which they cannot become pixels.
    if coords is None or slide_mpp is None or said.get("unit") != "um":
        return Bag(features, provenance=made)
    coords = coords.double() / slide_mpp
    return Bag(features, coords, patch_extent=microns / slide_mpp or _grid_step(coords), provenance=made)


def _read_torch(path: Path, slide_mpp: float | None) -> Bag:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError("it holds more than tensors, and W2T never unpickles objects. Save the tensor alone") from None
    features, coords = _arrays(stored if isinstance(stored, Mapping) else {"features": stored})
    index, config = path.with_suffix(".index.npz"), path.with_name("bags_config.json")
    made = _slideflow_provenance(json.loads(config.read_bytes()), features) if config.is_file() else Provenance()
    if not index.is_file():
        return Bag(features, coords, patch_extent=_grid_step(coords), provenance=made)
    with np.load(index) as file:
        centres = _tensor(file["arr_0"])
    extent = made.mpp * made.patch_size / slide_mpp if made.mpp and made.patch_size and slide_mpp else None
    extent = extent or _grid_step(centres)
    return Bag(features, centres.double() - extent / 2 if extent else None, patch_extent=extent, provenance=made)


def _slideflow_provenance(config: Mapping[str, Any], features: torch.Tensor) -> Provenance:
    name, pixels, field = config.get("extractor"), config.get("tile_px"), config.get("tile_um")
    if isinstance(name, Mapping):
        name = name.get("kwargs", {}).get("model_name") or name["class"].rpartition(".")[2].removesuffix("Features")
    mpp = None
    if pixels and field:
        mpp = 10 / float(field.lower().removesuffix("x")) if isinstance(field, str) else field / pixels
    stain = "Slideflow's stain normaliser" if config.get("normalizer") else None
    return Provenance(_named_by("slideflow", name, features), mpp, pixels, normalisation=stain)


def _read_numpy(path: Path, slide_mpp: float | None) -> Bag:
    return Bag(*_arrays({"features": np.load(path, mmap_mode="c", allow_pickle=False)}))


def _arrays(stored: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
    key = next((key for key in FEATURE_KEYS if key in stored), None)
    if key is None:
        raise ValueError(f"it has no `features` array, only: {', '.join(map(str, list(stored)[:5])) or 'nothing'}")
    features, coords = _tensor(stored[key]), _tensor(stored["coords"]) if "coords" in stored else None
    if features.ndim == 1 and len(features):  # One vector for the whole slide.
        return features[None], None
    if features.ndim == 3 and len(features) == 1:
        return features[0], coords[0] if coords is not None and coords.ndim == 3 else coords
    return features, coords


def _tensor(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.detach()
    array = np.asarray(array)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _named_by(tool: str, name: Any, features: torch.Tensor) -> str | None:
    """Another tool's name for an encoder means a row of the table only if the widths agree."""
    if not name:
        return None
    encoder = canonical_encoder(name.decode() if isinstance(name, bytes) else name)
    differs = encoder in ENCODERS and ENCODERS[encoder].width != features.shape[-1]
    return f"{tool}:{name}" if differs else encoder


def _grid_step(coords: torch.Tensor | None) -> float | None:
    """The usual distance between neighbours in a row or column, for files that do not store the patch's extent."""
    if coords is None or coords.ndim != 2 or coords.shape[1] != 2:
        return None
    points, steps = coords.double().numpy(), []
    for along, across in (points.T, points.T[::-1]):
        order = np.lexsort((along, across))
        gaps = np.diff(along[order])
        steps.append(gaps[(np.diff(across[order]) == 0) & (gaps > 0)])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None


# In order of preference, where a tool writes one slide in two forms.
READERS: dict[str, Callable[[Path, float | None], Bag]] = {
    ".safetensors": _read_safetensors,
    ".h5": _read_h5,
    ".hdf5": _read_h5,
    ".pt": _read_torch,
    ".pth": _read_torch,
    ".npy": _read_numpy,
}
