"""Running Halide pipelines on tensors, and the product that both kernels are built around."""

from collections import defaultdict
from collections.abc import Callable

import halide as hl
from torch import Tensor

LARGEST = 32_767
# A tile's sums fill 12 registers.
ROWS, COLUMNS = 12 if hl.get_jit_target_from_environment().has_feature(hl.TargetFeature.AVX512) else 6, 16
# An operand's value, given a pair's number and 0 or 1 within it.
Operand = Callable[[hl.Expr, hl.Expr], hl.Expr]

# A pipeline holds its arguments while it runs, so each thread borrows one of its own.
_idle: defaultdict[tuple, list[tuple[list[hl.ImageParam], hl.Func]]] = defaultdict(list)


def run(define: Callable[..., hl.Func], inputs: list[Tensor], output: Tensor, *constants: object) -> Tensor:
    """Fill `output` with `define(*inputs, *constants)`, compiled at first use. Halide reverses the dimensions."""
    *buffers, target = (hl.Buffer(tensor.numpy()) for tensor in [*inputs, output])
    idle = _idle[define, constants]
    try:
        parameters, pipeline = idle.pop()
    except IndexError:
        parameters = [hl.ImageParam(buffer.type(), buffer.dimensions()) for buffer in buffers]
        pipeline = define(*parameters, *constants)
    for parameter, buffer in zip(parameters, buffers, strict=True):
        parameter.set(buffer)
    pipeline.realize(target)
    idle.append((parameters, pipeline))
    return output


def fix_shape(tensor: hl.ImageParam, *sizes: int) -> None:
    """Promise that the innermost dimensions are dense and of these sizes, so that addresses are constants."""
    stride = 1
    for index, size in enumerate(sizes):
        tensor.dim(index).set_bounds(0, size).set_stride(stride)
        stride *= size
    tensor.dim(len(sizes)).set_min(0).set_stride(stride)


def to_int16(value: hl.Expr) -> hl.Expr:
    return hl.i16(hl.i32(hl.round(value)))


def tile_product(left: Operand, right: Operand, depth: int, column: hl.Var, row: hl.Var, *outer: hl.Var) -> hl.Func:
    """The sum of `left * right` along `depth`, for a tile at a time. Neighbours are multiplied as a pair."""
    along, sums = hl.RDom([(0, 2), (0, depth // 2)]), hl.Func()
    sums[column, row, *outer] = 0
    sums[column, row, *outer] += hl.i32(left(along.y, along.x)) * hl.i32(right(along.y, along.x))
    sums.vectorize(column).unroll(row)
    sums.update().reorder(along.x, column, row, along.y).atomic().vectorize(along.x).vectorize(column).unroll(row)
    return sums


def reduce_rows(values: hl.Func, length: int, combine: Callable, start: float) -> hl.Func:
    """Fold the first dimension of `values`, a whole number of vectors long: lane by lane, then across lanes."""
    lane, *rest = values.args()
    vectors, lanes, partial, whole = hl.RDom([(0, length // COLUMNS)]), hl.RDom([(0, COLUMNS)]), hl.Func(), hl.Func()
    partial[lane, *rest] = whole[*rest] = hl.f32(start)
    partial[lane, *rest] = combine(partial[lane, *rest], values[vectors.x * COLUMNS + lane, *rest])
    whole[*rest] = combine(whole[*rest], partial[lanes.x, *rest])
    partial.compute_at(whole, rest[0]).vectorize(lane).update().vectorize(lane)
    whole.update().atomic().vectorize(lanes.x)
    return whole


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
