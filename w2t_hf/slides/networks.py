"""From an encoder's name to its network: a row of the table, a Hub id or a local folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
)
from torch import nn

from w2t_hf.bags.encoder_table import ENCODERS, LOCAL, EncoderSpec, Preprocessing, canonical_encoder
from w2t_hf.slides.hipt import load_hipt

_LAYERS = {"SwiGLUPacked": timm.layers.SwiGLUPacked}


class Pooled(nn.Module):
    """One vector for each image, from whatever the backbone gives."""

    def __init__(self, backbone: nn.Module, pooling: str) -> None:
        super().__init__()
        self.backbone, self.pooling = backbone, pooling

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        output = self.backbone(pixels)
        output = output[-1] if isinstance(output, list) else getattr(output, "last_hidden_state", output)
        if output.ndim == 4:
            return output.float().mean((2, 3))
        if output.ndim == 2:
            return output
        if self.pooling == "token mean":
            return output.float().mean(1)
        if self.pooling == "cls + patch mean":
            registers = getattr(self.backbone, "num_prefix_tokens", 1)
            return torch.cat([output[:, 0].float(), output[:, registers:].float().mean(1)], dim=1)
        return output[:, 0]


def load_network(name: str, weights: Path | None = None) -> tuple[Pooled, EncoderSpec]:
    """The plain float32 network. `weights` is a folder of checkpoint files and model folders, used before the Hub."""
    encoder_id = canonical_encoder(name)
    spec = ENCODERS.get(encoder_id)
    if spec and spec.library == "hipt":
        return Pooled(load_hipt(encoder_id, weights), spec.pooling).eval(), spec
    if encoder_id.startswith(LOCAL):
        source = _local_folder(name, encoder_id, weights)
    elif spec is None and "/" not in encoder_id and timm.is_model(encoder_id):
        if hub_id := timm.get_pretrained_cfg_value(encoder_id, "hf_hub_id"):
            return load_network(hub_id, weights)
        raise ValueError(f"timm has no pretrained weights for {name}. Choose another encoder.")
    else:
        source = spec.source if spec else encoder_id
        if weights and (copy := weights / source.rpartition("/")[2]).is_dir():
            source = str(copy)
    with _hub_errors(source):
        config = _read_json(source, "config.json")
        load = _timm_network if "architecture" in config else _transformers_network
        backbone, spec = load(source, spec, encoder_id)
    return Pooled(backbone, spec.pooling).eval(), spec


def _timm_network(source: str, spec: EncoderSpec | None, encoder_id: str) -> tuple[nn.Module, EncoderSpec]:
    arguments: dict[str, Any] = (
        {key: _LAYERS.get(value, value) for key, value in spec.arguments.items()} if spec else {}
    )
    if spec and spec.pooling == "layer3 mean":
        arguments |= {"features_only": True, "out_indices": (3,)}
    else:
        arguments |= {"num_classes": 0} | ({"global_pool": ""} if spec else {})
    model = timm.create_model(f"{'local-dir' if Path(source).is_dir() else 'hf-hub'}:{source}", True, **arguments)
    if spec is None:
        data = timm.data.resolve_model_data_config(model)
        steps = Preprocessing(data["input_size"][-1], _filter(data["interpolation"]), data["mean"], data["std"])
        spec = EncoderSpec(encoder_id, "timm", source, pooling="the model's own", preprocessing=steps)
    return model, spec


def _transformers_network(source: str, spec: EncoderSpec | None, encoder_id: str) -> tuple[nn.Module, EncoderSpec]:
    from transformers import AutoImageProcessor, AutoModel

    model = AutoModel.from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
    model = getattr(model, "vision_model", model)
    if model.main_input_name != "pixel_values":
        raise ValueError(f"{source} is not an image model, so it cannot be the encoder.")
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0  # A masked autoencoder would hide most of each patch, at random.
    if spec is None:
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        size = processor(torch.zeros(3, 256, 256, dtype=torch.uint8), return_tensors="pt").pixel_values.shape[-1]
        steps = Preprocessing(size, _filter(processor.resample), (0, 0, 0), (1, 1, 1))
        if processor.do_normalize:
            steps = replace(steps, mean=tuple(processor.image_mean), std=tuple(processor.image_std))
        has_cls = any(name.endswith(("cls_token", "class_embedding")) for name, _ in model.named_parameters())
        spec = EncoderSpec(encoder_id, "transformers", source, pooling="cls" if has_cls else "token mean")
        spec = replace(spec, preprocessing=steps)
    return model, spec


def _filter(name: object) -> str:
    return "bicubic" if name in ("bicubic", 3) else "bilinear"  # 3 is Pillow's number for it.


def _local_folder(name: str, encoder_id: str, weights: Path | None) -> str:
    if not name.startswith(LOCAL):
        return str(Path(name).expanduser())
    folder_name = encoder_id.removeprefix(LOCAL).rpartition("@")[0]
    for folder in (weights, weights / folder_name) if weights else ():
        if canonical_encoder(folder) == encoder_id:
            return str(folder)
    raise FileNotFoundError(
        f"The encoder {encoder_id} is a local folder called {folder_name}. Name that same folder, unchanged, "
        "with --bag-encoder or the variable W2T_WEIGHTS."
    )


def _read_json(source: str, name: str) -> dict:
    return json.loads(
        (Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))).read_bytes()
    )


@contextmanager
def _hub_errors(source: str) -> Iterator[None]:
    if "/" not in source and not Path(source).is_dir():
        raise ValueError(f"{source} is not an encoder. Choose a Hub id, a model folder or: {', '.join(ENCODERS)}.")
    try:
        yield
    except (OSError, HfHubHTTPError, EntryNotFoundError, HFValidationError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise PermissionError(
                f"{source} is gated. Ask for access at https://huggingface.co/{source}, then run `hf auth login`."
            ) from error
        raise OSError(
            f"The encoder {source} could not be loaded: {str(error).strip().splitlines()[0]} Check its name. If it is "
            "gated, ask for access on its Hub page and run `hf auth login`. Offline, name a copy with --weights."
        ) from error
