"""Attention over many patches in bfloat16 on a CPU, where PyTorch's fused kernel is no faster than in float32."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# With fewer patches than this, bfloat16 saves little time.
LARGE_BAG = 1024
# Queries are taken this many at a time, so memory is linear in patches.
QUERIES = 512


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` is a CPU that multiplies bfloat16 itself. Others emulate it, slowly."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def chunked_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Full attention, for use under autocast. Each argument is (heads, patches, width)."""
    # Softmax ignores what all keys share, which would otherwise use up the scores' eight bits.
    keys = keys.float()
    keys = (keys - keys.mean(1, keepdim=True)) * keys.shape[-1] ** -0.5
    attend = partial(checkpoint, _attend, use_reentrant=False, preserve_rng_state=False)
    heads = zip(queries, keys, values.float(), strict=True)
    return torch.stack([torch.cat([attend(some, *slide) for some in head.split(QUERIES)]) for head, *slide in heads])


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    # Keys and values are rounded in here, so their gradients are summed over the chunks in float32.
    return (queries @ keys.mT).softmax(-1) @ values
