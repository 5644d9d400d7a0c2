"""Exact sampling, with a flow as the proposal."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastflow import inputs, shapes
from fastflow.flows.flow import Flow
from fastflow.flows.modes import evaluating
from fastflow.inputs import Data

BATCH_ELEMENTS, BATCH_ROWS = 2**18, 2**12
"""The most in one batch of proposals. A likelihood's memory grows with its rows times its data."""


@torch.no_grad()
def metropolis(
    flow: Flow,
    log_density: Callable[[Tensor], Tensor],
    n: int,
    *,
    context: Data | None = None,
    burn_in: int = 1000,
) -> tuple[Tensor, float]:
    """Run an independence sampler, whose averages converge wherever the flow covers the target.

    Each step draws x' from the flow's density q, and moves there from x with probability
    min(1, w(x')/w(x)), where w = exp(log_density)/q. Otherwise it repeats x. The samples are
    therefore correlated, and their error bars must allow for that.

    Args:
        flow: The proposal. It runs in evaluation mode.
        log_density: The target up to a constant, from (rows, *event) to (rows,). It may be −inf.
        n: The number of samples.
        context: One context, for a conditional flow.
        burn_in: The number of steps to discard first.

    Returns:
        The chain, of shape (n, *event), and the share of its steps that moved.
    """
    if not isinstance(flow, Flow):
        raise TypeError(f"Expected a Flow; got {type(flow).__name__}.")
    n, burn_in = shapes.as_size(n, "n"), shapes.as_size(burn_in, "burn_in", minimum=0)
    if batch := flow.distribution(context).batch_shape:
        raise ValueError(f"Expected a single context; got a batch of shape {tuple(batch)}.")
    rows = min(max(1, BATCH_ELEMENTS // math.prod(flow.shape)), BATCH_ROWS)
    samples = flow.anchor.new_empty((n, *flow.shape))
    state, log_weight, accepted = flow.anchor.new_zeros((1, *flow.shape)), -math.inf, 0

    with evaluating(flow):  # with dropout or batch statistics, q would not be one fixed density
        start = -1 - burn_in  # the first proposal is where the chain starts
        while start < n:
            count = min(rows, n - start if start >= 0 else -start)
            proposals, log_q = flow.rsample_and_log_prob(count, context)
            candidates = torch.cat([state, proposals])  # a copy, which log_density cannot change
            held, log_weight = _walk(log_weight, _log_weights(log_density(proposals), log_q))
            state = candidates[held[-1], None]
            if start >= 0:
                samples[start : start + count] = candidates[held]
                accepted += len(set(held) - {0})
            start += count
            if start == 0 and log_weight == -math.inf:
                raise ValueError(
                    f"Expected a flow that covers the target; got {burn_in + 1} proposals with a "
                    "log_density of -inf. Fit the flow first, or raise burn_in."
                )
    return samples, accepted / n


def _walk(current: float, log_weights: Tensor) -> tuple[list[int], float]:
    """The candidate held after each step, where 0 is the state before; and the last log-weight."""
    thresholds = log_weights + torch.empty_like(log_weights).exponential_()  # log(w'/uniform)
    held, index = [], 0
    steps = zip(log_weights.tolist(), thresholds.tolist(), strict=True)
    for step, (proposed, threshold) in enumerate(steps, 1):
        if threshold > current:
            index, current = step, proposed
        held.append(index)
    return held, current


def _log_weights(values: Data, log_q: Tensor) -> Tensor:
    log_p = inputs.as_tensor(values, "log_density's result")
    if log_p.shape != log_q.shape:
        raise ValueError(
            f"Expected log_density to return shape {tuple(log_q.shape)}, one value for each row; "
            f"got {tuple(log_p.shape)}."
        )
    log_p, log_q = log_p.cpu().double(), log_q.cpu().double()
    if not log_q.isfinite().all():
        raise ValueError(
            f"Expected a flow with finite densities; got {log_q[~log_q.isfinite()][0]}."
        )
    if not (log_p < math.inf).all():
        raise ValueError(f"Expected log_density to be finite or -inf; got {log_p.max()}.")
    return log_p - log_q
