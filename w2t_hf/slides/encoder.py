"""A patch encoder, ready to run on this machine."""

import os
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from w2t_hf.bags import Provenance, canonical_encoder
from w2t_hf.bags.encoder_table import EncoderSpec

FLOAT32 = "float32"


class Encoder:
    def __init__(self, network: torch.nn.Module, spec: EncoderSpec, device: torch.device) -> None:
        from w2t_hf.slides.speedups import int8_copy, speed_up

        self.spec, self.device, is_cpu = spec, device, device.type == "cpu"
        network.requires_grad_(False)
        int8 = int8_copy(network) if is_cpu else None
        self.network = speed_up(network, cls_only=spec.pooling == "cls", on_cpu=is_cpu).to(device)
        int16 = _int16_copy(self.network) if is_cpu and not int8 else None
        self._integer_network = int8 or int16
        # The faster precision that this network has here, if any. A CPU's bfloat16 is slower than these, and coarser.
        self.reduced = "int8" if int8 else "int16" if int16 else None if is_cpu else "float16"
        steps = spec.preprocessing
        self._mean, self._std = (255 * torch.tensor(v, device=device).view(3, 1, 1) for v in (steps.mean, steps.std))
        # On a CPU, small batches keep each layer's output in the cache.
        self.batch_size = max(1, (4 if is_cpu else 128) * 256**2 // max(steps.size, 256) ** 2)

    def provenance(self, *, mpp: float, patch_size: int | None = None) -> Provenance:
        spec = self.spec
        patch_size = spec.patch_size if patch_size is None else patch_size
        if not (0.05 <= mpp <= 64 and 16 <= patch_size <= 4096):
            raise ValueError(f"--mpp must be 0.05 to 64 and --patch-size 16 to 4096, not {mpp} and {patch_size}.")
        return Provenance(spec.id, mpp, patch_size, spec.pooling, str(spec.preprocessing))

    def prepare(self, patches: np.ndarray) -> torch.Tensor:
        """(N, H, W, 3) bytes at the network's size. They stay bytes until they are on the device."""
        pixels, steps = torch.from_numpy(patches).permute(0, 3, 1, 2), self.spec.preprocessing
        if pixels.shape[-1] != steps.size:
            pixels = torch.nn.functional.interpolate(pixels, steps.size, mode=steps.interpolation, antialias=True)
        return pixels.pin_memory() if self.device.type == "cuda" else pixels

    @torch.no_grad()
    def __call__(self, pixels: torch.Tensor, precision: str = FLOAT32) -> torch.Tensor:
        inputs = pixels.to(self.device, non_blocking=True).float().sub_(self._mean).div_(self._std)
        if precision == FLOAT32:
            return self.network(inputs).cpu()
        if self._integer_network:
            return self._integer_network(inputs)
        with torch.autocast(self.device.type, torch.float16):
            features = self.network(inputs).float().cpu()
        return features if features.isfinite().all() else self(pixels)


def load_encoder(name: str | Path, *, weights: str | Path | None = None) -> Encoder:
    """An encoder by its name in the table, Hub id or folder, loaded once for each process."""
    weights = weights or os.environ.get("W2T_WEIGHTS")
    return _load(str(name), canonical_encoder(name), Path(weights).expanduser() if weights else None)


@lru_cache(maxsize=2)
def _load(name: str, encoder_id: str, weights: Path | None) -> Encoder:
    """`encoder_id` is in the key because it changes when a folder's weights do."""
    from w2t_hf.slides.networks import load_network

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return Encoder(*load_network(name, weights), device)


def _int16_copy(network: torch.nn.Module) -> torch.nn.Module | None:
    # The kernels are shaped for x86's registers, and Halide has no wheel for the newest Pythons.
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not find_spec("halide"):
        return None
    from w2t_hf.slides.int16 import int16_copy

    return int16_copy(network)
