"""Elementary functions in float32 or float64, from exp, log and arithmetic alone.

The vendors' maths libraries differ from one another, and the interpreter has none of them.
"""

import math

import triton
import triton.language as tl

PI = tl.constexpr(math.pi)


@triton.jit
def sigmoids(x: tl.tensor) -> tl.tuple:
    """σ(x) and σ(−x), each accurate in its tail."""
    small = tl.exp(-tl.abs(x))
    large = 1 / (1 + small)
    small *= large
    return tl.where(x < 0, small, large), tl.where(x < 0, large, small)


@triton.jit
def log_sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # The second term restores what the sum has rounded away.
    log1p = tl.log(rounded) + (small - (rounded - 1)) / rounded
    return tl.where(x < 0, x, 0.0) - log1p


@triton.jit
def softplus(x: tl.tensor) -> tl.tuple:
    """log(1 + eˣ) and its derivative. Like torch's, it is x itself above 20."""
    rate, _ = sigmoids(x)
    return tl.where(x > 20, x, -log_sigmoid(-x)), tl.where(x > 20, 1.0, rate)


@triton.jit
def softsign(x: tl.tensor) -> tl.tuple:
    """x / (1 + |x|) and its derivative."""
    shrink = 1 / (1 + tl.abs(x))
    return x * shrink, shrink * shrink


@triton.jit
def tanh(x: tl.tensor) -> tl.tuple:
    """tanh(x) and its derivative."""
    small = tl.exp(-2 * tl.abs(x))
    far = (1 - small) / (1 + small)
    # Near 0 that difference cancels, and a series takes over.
    NEAR: tl.constexpr = 1 / 64 if x.dtype == tl.float64 else 0.2
    square = x * x
    near = x - x * square * (1 / 3 - square * (2 / 15 - square * (17 / 315)))
    y = tl.where(tl.abs(x) < NEAR, near, tl.where(x < 0, -far, far))
    return y, 1 - y * y


@triton.jit
def atan(x: tl.tensor) -> tl.tuple:
    """atan(x) and its derivative: the nearest multiple of π/4, plus a series for the rest."""
    size = tl.abs(x)
    middle, steep = size > 0.40625, size > 2.375  # near tan(π/8) and tan(3π/8)
    rise = tl.where(steep, -1.0, tl.where(middle, size - 1, size))
    rest = rise / tl.where(steep, size, tl.where(middle, size + 1, 1.0))
    TERMS: tl.constexpr = 21 if x.dtype == tl.float64 else 9
    series = tl.zeros_like(x)
    for n in tl.static_range(TERMS):
        series = 1 / (2 * (TERMS - n) - 1) - rest * rest * series
    angle = (middle.to(x.dtype) + steep.to(x.dtype)) * (PI / 4) + rest * series
    return tl.where(x < 0, -angle, angle), 1 / (1 + x * x)
