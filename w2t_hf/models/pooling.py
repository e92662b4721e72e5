"""Ways to turn each bag into one vector. Patches are packed, slide after slide, and never padded to the largest."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, conv2d, pad, scaled_dot_product_attention

from .configuration_mil import MILConfig
from .layers import Attention

INVERSE_STEPS = 6
EVERY_TOKEN, CLASS_TOKEN = slice(None), slice(1)


class Pooled(NamedTuple):
    slides: Tensor
    # From attention pooling: each patch's share of its slide's attention.
    attention: Tensor | None = None


def slide_of_patch(bag_sizes: list[int], device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(bag_sizes, device=device))


def sum_by_slide(values: Tensor, slide: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, slide, values)


class MeanPooling(nn.Module):
    def forward(self, patches: Tensor, bag_sizes: list[int]) -> Pooled:
        return Pooled(torch.stack([bag.mean(0) for bag in patches.split(bag_sizes)]))


class MaxPooling(nn.Module):
    def forward(self, patches: Tensor, bag_sizes: list[int]) -> Pooled:
        # Finding the winners apart from the graph leaves one gather to differentiate, not one operation per bag.
        winners = torch.stack([bag.max(0).indices for bag in patches.detach().split(bag_sizes)])
        starts = winners.new_tensor([0, *accumulate(bag_sizes[:-1])])
        return Pooled(patches.gather(0, winners + starts[:, None]))


class GatedAttentionPooling(nn.Module):
    """From "Attention-based Deep Multiple Instance Learning" (Ilse et al., 2018). CLAM-SB pools in the same way."""

    def __init__(self, config: MILConfig) -> None:
        super().__init__()
        self.content = nn.Linear(config.hidden_size, config.attention_size)
        self.gate = nn.Linear(config.hidden_size, config.attention_size)
        self.score = nn.Linear(config.attention_size, 1, bias=False)

    def forward(self, patches: Tensor, bag_sizes: list[int]) -> Pooled:
        slide, count = slide_of_patch(bag_sizes, patches.device), len(bag_sizes)
        scores = self.score(self.content(patches).tanh() * self.gate(patches).sigmoid())[:, 0].float()
        highest = scores.new_zeros(count).scatter_reduce(0, slide, scores.detach(), "amax", include_self=False)
        weights = (scores - highest[slide]).exp()
        weights = weights / sum_by_slide(weights, slide, count)[slide]
        return Pooled(sum_by_slide(patches * weights[:, None], slide, count).to(patches.dtype), weights)


def pseudo_inverse(matrices: Tensor) -> Tensor:
    """The Nystromformer's iteration, for matrices whose rows sum to one. Each is scaled alone, whatever its batch."""
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    inverse = matrices.mT / matrices.sum(-2, keepdim=True).amax(-1, keepdim=True)
    for _ in range(INVERSE_STEPS):
        product = matrices @ inverse
        inverse = inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
    return inverse


def nystrom_attention(
    queries: Tensor, keys: Tensor, values: Tensor, *, landmarks: int, wanted: slice = EVERY_TOKEN
) -> Tensor:
    """Self-attention through the means of `landmarks` segments (Xiong et al., 2021), at a cost linear in the tokens."""
    if keys.shape[-2] <= landmarks:
        return scaled_dot_product_attention(queries[..., wanted, :], keys, values)
    width = keys.shape[-1]
    mean_queries, mean_keys = (adaptive_avg_pool2d(part, (landmarks, width)) for part in (queries, keys))
    with torch.autocast(keys.device.type, enabled=False):
        between = (mean_queries.float() @ mean_keys.float().mT / width**0.5).softmax(-1)
        gathered = pseudo_inverse(between) @ scaled_dot_product_attention(mean_queries, keys, values).float()
    return scaled_dot_product_attention(queries[..., wanted, :], mean_keys, gathered.to(values.dtype))


class PyramidPositions(nn.Module):
    """TransMIL's PPEG: a grid of patches plus its depthwise convolutions of three sizes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions: Any = nn.ModuleList(nn.Conv2d(width, width, size, groups=width) for size in (7, 5, 3))

    def forward(self, grids: Sequence[Tensor]) -> list[Tensor]:
        """Each of `grids` is (slides, side * side, width)."""
        # Convolution is linear, so the sum of the kernels does the work of all three.
        kernel = torch.stack([pad(one.weight, [margin] * 4) for margin, one in enumerate(self.convolutions)]).sum(0)
        bias = torch.stack([one.bias for one in self.convolutions]).sum(0)
        return [grid + self.convolve(grid, kernel) + bias for grid in grids]

    @staticmethod
    def convolve(grid: Tensor, kernel: Tensor) -> Tensor:
        image = grid.mT.unflatten(2, (math.isqrt(grid.shape[1]), -1))
        return conv2d(image, kernel, padding=3, groups=len(kernel)).flatten(2).mT


class TransformerPooling(nn.Module):
    """TransMIL (Shao et al., 2021): attention, positions, attention, and then the class token.

    Each bag repeats its first patches to fill a square. Bags that fill the same square run together.
    """

    def __init__(self, config: MILConfig) -> None:
        super().__init__()
        width, self.landmarks = config.hidden_size, config.landmarks
        self.class_token = nn.Embedding(1, width)
        self.first, self.second = (Attention(width, config.heads, 0.0) for _ in range(2))
        self.positions = PyramidPositions(width)
        self.norm = nn.LayerNorm(width)

    def attend(self, layer: Attention, tokens: Tensor, shapes: list[tuple[int, int]], wanted: slice) -> Tensor:
        """`tokens` packs groups of slides, and `shapes` gives each group's number of slides and of tokens a slide."""
        normed = layer.norm(tokens)
        projected = (unpack(project(normed), shapes) for project in (layer.q_proj, layer.k_proj, layer.v_proj))
        mixed = [
            nystrom_attention(*map(layer.split_heads, one), landmarks=self.landmarks, wanted=wanted)
            for one in zip(*projected, strict=True)
        ]
        return layer.o_proj(torch.cat([group.transpose(1, 2).flatten(2).flatten(0, 1) for group in mixed]))

    def forward(self, patches: Tensor, bag_sizes: list[int]) -> Pooled:
        lengths = [1 + (math.isqrt(size - 1) + 1) ** 2 for size in bag_sizes]
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        shapes = [(lengths.count(length), length) for length in sorted(set(lengths))]
        # Row 0 is the class token, and the patches follow it.
        starts = list(accumulate(bag_sizes, initial=1))
        rows = torch.cat([pad(starts[at] + torch.arange(lengths[at] - 1) % bag_sizes[at], (1, 0)) for at in order])
        tokens = torch.cat([self.class_token.weight, patches]).index_select(0, rows.to(patches.device))

        tokens = tokens + self.attend(self.first, tokens, shapes, EVERY_TOKEN)
        firsts, grids = zip(*(group.split([1, group.shape[1] - 1], 1) for group in unpack(tokens, shapes)), strict=True)
        tokens = torch.cat([torch.cat(one, 1).flatten(0, 1) for one in zip(firsts, self.positions(grids), strict=True)])
        slides = torch.cat(firsts)[:, 0] + self.attend(self.second, tokens, shapes, CLASS_TOKEN)
        return Pooled(self.norm(slides)[torch.tensor(order).argsort()])


def unpack(tokens: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    groups = tokens.split([slides * length for slides, length in shapes])
    return [group.unflatten(0, shape) for group, shape in zip(groups, shapes, strict=True)]
