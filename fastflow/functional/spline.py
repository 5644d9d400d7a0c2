"""The rational-quadratic spline of Durkan et al. (2019). docs/maths.md derives the forms here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastflow.functional.coupling import broadcast_parameter, check_input, couple
from fastflow.functional.transform import Transform
from fastflow.shapes import check_floating

MAX_BINS = 64
MINIMUM = 1e-3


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
        xs, ys = self._knots(widths, self.min_width), self._knots(heights, self.min_height)
        point = x.clamp(self.low, self.high)
        left = ((ys if inverse else xs)[1:-1] <= point).sum(0, dtype=torch.uint8).long()
        ends = torch.stack([left, left + 1])
        x0, x1 = xs.gather(0, ends).unbind()
        y0, y1 = ys.gather(0, ends).unbind()
        d0, d1 = self._slopes(slopes, ends).unbind()
        width, height = x1 - x0, y1 - y0
        s = height / width

        # a and b = 1 − a are the shares of the bin's width on either side of the point.
        if inverse:
            below, above = (point - y0) / height, (y1 - point) / height
            # The root of the quadratic in a/b, in the form that adds numbers of one sign only.
            tilt = above * d0 - below * d1
            rising = tilt >= 0
            below, above = 2 * s * below, 2 * s * above
            q = torch.where(rising, tilt, -tilt) + (tilt * tilt + below * above).sqrt()
            a, b = torch.where(rising, below, q), torch.where(rising, q, above)
            total = a + b
            a, b = a / total, b / total
        else:
            a, b = (point - x0) / width, (x1 - point) / width

        sa, sb = s * a, s * b
        lower, upper = torch.addcmul(sa, d0, b), torch.addcmul(sb, d1, a)
        rise = a * lower
        total = torch.addcmul(rise, b, upper)
        slope = torch.addcmul(a * upper, b, lower) * (s / total).square()
        if inverse:
            y, log_slope = torch.addcmul(x0, a, width), -slope.log()
        else:
            y, log_slope = torch.addcmul(y0, rise / total, height), slope.log()
        inside = point == x
        return torch.where(inside, y, x), torch.where(inside, log_slope, 0)

    def _knots(self, raw: Tensor, minimum: float) -> Tensor:
        """The bins + 1 edges, with exact ends."""
        if self.gain != 1:
            raw = raw * self.gain
        if self.clip:
            raw = F.softsign(raw * (2 / self.clip)) * (self.clip / 2)
        span = self.high - self.low
        sizes = raw.softmax(0)[:-1] * (span * (1 - self.bins * minimum)) + span * minimum
        end = sizes.new_ones((1, *raw.shape[1:]))
        return torch.cat([end * self.low, sizes.cumsum(0) + self.low, end * self.high])

    def _slopes(self, raw: Tensor, knots: Tensor) -> Tensor:
        """The slopes at the knots with these numbers."""
        inner = knots if self.free_ends else (knots - 1).clamp(0, self.bins - 2)
        raw = raw.gather(0, inner)
        if self.clip:
            slopes = (F.softsign(raw / self.clip) * self.clip).exp()
        else:
            slopes = F.softplus(raw + self.slope_shift) + self.min_slope
        return slopes if self.free_ends else torch.where(knots == inner + 1, slopes, 1)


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
