"""The rational-quadratic spline of Durkan et al. (2019). docs/maths.md derives the forms here."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastflow import backend
from fastflow.elementwise import cumulative_softmax, scalar, softplus, softsign
from fastflow.functional.coupling import broadcast_parameter, check_input, couple
from fastflow.functional.transform import Transform
from fastflow.shapes import check_floating

MAX_BINS = 64
MINIMUM = 1e-3
MAX_SLOPE = 2.0**40  # the inverse squares a slope, which must not overflow


@dataclass(frozen=True)
class Spline(Transform):
    """A spline from [low, high] onto itself, and the identity outside.

    Its parts are raw widths, heights and slopes, each with the bins as its first dimension.
    The defaults make all-zero parameters the identity.

    Attributes:
        min_width, min_height: Bins take ``minimum + (1 − bins·minimum)·softmax(gain·raw)`` of
            the interval.
        min_slope, slope_shift: Slopes are ``min_slope + softplus(raw + slope_shift)``.
        clip: If not 0, raw sizes are first squashed into ±clip/2 by a softsign, and slopes are
            instead the exponential of their raw value squashed into ±clip.
        free_ends: Whether there are bins + 1 slopes. If not, there are bins − 1, between two 1s.
    """

    bins: int = 8
    low: float = -5.0
    high: float = 5.0
    gain: float = 1.0
    min_width: float = MINIMUM
    min_height: float = MINIMUM
    min_slope: float = MINIMUM
    slope_shift: float = math.log(math.expm1(1 - MINIMUM))
    clip: float = 0.0
    free_ends: bool = False

    kernel = "spline"

    def __post_init__(self) -> None:
        if not 2 <= self.bins <= MAX_BINS:
            raise ValueError(f"Expected 2 to {MAX_BINS} bins; got {self.bins}.")
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(
                f"Expected a finite, positive bound; got the interval [{self.low}, {self.high}]."
            )

    @property
    def count(self) -> int:
        return 3 * self.bins + (1 if self.free_ends else -1)

    def parts(self, packed: Tensor) -> Sequence[Tensor]:
        return packed.split_with_sizes([self.bins, self.bins, self.count - 2 * self.bins])

    def constants(self) -> dict[str, object]:
        return {"SPLINE": self}

    def formula(self, x: Tensor, parts: Sequence[Tensor], inverse: bool) -> tuple[Tensor, Tensor]:
        widths, heights, slopes = parts
        make = _remembered if x.is_cpu and backend.is_plain(x) else _make_fixed
        fixed = make(self, x.ndim, x.dtype, x.device)
        knots = self._knots(widths, heights, fixed)
        nearest = x.detach().clamp(self.low, self.high)
        inside = nearest == x
        point = torch.where(inside, x, nearest)  # clamp's own gradient may be 0 on a bound
        left = (knots[int(inverse), 1:-1] <= nearest).sum(0, dtype=torch.uint8)
        ends = left + fixed.pair
        xs, ys = knots.gather(1, ends.expand(2, *ends.shape)).unbind()
        (x0, x1), (y0, y1) = xs.unbind(), ys.unbind()
        width, height = x1 - x0, y1 - y0
        # The slopes at the bin's ends, as multiples of its mean slope.
        d0, d1 = (self._slopes(slopes, ends, fixed) * (width / height)).unbind()
        if inverse:
            share, slope = _solve(point - y0, y1 - point, d0, d1, fixed)
            y, slope = torch.addcmul(x0, share, width), slope * width
        else:
            a, b = point - x0, x1 - point
            lower, upper = torch.addcmul(a, d0, b), torch.addcmul(b, d1, a)
            rise = a * lower
            total = torch.addcmul(rise, b, upper)
            y = torch.addcmul(y0, rise / total, height)
            slope = torch.addcmul(a * upper, b, lower) / total * (width * height / total)
        return torch.where(inside, y, x), torch.where(inside, slope, fixed.one).log()

    def _knots(self, widths: Tensor, heights: Tensor, fixed: "_Fixed") -> Tensor:
        """The bins + 1 edges along x and along y, of shape (2, bins + 1, *x.shape).

        Softmax and cumsum are quick on a contiguous copy with the bins in front. Each of its
        halves starts with an empty bin, so that the sums start at 0.
        """
        shape = widths.shape[1:]
        empty = fixed.empty.expand(1, *shape)
        raw = torch.cat([empty, widths, empty, heights]).view(2, self.bins + 1, *shape)
        if self.gain != 1:
            raw = raw * scalar(self.gain, raw)
        if self.clip:
            raw = softsign(raw, self.clip / 2).add_(fixed.first)
        return cumulative_softmax(raw).mul_(fixed.spare).add_(fixed.floors)

    def _slopes(self, raw: Tensor, knots: Tensor, fixed: "_Fixed") -> Tensor:
        """The slopes at the knots with these numbers."""
        if not self.free_ends:
            end = fixed.end.expand(1, *raw.shape[1:])
            raw = torch.cat([end, raw, end])
        raw = raw.gather(0, knots)
        if self.clip:
            return softsign(raw, self.clip).exp()
        if self.slope_shift:
            raw = raw + fixed.slope_shift
        return softplus(raw.clamp(max=MAX_SLOPE)) + fixed.min_slope


def _solve(
    below: Tensor, above: Tensor, d0: Tensor, d1: Tensor, fixed: "_Fixed"
) -> tuple[Tensor, Tensor]:
    """The share a of a bin's width at a height with these gaps to its ends, and da/dy there.

    With b = 1 − a, the ratio a : b solves a quadratic. It is 2·below : (root + tilt), and also
    (root − tilt) : 2·above. Each point takes the form that adds numbers of one sign only.
    """
    tilt = torch.addcmul(above * d0, below, d1, value=-1)
    below, above = below + below, above + above
    root = torch.addcmul(tilt * tilt, below, above).sqrt()
    second = (tilt < fixed.zero).to(tilt.dtype)  # on a CPU, lerp selects much faster than where
    a, b = torch.lerp(below, root - tilt, second), torch.lerp(root + tilt, above, second)
    total = a + b
    a, b = a / total, b / total
    return a, torch.addcmul(fixed.one, a * b, d0 + d1 - fixed.two) / root


class _Fixed(NamedTuple):
    """The constants of a spline's formula, shaped to broadcast."""

    floors: Tensor
    """Where the knots would lie if every bin had its minimum size; but the last is ``high``."""
    spare: Tensor
    """The length that the softmax shares out; but 0 for the last knot, which is then exact."""
    empty: Tensor
    """The raw size of the empty bin. A clipped one is emptied by adding ``first`` instead."""
    first: Tensor
    end: Tensor
    """The raw value of a slope of 1."""
    pair: Tensor
    one: Tensor
    zero: Tensor | float
    two: Tensor | float
    slope_shift: Tensor | float
    min_slope: Tensor | float


