"""From shapes and strides to the tiling and the addressing that `tiles` takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from triton import cdiv, next_power_of_2

Sizes = Sequence[int]
Dims = list[tuple[int, int]]
"""(size, stride) pairs, innermost first."""

MIN_THREADS, MAX_THREADS = 128, 256
SHARED_BYTES = 2**15  # a tile's bins pass through shared memory
INT32_LIMIT = 2**31 - 2**16  # leaves room for the idle part of a last tile


@dataclass(frozen=True)
class Tiling:
    """What a kernel is compiled for. The number of rows is no part of it."""

    rows: int
    cols: int
    lanes: int
    index: tl.dtype
    dtype: tl.dtype


class Plan(NamedTuple):
    """A launch, but for its tensors."""

    programs: int
    threads: int
    rows: int
    groups: int
    splits: int
    """The number of programs that share a row."""
    tiling: Tiling
    addressing: tuple[tuple[object, ...], ...]


class Strided(NamedTuple):
    """An operand's strides along x's dimensions, and along its bins if it has any."""

    strides: Sizes
    bins: int = 1
    bin_stride: int = 0


def plan(
    shape: Sizes,
    event_ndim: int,
    operands: Sequence[Strided | None],
    per_thread: int,
    dtype: tl.dtype,
) -> Plan:
    """Tile a shape, with columns in the memory order of the first operand."""
    present = [operand for operand in operands if operand is not None]
    split = len(shape) - event_ndim
    batch = range(split)[::-1]
    event = sorted(range(split, len(shape)), key=lambda d: present[0].strides[d] or math.inf)
    rows, cols = math.prod(shape[:split]), math.prod(shape[split:])

    lanes = math.gcd(per_thread, *(_merge(shape, o.strides, event)[0][0] for o in present))
    bins = next_power_of_2(max(operand.bins for operand in present))
    largest = min(MAX_THREADS * per_thread, SHARED_BYTES // (bins * dtype.itemsize))
    tile_cols = min(next_power_of_2(cols), largest)
    tile = max(tile_cols, min(MIN_THREADS * per_thread, largest))
    splits = cdiv(cols, tile_cols)
    reach = max(rows * cols, *(_reach(shape, operand) for operand in present))
    index = tl.int32 if reach < INT32_LIMIT else tl.int64

    def address(operand: Strided) -> tuple[object, ...]:
        row_dims, col_dims = (_merge(shape, operand.strides, dims) for dims in (batch, event))
        size, lane_stride = col_dims[0]
        col_dims[0] = size // lanes, lane_stride * lanes
        wide = lanes == 1 or (
            lane_stride == 1 and all(stride % lanes == 0 for _, stride in row_dims + col_dims)
        )
        unit = lanes if wide else 1
        return (
            _flatten(row_dims, unit),
            _flatten(col_dims, unit),
            () if wide else (lane_stride,),
            () if operand.bin_stride == 1 else (operand.bin_stride,),
        )

    return Plan(
        programs=cdiv(rows, tile // tile_cols) * splits,
        threads=tile // per_thread,
        rows=rows,
        groups=cols // lanes,
        splits=splits,
        tiling=Tiling(tile // tile_cols, tile_cols, lanes, index, dtype),
        addressing=tuple(() if operand is None else address(operand) for operand in operands),
    )


def _merge(shape: Sizes, strides: Sizes, order: Sequence[int]) -> Dims:
    """These dimensions, with neighbours joined wherever one stride walks both."""
    dims: Dims = []
    for d in order:
        if shape[d] == 1:
            continue
        if dims and strides[d] == math.prod(dims[-1]):
            dims[-1] = dims[-1][0] * shape[d], dims[-1][1]
        else:
            dims.append((shape[d], strides[d]))
    return dims or [(1, 0)]


def _flatten(dims: Dims, unit: int) -> tuple[int, ...]:
    """(stride, size, ..., stride): the outermost size is never needed."""
    return tuple(n for size, stride in dims for n in (stride // unit, size))[:-1]


def _reach(shape: Sizes, operand: Strided) -> int:
    """A bound on the operand's offsets."""
    along = zip((operand.bins, *shape), (operand.bin_stride, *operand.strides), strict=True)
    return sum(size * stride for size, stride in along)
