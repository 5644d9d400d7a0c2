"""The spline coupling, from raw parameters to the bin that holds each point, and back.

A thread takes one element. SPLINE is a constant with the fields of `functional.spline.Spline`.
"""

import triton
import triton.language as tl

from fastflow.kernels import bins, maths, rational, tiles
from fastflow.kernels.tiles import Operand, Tile


@triton.jit
def _logit(raw: tl.tensor, SPLINE: tl.constexpr) -> tl.tuple:
    """A bin's input to the softmax, and its derivative by ``raw``."""
    logit, rate = raw * SPLINE.gain, tl.full(raw.shape, SPLINE.gain, raw.dtype)
    if SPLINE.clip != 0:
        logit, squash = maths.softsign(logit * (2 / SPLINE.clip))
        logit, rate = logit * (SPLINE.clip / 2), rate * squash
    return logit, rate


@triton.jit
def _sizes(raws: tl.tuple, MINIMUM: tl.constexpr, SPLINE: tl.constexpr) -> tl.tuple:
    """What the softmax gives each bin beyond its minimum, and the sum of that."""
    top = _logit(raws[0], SPLINE)[0]
    for j in tl.static_range(1, len(raws)):
        top = tl.maximum(top, _logit(raws[j], SPLINE)[0])
    weights: tl.tuple = ()
    total = tl.zeros_like(top)
    for j in tl.static_range(len(raws)):
        weights += (tl.exp(_logit(raws[j], SPLINE)[0] - top),)
        total += weights[j]
    unit = (SPLINE.high - SPLINE.low) * (1 - SPLINE.bins * MINIMUM) / total
    sizes: tl.tuple = ()
    for j in tl.static_range(len(raws)):
        sizes += (weights[j] * unit,)
    return sizes, unit * total


@triton.jit
def _knots(raws: tl.tuple, MINIMUM: tl.constexpr, SPLINE: tl.constexpr) -> tl.tuple:
    """The bins + 1 edges, with exact ends."""
    sizes, _ = _sizes(raws, MINIMUM, SPLINE)
    total = tl.zeros_like(sizes[0])
    knots: tl.tuple = (total + SPLINE.low,)
    for j in tl.static_range(1, len(raws)):
        total += sizes[j - 1]
        knots += (total + (SPLINE.low + j * MINIMUM * (SPLINE.high - SPLINE.low)),)
    knots += (tl.full(total.shape, SPLINE.high, total.dtype),)
    return knots


@triton.jit
def _knots_backward(
    raws: tl.tuple,
    k: tl.tensor,
    grad0: tl.tensor,
    grad1: tl.tensor,
    moves: tl.tensor,
    MINIMUM: tl.constexpr,
    SPLINE: tl.constexpr,
) -> tl.tuple:
    """The gradients of raw sizes, from those of knots k and k + 1."""
    sizes, total = _sizes(raws, MINIMUM, SPLINE)
    pulls: tl.tuple = ()
    mean = tl.zeros_like(total)
    for j in tl.static_range(len(raws)):
        pulls += (tl.where(j < k, grad0 + grad1, tl.where(j == k, grad1, 0.0)),)
        mean += pulls[j] * sizes[j]
    mean /= total
    grads: tl.tuple = ()
    for j in tl.static_range(len(raws)):
        grad = (pulls[j] - mean) * sizes[j] * _logit(raws[j], SPLINE)[1]
        grads += (tl.where(moves, grad, 0.0),)
    return grads


@triton.jit
def _slope(
    Slopes: Operand,
    tile: Tile,
    knot: tl.tensor,
    moves: tl.tensor,
    TILING: tl.constexpr,
    SPLINE: tl.constexpr,
) -> tl.tuple:
    """The slope at a knot, and its derivative by its raw value."""
    learned = moves if SPLINE.free_ends else moves & (knot > 0) & (knot < SPLINE.bins)
    raw = bins.gather(Slopes, tile, knot if SPLINE.free_ends else knot - 1, learned, TILING)
    if SPLINE.clip != 0:
        log_slope, rate = maths.softsign(raw * (1 / SPLINE.clip))
        slope = tl.exp(log_slope * SPLINE.clip)
        rate *= slope
    else:
        slope, rate = maths.softplus(raw + SPLINE.slope_shift)
        slope += SPLINE.min_slope
    return tl.where(learned, slope, 1.0), rate


