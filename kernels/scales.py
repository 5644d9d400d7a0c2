"""The scale maps of `fastflow.scales`. Each arrives as a constant: (its name, *its fields)."""

import triton
import triton.language as tl

from fastflow.kernels import maths


@triton.jit
def log_scale(raw: tl.tensor, MAP: tl.constexpr) -> tl.tuple:
    """The log-scale, and its derivative by ``raw``."""
    if MAP[0] == "Identity":
        s, rate = raw, tl.full(raw.shape, 1, raw.dtype)
    elif MAP[0] == "LogSigmoid":
        s, rate = _log_sigmoid(raw, MAP[1], MAP[2], MAP[3])
    elif MAP[0] == "LogSoftplus":
        s, rate = _log_softplus(raw, MAP[1], MAP[2])
    else:
        s, rate = _bounded(raw, MAP, MAP[1], MAP[2])
    return s, rate


@triton.jit
def _bounded(
    raw: tl.tensor, MAP: tl.constexpr, BOUND: tl.constexpr, SLOPE: tl.constexpr
) -> tl.tuple:
    HEIGHT: tl.constexpr = 2 * BOUND / maths.PI if MAP[0] == "Atan" else BOUND
    z = raw * (SLOPE / HEIGHT)
    if MAP[0] == "Tanh":
        s, rate = maths.tanh(z)
    elif MAP[0] == "Atan":
        s, rate = maths.atan(z)
    else:
        tl.static_assert(MAP[0] == "Softsign")
        s, rate = maths.softsign(z)
    return s * HEIGHT, rate * SLOPE


@triton.jit
def _log_sigmoid(
    raw: tl.tensor, SHIFT: tl.constexpr, FLOOR: tl.constexpr, POWER: tl.constexpr
) -> tl.tuple:
    scale, rate = maths.sigmoids(raw + SHIFT)
    if FLOOR == 0:
        s = maths.log_sigmoid(raw + SHIFT)
    else:
        s, rate = tl.log(scale + FLOOR), rate * scale / (scale + FLOOR)
    return s * POWER, rate * POWER


@triton.jit
def _log_softplus(raw: tl.tensor, FLOOR: tl.constexpr, CEILING: tl.constexpr) -> tl.tuple:
    scale, rate = maths.softplus(raw)
    scale += FLOOR
    ceiling = tl.full(raw.shape, CEILING, raw.dtype)
    capped = scale > ceiling
    return tl.log(tl.where(capped, ceiling, scale)), tl.where(capped, 0.0, rate / scale)
