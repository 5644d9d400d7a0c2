"""A user's unnormalised density, and a first idea of where its mass lies."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastflow import shapes
from fastflow.training import ranks
from fastflow.training.rows import Columns
from fastflow.training.scaling import Scaling

LogDensity = Callable[[Tensor], Tensor]

SAMPLES = 64
ITERATIONS = 120
FENCE = 10.0
"""The width of the fence, in widths of the region."""
BOUNDED_FENCE = 3.0
"""Its most width inside bounds, where a unit is a factor of e, and a wide one would overflow."""


class Target:
    """A checked log-density, with the region in which a flow should start to look.

    The region is given in the coordinates inside any bounds. It is the standard normal's wherever
    that suits the target, since the one mode that is looked at may have others around it.

    Args:
        widths: The least and the most width of the region, in standard deviations of that mode.

    Attributes:
        centre, width: The region, element by element.
    """

    def __init__(self, log_density: LogDensity, scaling: Scaling, widths: tuple[int, int]) -> None:
        if not callable(log_density):
            raise TypeError(f"Expected a callable log_density; got {type(log_density).__name__}.")
        self.log_density, self.scaling = log_density, scaling
        mean, spread = ranks.from_first([value.cpu() for value in self._fit_gaussian()])
        width = torch.ones_like(spread).clamp(spread * widths[0], spread * widths[1])
        fence, outward = FENCE * width, torch.zeros_like(width)
        if (bounds := scaling.bounds) is not None:
            has_low, has_high = bounds.low.isfinite().cpu(), bounds.high.isfinite().cpu()
            bounded, outward = has_low | has_high, has_low.to(width) - has_high.to(width)
            width = width.minimum(spread.clamp(min=1)).where(bounded, width)
            fence = fence.clamp(max=BOUNDED_FENCE).where(bounded, fence)
        centre = mean.where(mean.abs() > 3 * width, 0)
        anchor = scaling.flow.anchor
        self.centre, self.width, self.fence_width, self.outward = (
            value.to(anchor.device) for value in (centre, width, fence, outward)
        )

        noise = torch.randn((256, *mean.shape), dtype=mean.dtype, device="cpu")
        Columns("the target").warn_if_coarse(
            self._bounded(torch.addcmul(mean, noise, spread))[0],
            f"{anchor.dtype} cannot resolve it: use flow.double(), or tighter bounds.",
        )

    def __call__(self, x: Tensor) -> Tensor:
        log_p = self.log_density(x)
        if not isinstance(log_p, Tensor) or log_p.shape != x.shape[:1]:
            got = tuple(log_p.shape) if isinstance(log_p, Tensor) else type(log_p).__name__
            raise ValueError(
                f"Expected log_density to return a tensor of shape ({len(x)},) for points of "
                f"shape {tuple(x.shape)}; got {got}."
            )
        return log_p

    def fence(self, x: Tensor) -> Tensor:
        """The energy of a wide Gaussian around the region, which fades during annealing.

        Without it, a low power of a density with heavy tails would have no finite integral.
        """
        offset = self.scaling.unbounded(x) - self.centre
        # Away from a single bound, volume grows exponentially. This cancels it past the fence.
        beyond = (self.outward * offset - self.fence_width).relu()
        return ((offset / self.fence_width).square() / 2 + beyond).flatten(1).sum(1)

    def _bounded(self, u: Tensor) -> tuple[Tensor, Tensor | float]:
        u, bounds = u.to(self.scaling.flow.anchor), self.scaling.bounds
        return (u, 0.0) if bounds is None else bounds(u)

    def _fit_gaussian(self) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of independent normals that fit one mode.

        Rprop's steps grow and shrink geometrically, so it needs no idea of the scale.
        """
        flow = self.scaling.flow
        dtype = shapes.wide(flow.anchor.dtype)
        half = flow.anchor.new_empty((SAMPLES // 2, *flow.shape), dtype=dtype).normal_()
        noise = torch.cat([half, -half])
        mean, log_spread = (torch.zeros_like(half[0], requires_grad=True) for _ in range(2))
        optimizer = torch.optim.Rprop([log_spread], lr=0.1, step_sizes=(0, 1))
        optimizer.add_param_group({"params": [mean], "step_sizes": (0, math.inf)})
        best, found = math.inf, (torch.zeros_like(mean), torch.ones_like(mean))
        for iteration in range(ITERATIONS):
            spread = log_spread.exp()
            x, logdet = self._bounded(torch.addcmul(mean, noise, spread))
            log_p = self(x)
            if iteration == 0:
                _check_gradient(log_p, x)
            loss = -(log_p + logdet).mean() - log_spread.sum()
            if not loss.isfinite():
                break
            if loss.item() < best:
                best, found = loss.item(), (mean.detach().clone(), spread.detach())
            mean.grad, log_spread.grad = torch.autograd.grad(loss, [mean, log_spread])
            optimizer.step()
        return found


def _check_gradient(log_p: Tensor, x: Tensor) -> None:
    if not log_p.requires_grad or (
        torch.autograd.grad(log_p.sum(), x, retain_graph=True, allow_unused=True)[0] is None
    ):
        raise ValueError(
            "Expected log_density to be differentiable in its argument; got a result without a "
            "gradient. Write it in torch operations, without NumPy, detach() or no_grad()."
        )
