"""Reverse Kullback–Leibler divergence from an unnormalised density."""

import math

import torch
from torch import Tensor, nn

from fastflow import shapes
from fastflow.flows.flow import Flow
from fastflow.training import ranks
from fastflow.training.evidence import Evidence
from fastflow.training.history import DensityHistory
from fastflow.training.loop import Plan, session, train
from fastflow.training.scaling import Scaling
from fastflow.training.target import LogDensity, Target

FIRST_POWER = 0.02
"""Annealing raises the density to a power that grows from this to 1 over half of the steps."""
ANNEALED_WIDTHS = (3, 20)
"""Annealing starts from a region of about this many standard deviations of one mode."""
MAX_NORM = 1000.0
"""High, since it is the rare, steep samples between two modes that keep their weights right."""
VALIDATION_SAMPLES = 2048


def fit_density(
    flow: Flow,
    log_density: LogDensity,
    *,
    steps: int = 2000,
    batch_size: int = 256,
    lr: float = 2e-3,
    anneal: bool = True,
    graph: bool = False,
    progress: bool = True,
) -> DensityHistory:
    """Fit a flow to a density that is known up to a constant, and estimate that constant.

    It lowers the reverse KL divergence on the flow's own samples, and leaves the flow in
    evaluation mode with its best weights, also after Ctrl-C or a loss that is not finite.

    Args:
        log_density: Maps a tensor of shape (rows, *event) to one of shape (rows,), differentiably.
        steps: The number of steps.
        batch_size: The samples in a step, over all ranks.
        lr: The highest learning rate.
        anneal: Whether to start from a flattened density, which finds separated modes. Turn it
            off to refine a flow that has found them.
        graph: Whether to replay the step as a CUDA graph, if the flow is on CUDA. Python code in
            ``log_density`` and in the flow then stops running after the first few steps.
        progress: Whether to show a progress bar.

    Returns:
        The losses, an estimate of log Z with its error, and the effective sample size.

    Raises:
        FloatingPointError: If the loss or its gradient stops being finite.
    """
    steps = shapes.as_size(steps, "steps")
    batch_size = shapes.as_size(batch_size, "batch_size")
    with session(flow, lr):
        if flow.context_shape is not None:
            raise ValueError(f"Expected a flow without context; got one of {flow.context_shape}.")
        scaling = Scaling(flow)
        target = Target(log_density, scaling, ANNEALED_WIDTHS if anneal else (1, 1))
        if scaling.data is not None and scaling.is_new(None):
            scaling.data.set(target.centre, target.width)

        rows = math.ceil(batch_size / ranks.size())
        evidence = Evidence(flow, target, rows)
        powers = torch.ones(steps, device=flow.anchor.device)
        if anneal:
            powers[: steps // 2] = torch.logspace(math.log10(FIRST_POWER), 0, steps // 2)
        history = train(
            flow,
            ReverseKL(flow, target, rows),
            first=(powers[0],),
            batches=((powers[done],) for done in range(steps)),
            validate=lambda: evidence.loss(VALIDATION_SAMPLES),
            plan=Plan(
                steps, 100, lr, weight_decay=0.0, max_norm=MAX_NORM, graph=graph, progress=progress
            ),
        )
        flow.eval()
        log_z, error, ess = evidence.estimates()
    return DensityHistory(**vars(history), log_z=log_z, log_z_error=error, ess=ess)


class ReverseKL(nn.Module):
    """The mean of log q − power · log p over fresh samples. At a power of 1, KL(q‖p) − log Z."""

    def __init__(self, flow: Flow, target: Target, rows: int) -> None:
        super().__init__()
        self.flow, self.target, self.rows = flow, target, rows

    def forward(self, power: Tensor) -> Tensor:
        x, log_q = self.flow.rsample_and_log_prob(self.rows)
        return (log_q - power * self.target(x) + (1 - power) * self.target.fence(x)).mean()
