"""What each patch encoder's name means. This is data only, so naming an encoder never imports its library."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

DEFAULT_ENCODER = "clam-resnet50"
LOCAL = "local:"
IMAGENET_MEAN, IMAGENET_STD, HALF = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class Preprocessing:
    """A patch is resized to `size`, never cropped, and standardised."""

    size: int = 224
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    def __str__(self) -> str:
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"{self.size} px {self.interpolation}, mean {mean}, std {std}"


@dataclass(frozen=True)
class EncoderSpec:
    id: str
    library: str
    source: str
    width: int | None = None
    terms: str | None = None
    aliases: tuple[str, ...] = ()
    pooling: str = "cls"
    preprocessing: Preprocessing = Preprocessing()
    patch_size: int = 256
    arguments: Mapping[str, Any] = field(default_factory=dict)


_HIPT_TERMS = "HIPT (Mahmood Lab): Apache-2.0 with the Commons Clause, for non-commercial academic use."
_UNI_TERMS = "CC BY-NC-ND 4.0, gated. Non-commercial; the terms reach models trained on its features."
_VIRCHOW_TERMS = "Virchow2 (Paige): CC BY-NC-ND 4.0, gated. Non-commercial; the terms reach derived models."
_OWKIN_TERMS = "Owkin's non-commercial licence."
_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_LAYER_SCALE = {"init_values": 1e-5, "dynamic_img_size": True}
_UNI2 = {"img_size": 224, "patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2}
_BICUBIC = Preprocessing(interpolation="bicubic")

# fmt: off
ENCODERS = {spec.id: spec for spec in (
    EncoderSpec("clam-resnet50", "timm", "timm/resnet50.tv_in1k", 1024, "ResNet-50 (torchvision): BSD-3-Clause.",
                ("resnet50", "resnet50_trunc", "clam"), pooling="layer3 mean"),
    EncoderSpec("vit-s", "timm", "timm/vit_small_patch16_224.augreg_in21k_ft_in1k", 384, "ViT-S/16: Apache-2.0.",
                preprocessing=Preprocessing(224, "bicubic", HALF, HALF)),
    EncoderSpec("dino-vit-s", "timm", "timm/vit_small_patch16_224.dino", 384, "DINO ViT-S/16: Apache-2.0.",
                ("dino",), preprocessing=_BICUBIC),
    EncoderSpec("hipt-256", "hipt", "vit256_small_dino.pth", 384, _HIPT_TERMS,
                preprocessing=Preprocessing(256, "bilinear", HALF, HALF)),
    EncoderSpec("hipt-4k", "hipt", "vit4k_xs_dino.pth", 192, _HIPT_TERMS, ("hipt",), pooling="cls of 16x16 cls",
                preprocessing=Preprocessing(4096, "bilinear", HALF, HALF), patch_size=4096),
    EncoderSpec("uni", "timm", "MahmoodLab/UNI", 1024, f"UNI (Mahmood Lab): {_UNI_TERMS}", ("uni_v1",),
                arguments=_LAYER_SCALE),
    EncoderSpec("uni2-h", "timm", "MahmoodLab/UNI2-h", 1536, f"UNI2-h (Mahmood Lab): {_UNI_TERMS}", ("uni2", "uni_v2"),
                arguments={**_UNI2, **_SWIGLU, **_LAYER_SCALE, "no_embed_class": True, "reg_tokens": 8}),
    EncoderSpec("virchow2", "timm", "paige-ai/Virchow2", 2560, _VIRCHOW_TERMS, pooling="cls + patch mean",
                preprocessing=_BICUBIC, arguments=_SWIGLU),
    EncoderSpec("virchow2-cls", "timm", "paige-ai/Virchow2", 1280, _VIRCHOW_TERMS,
                preprocessing=_BICUBIC, arguments=_SWIGLU),
    EncoderSpec("h-optimus-0", "timm", "bioptimus/H-optimus-0", 1536, "H-optimus-0 (Bioptimus): Apache-2.0, gated.",
                preprocessing=Preprocessing(mean=(0.707223, 0.578729, 0.703617), std=(0.211883, 0.230117, 0.177517)),
                arguments={"init_values": 1e-5, "dynamic_img_size": False}),
    EncoderSpec("phikon", "transformers", "owkin/phikon", 768, f"Phikon: {_OWKIN_TERMS}"),
    EncoderSpec("phikon-v2", "transformers", "owkin/phikon-v2", 1024, f"Phikon-v2: {_OWKIN_TERMS}"),
    EncoderSpec("midnight", "transformers", "kaiko-ai/midnight", 3072, "Midnight-12k (kaiko.ai): MIT.",
                ("midnight12k",), pooling="cls + patch mean", preprocessing=Preprocessing(mean=HALF, std=HALF)),
)}
# fmt: on


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


# Reversed, so that a source which two rows share means the first.
_IDS = {_spelling(name): row.id for row in reversed(ENCODERS.values()) for name in (row.id, row.source, *row.aliases)}


def canonical_encoder(name: str | Path) -> str:
    """The one id under which bags record an encoder. A local folder's id is its name and a hash of what it holds."""
    name = re.sub(r"^hf[-_]hub:", "", str(name).strip())
    folder = Path(name).expanduser().resolve()
    # As in transformers, a folder comes first: a user's own `dino` must never mean the published one.
    if (folder / "config.json").is_file():
        files = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".bin"))
        return f"{LOCAL}{folder.name}@{_digest(tuple((path, path.stat().st_mtime_ns) for path in files))}"
    hub_id = f"timm/{name}" if re.fullmatch(r"\w+\.\w+", name) else name
    return _IDS.get(_spelling(hub_id)) or _IDS.get(_spelling(name)) or hub_id


@cache
def _digest(files: tuple[tuple[Path, int], ...]) -> str:
    digest = hashlib.sha256()
    for path, _ in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


def encoder_terms(encoder_id: str | None) -> str | None:
    """The licence terms of an encoder in the table, for a model card."""
    spec = ENCODERS.get(_IDS.get(_spelling(encoder_id or ""), ""))
    return spec.terms if spec else None
