"""Maximum likelihood on samples."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastflow import shapes
from fastflow.flows.flow import Flow
from fastflow.inputs import Data
from fastflow.training import ranks
from fastflow.training.graph import is_replayable
from fastflow.training.history import History
from fastflow.training.loop import Plan, session, train
from fastflow.training.source import Source
from fastflow.training.table import from_table

DECAY = 10.0
PATIENCE = 4
TOLERANCE = 1e-3
INTERVAL = (25, 200)


def fit(
    flow: Flow,
    data: Data | DataLoader,
    context: Data | None = None,
    *,
    weights: Data | None = None,
    validation: float = 0.1,
    epochs: int = 1000,
    batch_size: int | None = None,
    lr: float = 3e-3,
    weight_decay: float | None = None,
    graph: bool | None = None,
    progress: bool = True,
) -> History:
    """Fit a flow to samples by maximum likelihood, and leave it with its best weights."""
    (epochs,) = shapes.as_shape(epochs, "epochs")
    if batch_size is not None:
        (batch_size,) = shapes.as_shape(batch_size, "batch_size")
    if not 0 <= validation < 1:
        raise ValueError(f"Expected a validation share from 0 to below 1; got {validation}.")
    with session(flow, lr) as seed:
        source = from_table(flow, data, context, weights, validation, batch_size, seed)
        if weight_decay is None:
            weight_decay = min(1.0, DECAY * source.batch_size / source.effective_rows)
        plan = Plan(
            steps=epochs * source.steps,
            interval=min(max(source.steps, INTERVAL[0]), INTERVAL[1]),
            lr=lr,
            weight_decay=weight_decay,
            graph=is_replayable(flow) if graph is None else graph,
            progress=progress,
            patience=PATIENCE,
            tolerance=TOLERANCE * math.sqrt(math.prod(flow.shape)),
        )
        validate = None if source.held is None else functools.partial(_validate, flow, source)
        return train(flow, Likelihood(flow), source.first, source.batches, validate, plan)


class Likelihood(nn.Module):
    """The mean negative log-likelihood, times a factor for ranks with unequal parts of a batch."""

    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, x: Tensor, context: Tensor | None, factor: float = 1.0) -> Tensor:
        return self.flow(x, context).sum() * (-factor / len(x))


def _validate(flow: Flow, source: Source) -> float:
    """The weighted mean negative log-likelihood of the held-out rows of all ranks."""
    held, weights = source.held, source.held_weights
    assert held is not None
    # Without gradients, several training batches fit in the memory of one.
    size = 4 * source.batch_size
    parts = [flow(*held.take(slice(at, at + size))) for at in range(0, len(weights), size)]
    total = (torch.cat(parts).cpu().double() @ weights).item() if parts else 0.0
    totals, counts = zip(*ranks.gather((total, weights.sum().item())), strict=True)
    return -sum(totals) / sum(counts)