def _make_fixed(spline: Spline, ndim: int, dtype: torch.dtype, device: torch.device) -> _Fixed:
    def number(value: float) -> Tensor:
        return torch.full((), value, dtype=dtype, device=device)

    span, ones = spline.high - spline.low, (1,) * ndim
    k = torch.arange(spline.bins + 1, dtype=dtype, device=device).view(-1, *ones)
    minimum = torch.stack([number(spline.min_width), number(spline.min_height)]).view(2, 1, *ones)
    last = k == spline.bins
    end = 0.0 if spline.clip else math.log(math.expm1(1 - spline.min_slope)) - spline.slope_shift
    return _Fixed(
        floors=torch.where(last, spline.high, k * (minimum * span) + spline.low),
        spare=torch.where(last, 0, span - minimum * (span * spline.bins)),
        empty=number(0 if spline.clip else -math.inf),
        first=k.sign().log(),
        end=number(end),
        pair=torch.arange(2, device=device).view(2, *ones),
        one=number(1),
        zero=scalar(0.0, k),
        two=scalar(2.0, k),
        slope_shift=scalar(spline.slope_shift, k),
        min_slope=scalar(spline.min_slope, k),
    )


# Outside inference mode, or autograd could not save them later.
_remembered = functools.lru_cache(64)(torch.inference_mode(False)(_make_fixed))


def spline_coupling(
    x: Tensor,
    widths: Tensor,
    heights: Tensor,
    slopes: Tensor,
    keep: Tensor | None = None,
    *,
    inverse: bool = False,
    bound: float = 5.0,
    event_ndim: int = 1,
) -> tuple[Tensor, Tensor]:
    """Apply a rational-quadratic spline of K bins, or its inverse, where ``keep`` is False.

    The spline maps [−bound, bound] onto itself and is the identity outside. Parameters are raw
    network outputs, and all zeros give the identity. Where ``keep`` is True, ``x`` passes bit
    for bit, whatever the parameters hold there.

    Args:
        x: The input, of shape (*batch, *event).
        widths: Broadcasts to (*x.shape, K), with K from 2 to 64.
        heights: Broadcasts to (*x.shape, K).
        slopes: At the inner knots. Broadcasts to (*x.shape, K − 1).
        keep: A boolean mask that broadcasts to ``x``. None transforms every element.
        inverse: Whether to compute the inverse.
        bound: Half the length of the spline's interval.
        event_ndim: The number of trailing dimensions that make one sample.

    Returns:
        The output, and the logdet of ∂output/∂x, of shape (*batch) and at least float32.
    """
    check_input(x, keep, event_ndim)
    check_floating(widths, "widths")
    bins = int(widths.shape[-1]) if widths.ndim else 0
    spline = Spline(bins, -float(bound), float(bound))
    parts = []
    for name, raw, size in [
        ("widths", widths, bins),
        ("heights", heights, bins),
        ("slopes", slopes, bins - 1),
    ]:
        parts.append(broadcast_parameter(raw, name, x, size).movedim(-1, 0))
        if raw.shape[-1:] != (size,):
            raise ValueError(
                f"Expected {name} with a last dimension of {size} for {bins} bins; "
                f"got {tuple(raw.shape)}."
            )
    return couple(spline, x, parts, keep, inverse, event_ndim)
