"""HIPT's first two stages (Chen et al., CVPR 2022), built from timm's ViT to load the authors' checkpoint files."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from w2t_hf.bags.encoder_table import ENCODERS

GRID = 16
# Beside the weights, DINO's checkpoints hold its arguments and its optimiser's NumPy scalars.
_SCALAR = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [argparse.Namespace, np.dtype, np.dtypes.Float64DType, _SCALAR]
_PLAIN_DATA += [(_SCALAR, "numpy.core.multiarray.scalar")]


class Regions(nn.Module):
    """A 4,096 px region, read by a second ViT as a 16x16 grid of patch vectors."""

    def __init__(self, patches: nn.Module, regions: nn.Module) -> None:
        super().__init__()
        self.patches, self.regions = patches, regions

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        rows = (torch.cat(row.split(256, dim=3)) for region in pixels.split(1) for row in region.split(256, dim=2))
        grid = torch.cat([self.patches(row) for row in rows]).unflatten(0, (-1, GRID, GRID))
        return self.regions(grid.permute(0, 3, 1, 2))


def load_hipt(encoder_id: str, folder: Path | None) -> nn.Module:
    patches = VisionTransformer(img_size=256, embed_dim=384, depth=12, num_heads=6, num_classes=0, weight_init="skip")
    patches.load_state_dict(_teacher(folder, "hipt-256"))
    if encoder_id == "hipt-256":
        return patches
    regions = VisionTransformer(GRID, 1, 384, 0, embed_dim=192, depth=6, num_heads=6, weight_init="skip")
    state = _teacher(folder, "hipt-4k")
    # The authors' `phi`, a linear map and GELU, is a patch embedding with patches of one cell.
    state["patch_embed.proj.weight"] = state.pop("phi.0.weight")[..., None, None]
    state["patch_embed.proj.bias"] = state.pop("phi.0.bias")
    regions.patch_embed.norm = nn.GELU()
    regions.load_state_dict(state)
    return Regions(patches, regions)


def _teacher(folder: Path | None, encoder_id: str) -> dict[str, torch.Tensor]:
    name = ENCODERS[encoder_id].source
    if folder is None or not (folder / name).is_file():
        raise FileNotFoundError(
            f"HIPT needs its authors' {name}, from github.com/mahmoodlab/HIPT (HIPT_4K/Checkpoints). "
            "Put it in a folder, and name that with --weights or the variable W2T_WEIGHTS."
        )
    try:
        with torch.serialization.safe_globals(_PLAIN_DATA):
            teacher = torch.load(folder / name, map_location="cpu", weights_only=True)["teacher"]
    except Exception as error:
        raise ValueError(
            f"{folder / name} is not HIPT's checkpoint. If it is a Git LFS pointer, run `git lfs pull`."
        ) from error
    state = {key.removeprefix("module.").removeprefix("backbone."): value for key, value in teacher.items()}
    state["pos_embed"] = _stretch_positions(state["pos_embed"])
    return {key: value for key, value in state.items() if not key.startswith("head.")}


def _stretch_positions(positions: torch.Tensor) -> torch.Tensor:
    """14x14 positions to 16x16. DINO's scale has an extra 0.1, which moves every sample point, so it stays."""
    grid = positions[:, 1:].unflatten(1, (14, 14)).permute(0, 3, 1, 2)
    grid = nn.functional.interpolate(grid, scale_factor=(GRID + 0.1) / 14, mode="bicubic")
    return torch.cat([positions[:, :1], grid.flatten(2).mT], dim=1)
