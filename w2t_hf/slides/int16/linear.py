"""A linear layer in 16-bit integers.

Each row of the inputs and of the weights is scaled to one length, so no sum can overflow and nothing is calibrated or
clipped. Strassen's scheme, which is exact in integers, multiplies 2x2 tiles with seven products in place of eight.
"""

from functools import cached_property
from operator import add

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

# The scheme adds pairs of values before it multiplies.
LENGTH = LARGEST // 2
# These many rows of inputs stay in the cache while all the weights pass by. For fewer, float32 is as fast.
BLOCK = 48


class Int16Linear(nn.Module):
    """Stands for `linear`, then perhaps GELU."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias, self.gelu = linear.weight, linear.bias, False
        self.height, self.width = (round_up(size, 2 * COLUMNS) for size in linear.weight.shape)

    @cached_property
    def packed(self) -> list[Tensor]:
        """The weights' side of each product, in the order in which it is read; then each output's step and bias."""
        outputs, inputs = self.weight.shape
        weight = nn.functional.pad(self.weight, (0, self.width - inputs, 0, self.height - outputs))
        steps, bias = weight.norm(dim=1).clamp(min=1e-20) / LENGTH, torch.zeros(self.height)
        bias[:outputs] = 0 if self.bias is None else self.bias
        tiles = (weight / steps[:, None]).round().short().view(-1, 2, COLUMNS, 2, self.width // 4, 2)
        (a, b), (c, d) = tiles.permute(3, 1, 0, 4, 2, 5).contiguous()
        return [torch.stack([a + d, a, b - d, c - a, d, a + b, c + d], dim=1), steps, bias]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if len(rows) < BLOCK:
            outputs = nn.functional.linear(inputs, self.weight, self.bias)
            return nn.functional.gelu(outputs) if self.gelu else outputs
        if rows.shape[1] < self.width:
            rows = nn.functional.pad(rows, (0, self.width - rows.shape[1]))
        tiles = torch.empty(-(-len(rows) // (2 * ROWS)), 2, ROWS, self.height // (2 * COLUMNS), 2, COLUMNS)
        run(_linear, [rows.contiguous(), *self.packed], tiles, self.width, self.gelu)
        return tiles.view(-1, self.height)[: len(rows), : len(self.weight)].unflatten(0, inputs.shape[:-1])


def _linear(
    inputs: hl.ImageParam, weights: hl.ImageParam, steps: hl.ImageParam, bias: hl.ImageParam, width: int, gelu: bool
) -> hl.Func:
    fix_shape(inputs, width)
    fix_shape(weights, 2, COLUMNS, width // 4, 7)
    feature, column, row, product, right, lower, across, down, block, within = (hl.Var() for _ in range(10))
    values, squares, step, integers, left, products, output = (hl.Func() for _ in range(7))

    values[feature, row] = inputs[feature, hl.min(row, inputs.height() - 1)]
    squares[feature, row] = values[feature, row] ** 2
    length = reduce_rows(squares, width, add, 1e-30)
    step[row] = hl.sqrt(length[row]) / LENGTH
    integers[feature, row] = to_int16(values[feature, row] * (1 / step[row]))

    a, b, c, d = (integers[feature + j * width // 2, (2 * down + i) * ROWS + row] for i in (0, 1) for j in (0, 1))
    left[feature, row, product, down] = hl.mux(product, [a + d, c + d, a, d, a + b, c - a, b - d])
    sums = tile_product(
        lambda pair, member: left[2 * pair + member, row, product, down],
        lambda pair, member: weights[member, column, pair, product, across],
        width // 2,
        *(tile := (column, row, product, across, down)),
    )
    products[tile] = sums[tile]
    p = [products[column, row, index, across, down] for index in range(7)]
    total = hl.mux(2 * lower + right, [p[0] + p[3] - p[4] + p[6], p[2] + p[4], p[1] + p[3], p[0] - p[1] + p[2] + p[5]])
    unit = (2 * across + right) * COLUMNS + column
    value = hl.f32(total) * step[(2 * down + lower) * ROWS + row] * steps[unit] + bias[unit]
    output[column, right, across, row, lower, down] = (
        value / 2 * (1 + hl.erf(value * hl.f32(0.5**0.5))) if gelu else value
    )

    output.bound(column, 0, COLUMNS).bound(right, 0, 2).bound(row, 0, ROWS).bound(lower, 0, 2)
    output.split(down, block, within, BLOCK // (2 * ROWS), hl.TailStrategy.GuardWithIf)
    output.reorder(column, right, lower, row, within, across, block).vectorize(column).unroll(right).unroll(lower)
    products.compute_at(output, within).vectorize(column).unroll(row)
    sums.compute_at(products, product)
    left.compute_at(output, block).bound(product, 0, 7).reorder(product, feature, row).unroll(product)
    left.vectorize(feature, COLUMNS)
    integers.compute_at(left, down).vectorize(feature, COLUMNS)
    step.compute_at(output, block)
    length.compute_at(step, row)
    for stage in (output, left, integers, step):
        stage.never_partition_all()  # Special cases for the edges would only slow the compiler.
    return output
