"""Loads and stores of a spline's parameters, as (bins, elements) tiles.

Each thread holds all the bins of its element, so that sums and searches need no other thread.
The bins are padded to a power of two.
"""

import triton
import triton.language as tl

from fastflow.kernels import tiles
from fastflow.kernels.tiles import Operand, Tile


@triton.constexpr_function
def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def numbers(COUNT: tl.constexpr) -> tl.tensor:
    """0, 1, 2, ... as a column."""
    return tl.arange(0, _padded(COUNT))[:, None]


@triton.jit
def pick(values: tl.tensor, number: tl.tensor) -> tl.tensor:
    """One bin of each element."""
    return tl.sum(tl.where(numbers(values.shape[0]) == number, values, 0.0), 0)


@triton.jit
def _offsets(operand: Operand, tile: Tile, number: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    offset = number.to(TILING.index)
    if len(operand[4]) != 0:
        offset *= operand[4][0]
    return tiles.offsets(operand, tile, TILING) + offset


@triton.jit
def _regroup(values: tl.tensor) -> tl.tensor:
    """The same (elements, bins) tile. Taking it apart brings an element's bins into one thread.

    Bins that lie side by side in memory are best moved by neighbouring threads, and the compiler
    would otherwise keep them there, and compute through shuffles.
    """
    if values.shape[1] > 1:
        even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        values = tl.reshape(tl.join(_regroup(even), _regroup(odd)), values.shape)
    return values


@triton.jit
def _as_moved(values: tl.tensor, operand: Operand) -> tl.tensor:
    """Bins that lie apart in memory move as one flat tile, which gives each thread one element."""
    if len(operand[4]) != 0:
        values = tl.reshape(values, (values.numel,))
    return values


@triton.jit
def _pointers(operand: Operand, tile: Tile, j: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    pointers = operand[0] + _as_moved(_offsets(operand, tile, j, TILING), operand)
    return pointers if len(operand[4]) == 0 else tl.max_contiguous(pointers, 1)


@triton.jit
def load(
    operand: Operand, tile: Tile, mask: tl.tensor, COUNT: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """All COUNT bins of each element, or zeros where ``mask`` is False."""
    j = numbers(COUNT)
    mask &= j < COUNT
    values = tl.load(_pointers(operand, tile, j, TILING), _as_moved(mask, operand), 0.0)
    values = _regroup(values.T).T if len(operand[4]) == 0 else tl.reshape(values, mask.shape)
    return tiles.cast(values, TILING.dtype)


@triton.jit
def gather(
    operand: Operand, tile: Tile, number: tl.tensor, mask: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """One bin of each element, or zero where ``mask`` is False."""
    values = tl.load(operand[0] + _offsets(operand, tile, number, TILING), mask, 0.0)
    return tiles.cast(values, TILING.dtype)


@triton.jit
def store(
    operand: Operand, tile: Tile, values: tl.tensor, COUNT: tl.constexpr, TILING: tl.constexpr
) -> None:
    if operand is not None:
        j = numbers(COUNT)
        values = tiles.cast(values, operand[0].dtype.element_ty)
        mask = _as_moved(tile[3] & (j < COUNT), operand)
        tl.store(_pointers(operand, tile, j, TILING), _as_moved(values, operand), mask)
