"""Loads and stores of a spline's parameters. A thread holds its element's bins as a tuple.

Where an element's bins lie side by side, neighbouring threads would each touch another memory
sector for every bin. Such bins move eight at a time, as a tile that is taken apart on the chip.
"""

import triton
import triton.language as tl

from fastflow.kernels import tiles
from fastflow.kernels.tiles import Operand, Tile


@triton.jit
def load(
    operand: Operand, tile: Tile, mask: tl.tensor, COUNT: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """All COUNT bins of each element, or zeros where ``mask`` is False."""
    pointer = tiles.pointers(operand, tile, TILING)
    values: tl.tuple = ()
    if len(operand[4]) == 0:
        for start in tl.static_range(0, COUNT, 8):
            j = start + tl.arange(0, 8)[None, :]
            eight = tl.load(pointer[:, None] + j, mask[:, None] & (j < COUNT), 0.0)
            values += _split_eight(tiles.cast(eight, TILING.dtype))
    else:
        for _ in tl.static_range(COUNT):
            values += (tiles.cast(tl.load(pointer, mask, 0.0), TILING.dtype),)
            pointer += operand[4][0]
    return values[:COUNT]


@triton.jit
def gather(
    operand: Operand, tile: Tile, index: tl.tensor, mask: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """One bin of each element, or zero where ``mask`` is False."""
    offset = index.to(TILING.index)
    if len(operand[4]) != 0:
        offset *= operand[4][0]
    pointer = tiles.pointers(operand, tile, TILING) + offset
    return tiles.cast(tl.load(pointer, mask, 0.0), TILING.dtype)


@triton.jit
def store(operand: Operand, tile: Tile, values: tl.tuple, TILING: tl.constexpr) -> None:
    if operand is not None:
        COUNT: tl.constexpr = len(values)
        dtype: tl.constexpr = operand[0].dtype.element_ty
        pointer, exists = tiles.pointers(operand, tile, TILING), tile[3]
        if len(operand[4]) == 0:
            for _ in tl.static_range(7):
                values += (values[0],)  # padding, never stored
            for start in tl.static_range(0, COUNT, 8):
                j = start + tl.arange(0, 8)[None, :]
                eight = tiles.cast(_join_eight(values[start : start + 8]), dtype)
                tl.store(pointer[:, None] + j, eight, exists[:, None] & (j < COUNT))
        else:
            for k in tl.static_range(COUNT):
                tl.store(pointer, tiles.cast(values[k], dtype), exists)
                pointer += operand[4][0]


@triton.jit
def _split_eight(tile: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], 2, 2, 2)))
    v04, v26 = tl.split(even)
    v15, v37 = tl.split(odd)
    v0, v4 = tl.split(v04)
    v1, v5 = tl.split(v15)
    v2, v6 = tl.split(v26)
    v3, v7 = tl.split(v37)
    return v0, v1, v2, v3, v4, v5, v6, v7


@triton.jit
def _join_eight(v: tl.tuple) -> tl.tensor:
    even = tl.join(tl.join(v[0], v[4]), tl.join(v[2], v[6]))
    odd = tl.join(tl.join(v[1], v[5]), tl.join(v[3], v[7]))
    return tl.reshape(tl.join(even, odd), (v[0].shape[0], 8))