@triton.jit
def _find(
    x: tl.tensor,
    Keep: Operand,
    Widths: Operand,
    Heights: Operand,
    Slopes: Operand,
    tile: Tile,
    TILING: tl.constexpr,
    INVERSE: tl.constexpr,
    SPLINE: tl.constexpr,
) -> tl.tuple:
    """Which points move, the bin that holds each, its number, and what it was made from."""
    moves = tiles.moving(Keep, tile, TILING)
    widths = bins.load(Widths, tile, moves, SPLINE.bins, TILING)
    heights = bins.load(Heights, tile, moves, SPLINE.bins, TILING)
    xs, ys = _knots(widths, SPLINE.min_width, SPLINE), _knots(heights, SPLINE.min_height, SPLINE)
    moves &= (x >= xs[0]) & (x <= xs[len(widths)])

    k = tl.zeros(x.shape, tl.int32)
    x0, x1, y0, y1 = xs[0], xs[1], ys[0], ys[1]
    for j in tl.static_range(1, len(widths)):
        past = x >= (ys[j] if INVERSE else xs[j])
        k = tl.where(past, j, k)
        x0, x1 = tl.where(past, xs[j], x0), tl.where(past, xs[j + 1], x1)
        y0, y1 = tl.where(past, ys[j], y0), tl.where(past, ys[j + 1], y1)
    d0, rate0 = _slope(Slopes, tile, k, moves, TILING, SPLINE)
    d1, rate1 = _slope(Slopes, tile, k + 1, moves, TILING, SPLINE)
    return moves, (x0, x1, y0, y1, d0, d1), k, (widths, heights, rate0, rate1)


@triton.jit(do_not_specialize=["rows"])
def forward(
    X: Operand,
    Y: Operand,
    Keep: Operand,
    Widths: Operand,
    Heights: Operand,
    Slopes: Operand,
    Logdet: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    TILING: tl.constexpr,
    INVERSE: tl.constexpr,
    SPLINE: tl.constexpr,
) -> None:
    tile = tiles.locate(rows, groups, splits, TILING)
    x = tiles.load(X, tile, TILING)
    moves, bin, _, _ = _find(x, Keep, Widths, Heights, Slopes, tile, TILING, INVERSE, SPLINE)

    y, log_slope = rational.transform(x, bin, INVERSE)

    tiles.store(Y, tile, tl.where(moves, y, x), TILING)
    tiles.store_row_sums(Logdet, tl.where(moves, log_slope, 0.0), rows, splits, TILING)


@triton.jit(do_not_specialize=["rows"])
def backward(
    X: Operand,
    GradY: Operand,
    Keep: Operand,
    Widths: Operand,
    Heights: Operand,
    Slopes: Operand,
    GradX: Operand,
    GradWidths: Operand,
    GradHeights: Operand,
    GradSlopes: Operand,
    GradLogdet: Operand,
    rows: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    TILING: tl.constexpr,
    INVERSE: tl.constexpr,
    SPLINE: tl.constexpr,
) -> None:
    tile = tiles.locate(rows, groups, splits, TILING)
    x = tiles.load(X, tile, TILING)
    grad_y, grad_log = tiles.load(GradY, tile, TILING), tiles.load(GradLogdet, tile, TILING)
    moves, bin, k, sources = _find(x, Keep, Widths, Heights, Slopes, tile, TILING, INVERSE, SPLINE)
    widths, heights, rate0, rate1 = sources

    grad_x, grad_bin = rational.gradients(x, bin, grad_y, grad_log, INVERSE)
    grad_x0, grad_x1, grad_y0, grad_y1, grad_d0, grad_d1 = grad_bin

    tiles.store(GradX, tile, tl.where(moves, grad_x, grad_y), TILING)
    grads = _knots_backward(widths, k, grad_x0, grad_x1, moves, SPLINE.min_width, SPLINE)
    bins.store(GradWidths, tile, grads, TILING)
    grads = _knots_backward(heights, k, grad_y0, grad_y1, moves, SPLINE.min_height, SPLINE)
    bins.store(GradHeights, tile, grads, TILING)
    FIRST: tl.constexpr = 0 if SPLINE.free_ends else 1
    grads = ()
    for knot in tl.static_range(FIRST, len(widths) + 1 - FIRST):
        grad = tl.where(knot == k, grad_d0 * rate0, tl.where(knot == k + 1, grad_d1 * rate1, 0.0))
        grads += (tl.where(moves, grad, 0.0),)
    bins.store(GradSlopes, tile, grads, TILING)
