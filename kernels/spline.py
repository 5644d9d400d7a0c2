"""The spline coupling, from raw parameters to the bin that holds each point, and back.

A thread takes one element. SPLINE is a constant with the fields of `functional.spline.Spline`.
"""

import triton
import triton.language as tl

from fastflow.kernels import bins, maths, rational, tiles
from fastflow.kernels.tiles import Operand, Tile

MAX_SLOPE = tl.constexpr(2.0**40)


@triton.jit
def _softmax(raw: tl.tensor, SPLINE: tl.constexpr) -> tl.tuple:
    """Each bin's share, and the derivative of its logit by ``raw``."""
    logit, rate = raw * SPLINE.gain, tl.full(raw.shape, SPLINE.gain, raw.dtype)
    if SPLINE.clip != 0:
        logit, squash = maths.softsign(logit * (2 / SPLINE.clip))
        logit, rate = logit * (SPLINE.clip / 2), rate * squash
    logit = tl.where(bins.numbers(SPLINE.bins) < SPLINE.bins, logit, float("-inf"))
    weight = tl.exp(logit - tl.max(logit, 0))
    return weight * (1 / tl.sum(weight, 0)), rate


@triton.jit
def _knots(raw: tl.tensor, MINIMUM: tl.constexpr, SPLINE: tl.constexpr) -> tl.tensor:
    """Each bin's upper edge. The last one is exact."""
    SPAN: tl.constexpr = SPLINE.high - SPLINE.low
    j = bins.numbers(SPLINE.bins)
    least = (j + 1).to(raw.dtype) * (SPAN * MINIMUM) + SPLINE.low
    shares, _ = _softmax(raw, SPLINE)
    knots = least + tl.cumsum(shares, 0) * (SPAN * (1 - SPLINE.bins * MINIMUM))
    return tl.where(j < SPLINE.bins - 1, knots, SPLINE.high)


@triton.jit
def _knots_backward(
    raw: tl.tensor,
    k: tl.tensor,
    grad0: tl.tensor,
    grad1: tl.tensor,
    MINIMUM: tl.constexpr,
    SPLINE: tl.constexpr,
) -> tl.tensor:
    """The gradient of ``raw``, from those of bin k's two edges."""
    j = bins.numbers(SPLINE.bins)
    shares, rate = _softmax(raw, SPLINE)
    pull = tl.where(j < k, grad0 + grad1, tl.where(j == k, grad1, 0.0))
    grad_logit = (pull - tl.sum(pull * shares, 0)) * shares
    return grad_logit * rate * ((SPLINE.high - SPLINE.low) * (1 - SPLINE.bins * MINIMUM))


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
        capped = slope > MAX_SLOPE
        slope = tl.where(capped, MAX_SLOPE, slope) + SPLINE.min_slope
        rate = tl.where(capped, 0.0, rate)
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
    # Comparing with a bare constant would round it to float32.
    moves &= (x - SPLINE.low >= 0) & (x - SPLINE.high <= 0)

    passed = (x >= (ys if INVERSE else xs)) & (bins.numbers(SPLINE.bins) < SPLINE.bins - 1)
    k = tl.sum(passed.to(tl.int32), 0)
    x0, x1 = tl.where(k > 0, bins.pick(xs, k - 1), SPLINE.low), bins.pick(xs, k)
    y0, y1 = tl.where(k > 0, bins.pick(ys, k - 1), SPLINE.low), bins.pick(ys, k)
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
    grad = _knots_backward(widths, k, grad_x0, grad_x1, SPLINE.min_width, SPLINE)
    bins.store(GradWidths, tile, tl.where(moves, grad, 0.0), SPLINE.bins, TILING)
    grad = _knots_backward(heights, k, grad_y0, grad_y1, SPLINE.min_height, SPLINE)
    bins.store(GradHeights, tile, tl.where(moves, grad, 0.0), SPLINE.bins, TILING)
    FIRST: tl.constexpr = 0 if SPLINE.free_ends else 1
    SLOPES: tl.constexpr = SPLINE.bins + 1 - 2 * FIRST
    knot = bins.numbers(SLOPES) + FIRST
    at_knots = tl.where(knot == k, grad_d0 * rate0, tl.where(knot == k + 1, grad_d1 * rate1, 0.0))
    bins.store(GradSlopes, tile, tl.where(moves, at_knots, 0.0), SLOPES, TILING)
