"""Self-attention in 16-bit integers. Scores and softmax are float32, a few rows at a time, within the cache."""

from operator import add
from typing import Any

import halide as hl
import torch
from torch import Tensor, nn

from w2t_hf.slides.int16.kernels import (
    COLUMNS,
    LARGEST,
    ROWS,
    fix_shape,
    reduce_rows,
    round_up,
    run,
    tile_product,
    to_int16,
)


class Int16Attention(nn.Module):
    """Stands for timm's plain, unmasked attention."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = attention.qkv, attention.proj, (attention.num_heads, attention.head_dim)

    def forward(self, tokens: Tensor, **_: object) -> Tensor:
        qkv = self.qkv(tokens).unflatten(2, (3, *self.heads)).contiguous()
        if tokens.shape[1] < ROWS:
            mixed = nn.functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            return self.proj(mixed.transpose(1, 2).flatten(2))
        mixed = torch.empty(*tokens.shape[:2], *self.heads)
        return self.proj(run(_attention, [qkv], mixed, *mixed.shape[1:]).flatten(2))


def _attention(qkv: hl.ImageParam, tokens: int, heads: int, width: int) -> hl.Func:
    fix_shape(qkv, width, heads, 3, tokens)
    feature, key, query, member, part, head, image, across, down, lane, row = (hl.Var() for _ in range(11))
    reach, step, integers, keys, values, scores, powers, weights, output = (hl.Func() for _ in range(9))
    one, padded, every = (head, image), round_up(tokens, COLUMNS), hl.RDom([(0, tokens)])

    # A head's queries, keys and values each get one step, at which no vector of theirs can be longer than LARGEST.
    reach[feature, part, *one] = hl.f32(0)
    reach[feature, part, *one] = hl.max(reach[feature, part, *one], qkv[feature, head, part, every.x, image] ** 2)
    length = reduce_rows(reach, width, add, 1e-30)
    step[part, *one] = hl.sqrt(length[part, *one]) / LARGEST
    given = qkv[feature, head, part, hl.min(key, tokens - 1), image]
    integers[feature, key, part, *one] = to_int16(given * (1 / step[part, *one]))
    keys[member, key, feature, *one] = integers[2 * feature + member, key, 1, *one]
    values[member, feature, key, *one] = integers[feature, 2 * key + member, 2, *one]

    matches = tile_product(
        lambda pair, member: integers[2 * pair + member, query, 0, *one],
        lambda pair, member: keys[member, key, pair, *one],
        width,
        *(cell := (key, query, *one)),
    )
    scores[cell] = hl.f32(matches[cell]) * (step[0, *one] * step[1, *one] * hl.f32(width**-0.5))
    best = reduce_rows(scores, padded, hl.max, -3e38)
    powers[cell] = hl.select(key < tokens, hl.fast_exp(hl.max(scores[cell] - best[query, *one], -30)), 0)
    total = reduce_rows(powers, padded, add, 0)
    weights[cell] = to_int16(powers[cell] * (LARGEST / total[query, *one]))
    mixed = tile_product(
        lambda pair, member: weights[2 * pair + member, query, *one],
        lambda pair, member: values[member, feature, pair, *one],
        round_up(tokens, 2),
        *(place := (feature, query, *one)),
    )
    output[feature, head, query, image] = hl.f32(mixed[place]) * (step[2, *one] / LARGEST)

    output.bound(feature, 0, width).bound(head, 0, heads).bound(query, 0, tokens)
    output.tile(feature, query, across, down, lane, row, COLUMNS, ROWS).reorder(lane, row, across, down, head)
    output.vectorize(lane)
    mixed.compute_at(output, across)
    for stage in (weights, powers, scores):
        stage.compute_at(output, down).split(key, across, lane, COLUMNS, hl.TailStrategy.RoundUp).vectorize(lane)
    scores.reorder(lane, query, across).unroll(query)
    matches.compute_at(scores, across)
    best.compute_at(output, down)
    total.compute_at(output, down)
    values.compute_at(output, head).bound(member, 0, 2).unroll(member).vectorize(feature, COLUMNS)
    keys.compute_at(output, head).bound(member, 0, 2).vectorize(member).reorder(member, feature, key).unroll(feature, 8)
    integers.compute_at(output, head).vectorize(feature, COLUMNS)
    step.compute_at(output, head)
    length.compute_at(step, part)
    reach.compute_at(step, part).vectorize(feature).update().reorder(feature, every.x).vectorize(feature)
    for stage in (output, weights, powers, scores, values, keys, integers):
        stage.never_partition_all()  # Special cases for the edges would only slow the compiler.
    return output
