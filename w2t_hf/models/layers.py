"""The transformer layers that the models share.

States are packed, (tokens, width), so padding costs nothing outside self-attention. Each slide is attended on its own,
without a mask or attention dropout: either would make the fused kernel store a patches-by-patches matrix.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .configuration_slide import BagEncoderConfig
from .cpu_attention import LARGE_BAG, chunked_attention, has_bfloat16

KeysValues = tuple[Tensor, Tensor]
# Indexed by decoder layer, then by slide.
SlideMemory = list[list[KeysValues]]


def sinusoids(start: int, length: int, like: Tensor) -> Tensor:
    """Sinusoidal position codes, as wide as `like`."""
    width = like.shape[-1]
    rates = 10_000.0 ** (-torch.arange(0, width, 2, device=like.device) / width)
    angles = torch.arange(start, start + length, device=like.device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(like.dtype)


def feed_forward(width: int, inner_width: int, dropout: float) -> nn.Sequential:
    layers = nn.LayerNorm(width), nn.Linear(width, inner_width), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(inner_width, width), nn.Dropout(dropout))


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """From (1, heads, length, width) each, to (heads, length, width)."""
    if queries.is_cpu and torch.is_autocast_enabled("cpu") and queries.shape[2] >= LARGE_BAG:
        return chunked_attention(queries[0], keys[0], values[0])
    return scaled_dot_product_attention(queries, keys, values)[0]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self.heads, -1)).transpose(-3, -2)

    def by_slide(self, states: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
        return self.split_heads(states[None]).split(counts, dim=2)

    def keys_values(self, patches: Tensor, bag_sizes: list[int]) -> list[KeysValues]:
        keys, values = (self.by_slide(project(patches), bag_sizes) for project in (self.k_proj, self.v_proj))
        return [(key.contiguous(), value.contiguous()) for key, value in zip(keys, values, strict=True)]

    def forward(self, normed: Tensor, counts: list[int], slides: list[KeysValues]) -> Tensor:
        """Let the first `counts[0]` states attend to the first slide, the next `counts[1]` to the second, and so on."""
        queries = self.by_slide(self.q_proj(normed), counts)
        mixed = [
            attend(query, *slide).transpose(0, 1).flatten(1)
            for query, slide, count in zip(queries, slides, counts, strict=True)
            if count
        ]
        return self.dropout(self.o_proj(torch.cat(mixed)))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, inner_width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width, heads, dropout)
        self.feed_forward = feed_forward(width, inner_width, dropout)

    def forward(self, patches: Tensor, bag_sizes: list[int]) -> Tensor:
        normed = self.attention.norm(patches)
        patches = patches + self.attention(normed, bag_sizes, self.attention.keys_values(normed, bag_sizes))
        return patches + self.feed_forward(patches)


class BagEncoder(nn.Module):
    """Turns the concatenated patches of several slides into one state per patch. Patches have no positions."""

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, config: BagEncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.config = config
        self.register_buffer("feature_mean", torch.zeros(config.feature_dim))
        self.register_buffer("feature_scale", torch.ones(config.feature_dim))
        self.projection = nn.Linear(config.feature_dim, width)
        self.dropout = nn.Dropout(config.input_dropout)
        self.layers = nn.ModuleList(
            EncoderLayer(width, config.intermediate_size, config.num_attention_heads, config.dropout)
            for _ in range(config.num_hidden_layers)
        )
        self.norm = nn.LayerNorm(width)

    def project(self, features: Tensor) -> Tensor:
        if self.config.standardise:
            features = (features - self.feature_mean) / self.feature_scale
        return self.projection(features.to(self.feature_mean.dtype)).relu()

    def forward(self, features: Tensor, bag_sizes: list[int]) -> Tensor:
        # In pieces, so that a large bag is never copied whole.
        patches = self.dropout(torch.cat([self.project(piece) for piece in features.split(4096)]))
        may_reduce = self.layers and self.config.bfloat16 and has_bfloat16(patches.device)
        if not may_reduce or max(bag_sizes) < LARGE_BAG:
            return self.norm(self.mix(patches, bag_sizes))
        # One by one, so that a slide's precision does not depend on its neighbours.
        mixed = []
        for bag in patches.split(bag_sizes):
            with torch.autocast("cpu", torch.bfloat16, enabled=len(bag) >= LARGE_BAG):
                mixed.append(self.mix(bag, [len(bag)]))
        return self.norm(torch.cat(mixed))

    def mix(self, patches: Tensor, bag_sizes: list[int]) -> Tensor:
        for layer in self.layers:
            patches = layer(patches, bag_sizes)
        return patches


@dataclass
class TokenLayout:
    """Where the real tokens of a padded batch sit once they are packed, slide after slide."""

    shape: torch.Size
    positions: Tensor
    counts: list[int]

    @classmethod
    def of(cls, is_real: Tensor, slide_index: Tensor, num_slides: int) -> "TokenLayout":
        positions = is_real.flatten().nonzero()[:, 0]
        slides, order = slide_index[positions // is_real.shape[1]].sort(stable=True)
        return cls(is_real.shape, positions[order], slides.bincount(minlength=num_slides).tolist())

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.positions)

    def pad(self, packed: Tensor) -> Tensor:
        padded = packed.new_zeros(self.shape.numel(), *packed.shape[1:])
        return padded.index_copy_(0, self.positions, packed).unflatten(0, self.shape)


class DecoderLayer(nn.Module):
    def __init__(self, width: int, inner_width: int, heads: int, dropout: float, index: int) -> None:
        super().__init__()
        self.index = index
        self.self_attention = Attention(width, heads, dropout)
        self.co_attention = Attention(width, heads, dropout)
        self.feed_forward = feed_forward(width, inner_width, dropout)

    def project(self, states: Tensor, layout: TokenLayout) -> tuple[Tensor, ...]:
        """Self-attention's queries, keys and values, each (rows, heads, length, head width)."""
        attention = self.self_attention
        normed = attention.norm(states)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        return tuple(attention.split_heads(layout.pad(project(normed))) for project in projections)

    def forward(
        self,
        states: Tensor,
        layout: TokenLayout,
        slides: list[KeysValues],
        may_attend: Tensor,
        *,
        prefix: KeysValues | None = None,
        cache: Any = None,
    ) -> tuple[Tensor, KeysValues]:
        """`may_attend` covers `prefix`, then the cached tokens, then these. Also returns the keys and values read."""
        queries, keys, values = self.project(states, layout)
        if cache is not None:
            keys, values = cache.update(keys, values, self.index)
        if prefix is not None:
            keys, values = torch.cat([prefix[0], keys], dim=2), torch.cat([prefix[1], values], dim=2)
        mixed = scaled_dot_product_attention(queries, keys, values, may_attend).transpose(1, 2).flatten(2)
        states = states + self.self_attention.dropout(self.self_attention.o_proj(layout.pack(mixed)))
        states = states + self.co_attention(self.co_attention.norm(states), layout.counts, slides)
        return states + self.feed_forward(states), (keys, values)


def causal_mask(past: int, length: int, device: torch.device) -> Tensor:
    return torch.ones(length, past + length, dtype=torch.bool, device=device).tril(past)
