"""Batches from data that is held in memory."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastflow import inputs
from fastflow.flows.flow import Flow
from fastflow.inputs import Data
from fastflow.training import ranks
from fastflow.training.blur import BLURRED_ROWS, BLURRED_STEPS, Blur
from fastflow.training.rows import Rows
from fastflow.training.source import Source, most_held
from fastflow.training.step import Batch
from fastflow.training.survey import Survey, check_count

MIN_EFFECTIVE_ROWS = 5


def from_table(
    flow: Flow,
    data: Data,
    context: Data | None,
    weights: Data | None,
    validation: float,
    epochs: int,
    batch_size: int | None,
    seed: int,
) -> Source:
    """Check and split a table that every rank holds whole, and standardise a new flow on it."""
    rows = Rows.read(flow, data, context)
    weight = _read_weights(weights, len(rows.x))
    survey = Survey(flow, data, context)
    for block in rows.blocks():
        survey.check(rows.take(block), block.start)
        counted = weight[block] > 0
        survey.add(rows.take(block).take(counted), weight[block][counted])
    check_count(survey.rows, "of data" if weights is None else "with a positive weight")
    if (worth := _effective_rows(weight)) < MIN_EFFECTIVE_ROWS:
        raise ValueError(
            f"Expected weights that are worth at least {MIN_EFFECTIVE_ROWS} equal rows; got "
            f"{worth:.3g}, with the largest in row {weight.argmax()}."
        )
    _check_same_on_all_ranks(survey)

    generator = torch.Generator().manual_seed(seed)
    order = _shuffle(weight.nonzero()[:, 0], generator)
    count = min(math.ceil(validation * len(order)), most_held(rows), len(order) - ranks.size())
    held, used = order[:count][ranks.rank() :: ranks.size()], order[count:]
    batch_size = batch_size or _batch_size(len(used), math.prod(flow.shape))
    steps = min(math.ceil(len(used) / batch_size), len(used) // ranks.size())

    rows = rows.stored(flow.anchor)
    first = rows.take(used[: max(batch_size, 256)]).like(flow.anchor)
    new, blur = survey.finish(first), None
    if new and count and context is None and len(flow.shape) == 1 and len(used) < BLURRED_ROWS:
        fade = min(BLURRED_STEPS, epochs * steps // 4)
        blur = Blur(survey.scaling, rows.x[used].to(flow.anchor), weight[used], fade)
    indices = _indices(rows, used, None if weights is None else weight[used], steps, generator)
    return Source(
        batches=_batches(flow, rows, indices, blur, generator),
        first=first,
        steps=steps,
        batch_size=batch_size,
        effective_rows=_effective_rows(weight[used]),
        held=rows.take(held).like(flow.anchor) if count else None,
        held_weights=weight[held],
        blurred=blur.steps if blur else 0,
    )


def _effective_rows(weights: Tensor) -> float:
    return ((weights / weights.sum()).square().sum() ** -1).item()


def _batch_size(rows: int, elements: int) -> int:
    """A power of two near 4·√rows, which is 128 for 1,000 rows, but less for large events."""
    size = min(4 * math.sqrt(rows), 2048, max(2**17 / elements, 8))
    return 2 ** round(math.log2(size))


def _batches(
    flow: Flow, rows: Rows, indices: Iterator[Tensor], blur: Blur | None, generator: torch.Generator
) -> Iterator[Batch]:
    """This rank's part of each batch. It is cut last, so that the noise is that of one process."""
    for done, index in enumerate(indices):
        x, context = rows.take(index).like(flow.anchor)
        batch = Rows(blur(x, done, generator) if blur else x, context)
        own = batch.take(slice(ranks.rank(), None, ranks.size()))
        yield *own, len(own.x) * ranks.size() / len(x)


def _indices(
    rows: Rows, used: Tensor, weights: Tensor | None, steps: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Epochs without end, each cut into batches whose sizes differ by at most one."""
    while True:
        epoch = used if weights is None else used[_resample(weights, generator)]
        order = _shuffle(epoch, generator).to(rows.x.device, non_blocking=True)
        yield from order.tensor_split(steps)


def _resample(weights: Tensor, generator: torch.Generator) -> Tensor:
    """As many rows as there are, each as often as its weight says, rounded up or down at random.

    Weighting the loss instead would give rare, huge gradients, which clipping would then bias.
    """
    count, edges = len(weights), weights.cumsum(0)
    offset = torch.rand((), generator=generator, dtype=edges.dtype, device="cpu")
    points = torch.arange(count, dtype=edges.dtype, device="cpu") + offset
    return torch.searchsorted(edges[:-1], points * (edges[-1] / count), right=True)


def _shuffle(index: Tensor, generator: torch.Generator) -> Tensor:
    return index[torch.randperm(len(index), generator=generator, device="cpu")]


def _read_weights(weights: Data | None, rows: int) -> Tensor:
    """Float64 weights on the CPU, the largest of which is 1."""
    if weights is None:
        return torch.ones(rows, dtype=torch.float64, device="cpu")
    values = inputs.as_tensor(weights, "the weights").detach().cpu().double()
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"Expected weights of shape ({rows},); got {tuple(values.shape)}.")
    values = values.flatten()
    for (row,) in (~values.isfinite() | (values < 0)).nonzero()[:1].tolist():
        raise ValueError(f"Expected finite, non-negative weights; got {values[row]} in row {row}.")
    return values / values.max() if values.any() else values


def _check_same_on_all_ranks(survey: Survey) -> None:
    means = torch.cat([moments.mean.flatten() for moments in survey.moments.values()])
    (rows, first), *others = ranks.gather((survey.rows, means))
    if not all(count == rows and torch.allclose(mean, first) for count, mean in others):
        raise ValueError(
            "Expected the same table on every rank, as fit shares it out; got different ones. "
            "Seed all ranks alike while making it, or pass a DataLoader."
        )
