"""The integral Z of a target p, by importance sampling from a fitted flow q.

Reverse KL leaves q with lighter tails than p. Its own samples then miss mass, and nothing in their
weights shows it. So the samples come from a wider mixture m, and Z is Σ p/m over Σ q/m, which is
still exact for a perfect flow.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from fastflow import shapes
from fastflow.flows.base import StandardNormal
from fastflow.flows.flow import Flow
from fastflow.training import ranks
from fastflow.training.target import Target

SAMPLES = 20_000
OUTLIERS = 0.3
"""In a sample of the mixture's base, this many elements on average come from a heavy tail."""
TAIL_SCALE = 3.0
"""That tail is Student's t with two degrees of freedom, at this scale."""
NEAR = 5.0
"""The flow has trained on points whose base elements are all smaller than this."""
MAX_ERROR = 0.5
"""A larger error of log Z means that a handful of points carry all of the weight."""


class Evidence:
    """Draws from a flow without gradients, ``rows`` points at a time on each rank."""

    def __init__(self, flow: Flow, target: Target, rows: int) -> None:
        self.flow, self.target, self.rows = flow, target, rows

    def loss(self, samples: int) -> float:
        """KL(q‖p) − log Z."""
        return -self._pool(self._own, samples)[0].mean().item()

    def estimates(self) -> tuple[float, float, float]:
        """log Z, its standard error, and the effective share of the flow's own samples."""
        own = self._pool(self._own, SAMPLES)
        ess = 1 / (own.shape[1] * own[0].softmax(0).square().sum().item())
        log_z, error = _log_ratio(self._pool(self._wide, SAMPLES))
        if not error < MAX_ERROR:
            log_z, error = _log_ratio(own)
            warnings.warn(
                "log_z comes from the flow's own samples, and may be off by more than its error: "
                "in a wider search, a few points outweigh all others. Either the flow misses "
                "mass, or log_density is wrong far from it.",
                stacklevel=3,
            )
        return log_z, error, ess

    @torch.no_grad()
    def _pool(self, draw: Callable[[], Tensor], samples: int) -> Tensor:
        """A row of log p/m and one of log q/m, over about this many samples from all ranks."""
        batches = math.ceil(samples / (self.rows * ranks.size()))
        own = torch.cat([draw() for _ in range(batches)], 1)
        return torch.cat(ranks.gather(own.cpu().double()), 1)

    def _own(self) -> Tensor:
        x, log_q = self.flow.rsample_and_log_prob(self.rows)
        return torch.stack([self.target(x) - log_q, torch.zeros_like(log_q)])

    def _wide(self) -> Tensor:
        flow, base = self.flow, self.flow.base
        if type(base) is not StandardNormal:
            return self._own()
        u = base.draw((self.rows,), flow.anchor, differentiable=False)
        share = OUTLIERS / math.prod(flow.shape)
        pick, level = torch.rand((2, *u.shape), dtype=torch.float32, device=u.device)
        # The square of this divisor is χ² with two degrees of freedom, over two.
        u = torch.where(pick < share, TAIL_SCALE * u / (-level.log()).sqrt(), u).to(u.dtype)
        log_base = base.log_prob(u)
        try:
            x, logdet = flow.transform(u)
            log_weight = self.target(x) + logdet
            mismatch = flow.transform.inverse(x)[1] + logdet  # type: ignore[operator]
        except (ValueError, RuntimeError):  # such as torch.distributions' checks of arguments
            return self._own()
        # Far out, the flow or the target may overflow. Such points count for neither.
        sound = (mismatch.abs() < 1) & (log_weight < math.inf)
        sound |= u.flatten(1).abs().amax(1) < NEAR
        return (torch.stack([log_weight, log_base]) - _log_mixture(u, share))[:, sound]


def _log_mixture(u: Tensor, share: float) -> Tensor:
    squares = u.flatten(1).to(shapes.wide(u.dtype)).square()
    normal = math.log((1 - share) / math.sqrt(2 * math.pi)) - squares / 2
    tail = math.log(share / TAIL_SCALE) - 1.5 * (2 + squares / TAIL_SCALE**2).log()
    return torch.logaddexp(normal, tail).sum(1)


def _log_ratio(log_weights: Tensor) -> tuple[float, float]:
    """The log of the first row's sum over the second's, and its standard error."""
    (p, q), (p_shares, q_shares) = log_weights.logsumexp(1), log_weights.softmax(1)
    return (p - q).item(), (p_shares - q_shares).norm().item()
