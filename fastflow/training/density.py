"""Reverse Kullback–Leibler divergence from an unnormalised density."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastflow import shapes
from fastflow.flows.flow import Flow
from fastflow.training import ranks
from fastflow.training.history import DensityHistory
from fastflow.training.loop import Plan, session, train

LogDensity = Callable[[Tensor], Tensor]

FIRST_POWER = 0.02


def fit_density(
    flow: Flow,
    log_density: LogDensity,
    *,
    steps: int = 2000,
    batch_size: int = 256,
    lr: float = 3e-3,
    anneal: bool = True,
    graph: bool = False,
    progress: bool = True,
) -> DensityHistory:
    """Fit a flow to a density that is known up to a constant, and estimate that constant."""
    (steps,) = shapes.as_shape(steps, "steps")
    (batch_size,) = shapes.as_shape(batch_size, "batch_size")
    with session(flow, lr):
        rows = math.ceil(batch_size / ranks.size())
        objective = ReverseKL(flow, log_density, rows)
        powers = torch.ones(steps, device=flow.anchor.device)
        if anneal:
            powers[: steps // 2] = torch.logspace(math.log10(FIRST_POWER), 0, steps // 2)
        history = train(
            flow,
            objective,
            (powers[0],),
            ((powers[done],) for done in range(steps)),
            lambda: -objective.log_weights(8).mean().item(),
            Plan(steps, 100, lr, weight_decay=0.0, graph=graph, progress=progress),
        )
        flow.eval()
        log_weights = objective.log_weights(math.ceil(20_000 / batch_size))
    count = len(log_weights)
    ess = 1 / (count * log_weights.softmax(0).square().sum().item())
    return DensityHistory(
        **vars(history),
        log_z=log_weights.logsumexp(0).item() - math.log(count),
        log_z_error=math.sqrt(max(1 / ess - 1, 0) / (count - 1)),
        ess=ess,
    )


class ReverseKL(nn.Module):
    def __init__(self, flow: Flow, log_density: LogDensity, rows: int) -> None:
        super().__init__()
        self.flow, self.rows = flow, rows
        self.log_density = lambda x: log_density(x)

    def forward(self, power: Tensor) -> Tensor:
        x, log_q = self.flow.rsample_and_log_prob(self.rows)
        return (log_q - power * self.log_density(x)).mean()

    @torch.no_grad()
    def log_weights(self, batches: int) -> Tensor:
        draws = (self.flow.rsample_and_log_prob(self.rows) for _ in range(batches))
        own = torch.cat([self.log_density(x) - log_q for x, log_q in draws])
        return torch.cat(ranks.gather(own.cpu().double()))
