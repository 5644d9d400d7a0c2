"""Addressing inside a kernel, shared by every transform. `layout` prepares its arguments.

A row is a sample, and a column is an element of its event. A program takes one flat tile of
ROWS × COLS elements. Columns come in groups of LANES, which no operand's dimensions cut through,
so an offset is computed once a group and the compiler can prove which accesses may be wide.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Tile: TypeAlias = tl.tuple
"""The row, group and lane of each element, and whether it exists."""

Operand: TypeAlias = tl.tuple
"""None, or (pointer, row dims, group dims, lane stride, bin stride).

The last two are tuples, empty where the lanes or the bins lie side by side.
"""


@triton.jit
def locate(rows: tl.tensor, groups: tl.tensor, splits: tl.tensor, TILING: tl.constexpr) -> Tile:
    """This program's tile."""
    ROWS: tl.constexpr = TILING.rows
    LANES: tl.constexpr = TILING.lanes
    GROUPS: tl.constexpr = TILING.cols // LANES
    program = tl.program_id(0).to(TILING.index)
    i = tl.arange(0, ROWS * GROUPS * LANES)
    row = program // splits * ROWS + i // (GROUPS * LANES)
    group = program % splits * GROUPS + i // LANES % GROUPS
    return row, group, (i % LANES).to(TILING.index), (row < rows) & (group < groups)


@triton.jit
def _walk(index: tl.tensor, dims: tl.tuple) -> tl.tensor:
    """An index's offset along dims = (stride, size, stride, size, ..., stride), innermost first."""
    offset = 0
    for d in tl.static_range(0, len(dims) - 1, 2):
        offset += index % dims[d + 1] * dims[d]
        index //= dims[d + 1]
    return offset + index * dims[len(dims) - 1]


@triton.jit
def offsets(operand: Operand, tile: Tile, TILING: tl.constexpr) -> tl.tensor:
    row, group, lane, _ = tile
    offset = _walk(row, operand[1]) + _walk(group, operand[2])
    if len(operand[3]) == 0:  # lanes are also aligned, and the strides count whole groups
        offset = offset * TILING.lanes + lane
    else:
        offset += lane * operand[3][0]
    return offset


@triton.jit
def _pointers(operand: Operand, tile: Tile, TILING: tl.constexpr) -> tl.tensor:
    pointers = operand[0] + offsets(operand, tile, TILING)
    if TILING.lanes == 1:
        # One operand that happens to be aligned must not spread the others' accesses apart.
        pointers = tl.max_contiguous(pointers, 1)
    return pointers


@triton.jit
def cast(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert between float types. 16 and 64 bits meet at 32, as not all targets go directly."""
    if value.dtype != dtype:
        value = value.to(tl.float32).to(dtype)
    return value


@triton.jit
def load(operand: Operand, tile: Tile, TILING: tl.constexpr) -> tl.tensor:
    """An operand's values in the working dtype. A missing one is zero."""
    if operand is None:
        value = tl.zeros(tile[3].shape, TILING.dtype)
    else:
        value = cast(tl.load(_pointers(operand, tile, TILING), tile[3]), TILING.dtype)
    return value


@triton.jit
def store(operand: Operand, tile: Tile, value: tl.tensor, TILING: tl.constexpr) -> None:
    if operand is not None:
        value = cast(value, operand[0].dtype.element_ty)
        tl.store(_pointers(operand, tile, TILING), value, tile[3])


@triton.jit
def moving(keep: Operand, tile: Tile, TILING: tl.constexpr) -> tl.tensor:
    """Which elements exist and are not kept."""
    moves = tile[3]
    if keep is not None:
        moves &= tl.load(_pointers(keep, tile, TILING), tile[3]) == 0
    return moves


@triton.jit
def store_row_sums(
    sums: tl.tensor, value: tl.tensor, rows: tl.tensor, splits: tl.tensor, TILING: tl.constexpr
) -> None:
    """Write the sum of each row's part of the tile into a (rows, splits) tensor."""
    ROWS: tl.constexpr = TILING.rows
    COLS: tl.constexpr = TILING.cols
    program = tl.program_id(0).to(TILING.index)
    row = program // splits * ROWS + tl.arange(0, ROWS)
    total = tl.sum(tl.reshape(value, (ROWS, COLS)), 1)
    tl.store(sums + row * splits + program % splits, total, row < rows)
