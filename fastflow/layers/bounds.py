"""The map from the real line into an interval, feature by feature."""

import math
from collections.abc import Sized
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import constraints

from fastflow import inputs, shapes
from fastflow.inputs import Data


class Bounds(nn.Module):
    """A sigmoid between two finite bounds, an exponential from one, and the identity for none.

    Outputs lie strictly inside. The inverse takes a point on a bound as one just inside, and
    gives a point outside a finite output with a logdet of −inf.
    """

    exact: Tensor
    """Both bounds in float64, viewed as integers so that no ``.to(dtype)`` rounds them."""
    low: Tensor
    high: Tensor

    def __init__(self, bounds: tuple[Data, Data], features: int) -> None:
        super().__init__()
        if not isinstance(bounds, Sized) or len(bounds) != 2:
            got = f"{len(bounds)} items" if isinstance(bounds, Sized) else repr(bounds)
            raise ValueError(f"Expected bounds as (low, high); got {got}.")
        exact = torch.empty(2, features, dtype=torch.float64, device="cpu")
        for name, bound, row in zip(("low", "high"), bounds, exact, strict=True):
            values = inputs.as_tensor(bound, "bounds").detach()
            if not shapes.fits(values.shape, (features,)):
                raise ValueError(
                    f"Expected one {name} bound, or {features}; got shape {tuple(values.shape)}."
                )
            row.copy_(values.cpu())
            self.register_buffer(name, torch.empty(features).copy_(row), persistent=False)
        self.register_buffer("exact", exact.view(torch.int64).to(self.low.device))
        if not (self.low < self.high).all():
            raise ValueError(
                f"Expected low < high for every feature, in {self.low.dtype}; "
                f"got {self.low.tolist()} and {self.high.tolist()}."
            )

    def forward(self, u: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shapes.batch_shape(u, self.low.shape)
        has_low, has_high, low, high, width = self._ends(u)
        both, free = has_low & has_high, ~(has_low | has_high)
        dtype, u = u.dtype, u.to(low.dtype)
        # Measuring from the nearer bound keeps a small gap exact.
        from_low = torch.where(both, u < 0, has_low)
        outward = torch.where(from_low, u, -u).masked_fill(free, 0)
        log_share = torch.where(both, F.logsigmoid(outward), outward)
        gap = width * log_share.clamp(max=math.log(torch.finfo(u.dtype).max) - 1).exp()
        x = torch.where(free, u, torch.where(from_low, low + gap, high - gap)).to(dtype)
        log_slope = log_share + torch.where(both, width.log() + F.logsigmoid(-outward), 0)
        first, last = self.low.to(dtype), self.high.to(dtype)
        return x.clamp(first.nextafter(last), last.nextafter(first)), log_slope.sum(-1)

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shapes.batch_shape(x, self.low.shape)
        has_low, has_high, low, high, width = self._ends(x)
        outside = (x < self.low) | (x > self.high) | x.isinf()
        eps = torch.finfo(x.dtype).eps

        def log_gap(gap: Tensor, exists: Tensor) -> Tensor:
            gap = torch.where(exists & ~outside, gap, 1)
            return torch.where(gap == 0, eps * width, gap).log()

        below, above = log_gap(x - low, has_low), log_gap(high - x, has_high)
        u = torch.where(has_low | has_high | outside, below - above, x)
        log_slope = (width.log() - below - above).masked_fill(outside, -math.inf)
        return u.to(x.dtype), log_slope.sum(-1)

    def support(self) -> constraints.Constraint:
        """The outputs' range, in a form that `torch.distributions.biject_to` can map onto."""
        return constraints.cat(list(map(_range, self.low.tolist(), self.high.tolist())), dim=-1)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._round()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._round()

    def _round(self) -> None:
        """Set the bounds as closely as the layer's dtype allows."""
        if self.exact.is_meta:
            return
        device, exact = self.exact.device, self.exact.cpu().view(torch.float64)
        with torch.inference_mode(False):
            for name, row in zip(("low", "high"), exact, strict=True):
                bound = self.get_buffer(name)
                if bound.is_inference() or bound.device != device:
                    setattr(self, name, row.to(device, bound.dtype, copy=True))
                else:  # in place, since a CUDA graph may hold its address
                    bound.data.copy_(row)

    def _ends(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Which bounds are finite, their values or else 0, and the interval's width or else 1."""
        dtype = shapes.wide(x.dtype)
        has_low, has_high = self.low.isfinite(), self.high.isfinite()
        low, high = self.low.where(has_low, 0).to(dtype), self.high.where(has_high, 0).to(dtype)
        return has_low, has_high, low, high, (high - low).where(has_low & has_high, 1)


def _range(low: float, high: float) -> constraints.Constraint:
    if high == math.inf:
        return constraints.real if low == -math.inf else constraints.greater_than_eq(low)
    return constraints.less_than(high) if low == -math.inf else constraints.interval(low, high)
