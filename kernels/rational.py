"""One bin of a rational-quadratic spline, and its derivatives. docs/maths.md derives them.

A bin is (x0, x1, y0, y1, d0, d1): its two knots, and the slopes there. s is its mean slope, and
a point lies at the shares a and b = 1 − a of its width from either end.
"""

import triton
import triton.language as tl


@triton.jit
def _shares(point: tl.tensor, bin: tl.tuple, s: tl.tensor, INVERSE: tl.constexpr) -> tl.tuple:
    x0, x1, y0, y1, d0, d1 = bin
    if INVERSE:
        below, above = (point - y0) / (y1 - y0), (y1 - point) / (y1 - y0)
        # The root of the quadratic in a/b, in the form that adds numbers of one sign only.
        tilt = above * d0 - below * d1
        below, above = 2 * s * below, 2 * s * above
        q = tl.abs(tilt) + tl.sqrt(tilt * tilt + below * above)
        a, b = tl.where(tilt >= 0, below, q), tl.where(tilt >= 0, q, above)
        total = a + b
    else:
        a, b, total = point - x0, x1 - point, x1 - x0
    return a / total, b / total


@triton.jit
def _terms(a: tl.tensor, b: tl.tensor, s: tl.tensor, d0: tl.tensor, d1: tl.tensor) -> tl.tuple:
    """The output lies at rise : fall of the height, with a slope of bend·(s / (rise + fall))²."""
    lower, upper = s * a + d0 * b, s * b + d1 * a
    return a * lower, b * upper, a * upper + b * lower


@triton.jit
def transform(point: tl.tensor, bin: tl.tuple, INVERSE: tl.constexpr) -> tl.tuple:
    """The output, and the log of its derivative by ``point``."""
    x0, x1, y0, y1, d0, d1 = bin
    s = (y1 - y0) / (x1 - x0)
    a, b = _shares(point, bin, s, INVERSE)
    rise, fall, bend = _terms(a, b, s, d0, d1)
    ratio = s / (rise + fall)
    log_slope = tl.log(bend * ratio * ratio)
    if INVERSE:
        output, log_slope = x0 + a * (x1 - x0), -log_slope
    else:
        output = y0 + rise / (rise + fall) * (y1 - y0)
    return output, log_slope


@triton.jit
def gradients(
    point: tl.tensor, bin: tl.tuple, grad_y: tl.tensor, grad_log: tl.tensor, INVERSE: tl.constexpr
) -> tl.tuple:
    """The gradients of ``point`` and of the bin, from those of `transform`'s two results."""
    x0, x1, y0, y1, d0, d1 = bin
    per_width = 1 / (x1 - x0)
    s = (y1 - y0) * per_width
    a, b = _shares(point, bin, s, INVERSE)
    rise, fall, bend = _terms(a, b, s, d0, d1)
    per_total, per_bend = 1 / (rise + fall), 1 / bend
    below, above = rise * per_total, fall * per_total
    slope = bend * (s * per_total) * (s * per_total)
    log_by_a = (d1 * a + s * (b - a) - d0 * b) * per_bend - (d0 + d1 - 2 * s) * (b - a) * per_total
    log_by_x = 2 * log_by_a * per_width

    if INVERSE:
        # By the implicit function theorem, the rest is the forward rule with these gradients.
        grad_point = (grad_y - grad_log * log_by_x) / slope
        grad_x = -grad_y
        grad_y, grad_log = -grad_point, -grad_log
    else:
        grad_x = grad_y * slope + grad_log * log_by_x
        grad_point = grad_x

    pull, ab = grad_y * (y1 - y0) * per_total, a * b
    grad_s = pull * (a * a * above - b * b * below)
    grad_s += 2 * grad_log * (1 / s + ab * per_bend - (a * a + b * b) * per_total)
    grad_d0 = grad_log * (b * b * per_bend - 2 * ab * per_total) + pull * ab * above
    grad_d1 = grad_log * (a * a * per_bend - 2 * ab * per_total) - pull * ab * below
    grad_height = grad_s * per_width
    grad_x0, grad_x1 = grad_height * s - grad_x * b, -grad_height * s - grad_x * a
    grad_y0, grad_y1 = grad_y * above - grad_height, grad_y * below + grad_height
    return grad_point, (grad_x0, grad_x1, grad_y0, grad_y1, grad_d0, grad_d1)
