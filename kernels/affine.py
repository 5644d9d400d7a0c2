"""The affine coupling x·exp(s) + t, with s = SCALE_MAP(raw) and t = SHIFT_GAIN·shift."""

import triton
import triton.language as tl

from fastflow.kernels import scales, tiles
from fastflow.kernels.tiles import Operand


@triton.jit
def transform(
    x: tl.tensor,
    raw: tl.tensor,
    shift: tl.tensor,
    INVERSE: tl.constexpr,
    SCALE_MAP: tl.constexpr,
    SHIFT_GAIN: tl.constexpr,
) -> tl.tuple:
    """The output, and the log of its derivative by ``x``."""
    s, _ = scales.log_scale(raw, SCALE_MAP)
    if INVERSE:
        s = -s
        y = (x - shift * SHIFT_GAIN) * tl.exp(s)
    else:
        y = x * tl.exp(s) + shift * SHIFT_GAIN
    return y, s


@triton.jit(do_not_specialize=["rows"])
def forward(
    X: Operand,
    Y: Operand,
    Keep: Operand,
    Raw: Operand,
    Shift: Operand,
    Logdet: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    TILING: tl.constexpr,
    INVERSE: tl.constexpr,
    SCALE_MAP: tl.constexpr,
    SHIFT_GAIN: tl.constexpr,
) -> None:
    tile = tiles.locate(rows, groups, splits, TILING)
    x = tiles.load(X, tile, TILING)
    raw, shift = tiles.load(Raw, tile, TILING), tiles.load(Shift, tile, TILING)
    moves = tiles.moving(Keep, tile, TILING)

    y, log_slope = transform(x, raw, shift, INVERSE, SCALE_MAP, SHIFT_GAIN)

    tiles.store(Y, tile, tl.where(moves, y, x), TILING)
    tiles.store_row_sums(Logdet, tl.where(moves, log_slope, 0.0), rows, splits, TILING)


@triton.jit(do_not_specialize=["rows"])
def backward(
    X: Operand,
    GradY: Operand,
    Keep: Operand,
    Raw: Operand,
    Shift: Operand,
    GradX: Operand,
    GradRaw: Operand,
    GradShift: Operand,
    GradLogdet: Operand,
    rows: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    TILING: tl.constexpr,
    INVERSE: tl.constexpr,
    SCALE_MAP: tl.constexpr,
    SHIFT_GAIN: tl.constexpr,
) -> None:
    tile = tiles.locate(rows, groups, splits, TILING)
    x, raw = tiles.load(X, tile, TILING), tiles.load(Raw, tile, TILING)
    grad_y, grad_s = tiles.load(GradY, tile, TILING), tiles.load(GradLogdet, tile, TILING)
    moves = tiles.moving(Keep, tile, TILING)

    s, rate = scales.log_scale(raw, SCALE_MAP)
    grad_x, grad_t = grad_y, grad_y
    if INVERSE:
        x -= tiles.load(Shift, tile, TILING) * SHIFT_GAIN
        s, rate = -s, -rate
    if GradY is not None:  # or else its zeros would make NaN of an overflow
        grad_x = grad_y * tl.exp(s)
        grad_s += grad_x * x
    if INVERSE:
        grad_t = -grad_x

    tiles.store(GradX, tile, tl.where(moves, grad_x, grad_y), TILING)
    tiles.store(GradRaw, tile, tl.where(moves, grad_s * rate, 0.0), TILING)
    tiles.store(GradShift, tile, tl.where(moves, grad_t * SHIFT_GAIN, 0.0), TILING)
