"""Maximum likelihood on samples."""

import functools
import math
from numbers import Real

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fastflow import shapes
from fastflow.flows.flow import Flow
from fastflow.inputs import Data
from fastflow.training import ranks
from fastflow.training.graph import is_replayable
from fastflow.training.history import History
from fastflow.training.loader import from_loader
from fastflow.training.loop import Plan, session, train
from fastflow.training.source import Source
from fastflow.training.table import from_table

INTERVAL = (25, 200)
"""A check follows each epoch, but never sooner or later than after this many steps."""
MAX_NORM = 5.0
PATIENCE = 4
TOLERANCE = 1e-3
"""The least gain that counts, in nats, times the root of the number of elements in a sample."""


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
    """Fit a flow to samples by maximum likelihood.

    A ready-made flow that is still the identity first standardises the data and the context. The
    fit ends when the validation loss stops falling, and leaves the flow in evaluation mode with
    its best weights, also after Ctrl-C or a loss that is not finite.

    Args:
        data: One sample a row, as a tensor, a NumPy array or a DataFrame. Or a DataLoader, whose
            batches are x, or (x, context).
        context: One context for each row.
        weights: One finite, non-negative weight for each row. Only their ratios matter.
        validation: The share of rows to hold out, up to 20,000 of them. With 0, all epochs run.
        epochs: The most passes over the data.
        batch_size: The most rows in a step, over all ranks. The default grows with the data.
        lr: The highest learning rate.
        weight_decay: AdamW's. The default is strong for few rows and fades for many.
        graph: Whether to replay the step as a CUDA graph, if the flow is on CUDA. Python code in
            the flow then stops running after the first few steps, so the default is to do it only
            where all of that code is fastflow's.
        progress: Whether to show a progress bar.

    Raises:
        FloatingPointError: If the loss or its gradient stops being finite.
    """
    epochs = shapes.as_size(epochs, "epochs")
    if batch_size is not None:
        batch_size = shapes.as_size(batch_size, "batch_size")
    if not isinstance(validation, Real):
        raise TypeError(f"Expected a share of rows as validation; got {type(validation).__name__}.")
    if not 0 <= validation < 1:
        raise ValueError(f"Expected a validation share from 0 to below 1; got {validation}.")
    if isinstance(data, Dataset):
        raise TypeError(f"Expected a table or a DataLoader; got a bare {type(data).__name__}.")
    if weight_decay is not None and not 0 <= weight_decay < math.inf:
        raise ValueError(f"Expected a finite, non-negative weight_decay; got {weight_decay}.")
    with session(flow, lr) as seed:
        if isinstance(data, DataLoader):
            _refuse_beside_loader(context=context, weights=weights, batch_size=batch_size)
            source = from_loader(flow, data, validation, seed, progress)
        else:
            source = from_table(flow, data, context, weights, validation, epochs, batch_size, seed)
        root = math.sqrt(math.prod(flow.shape))
        if weight_decay is None:
            # Like a prior, it counts once an epoch; and wide events overfit sooner.
            weight_decay = min(2 * root * source.batch_size / source.effective_rows, 2)
        plan = Plan(
            steps=epochs * source.steps,
            interval=min(max(source.steps, INTERVAL[0]), INTERVAL[1]),
            lr=lr,
            weight_decay=weight_decay,
            max_norm=MAX_NORM,
            graph=is_replayable(flow) if graph is None else graph,
            progress=progress,
            patience=PATIENCE,
            tolerance=TOLERANCE * root,
            grace=source.blurred,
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


def _refuse_beside_loader(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"Expected no {name}= beside a DataLoader; got one. The loader sets the batch "
                "size, yields (x, context), and takes weights as a WeightedRandomSampler."
            )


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
