"""Large batches in blocks of rows, each of which goes through all the layers before the next.

Working memory then does not grow with the batch. This is only for our own unhooked layers: a user's
may mix rows, as BatchNorm does, or count its calls.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastflow import backend
from fastflow.flows.conditioned import Conditioned
from fastflow.flows.own import is_own
from fastflow.layers.interface import apply
from fastflow.shapes import Shape

# The fewest sites in a block, and the elements to aim at in its widest tensor. A site is a row of
# features, or one pixel of an image. A GPU needs far more of them to be kept busy.
CPU_BLOCK = 2**12, 2**22
GPU_BLOCK = 2**16, 2**26

# glibc hands freed memory back to the system beyond twice the largest allocation freed so far.
# Each layer would then fault its pages in again, which can double its time. This raises that mark.
bytes(30 * 2**20)

Finish = Callable[[Tensor, Tensor], Sequence[Tensor]]


def run(
    transform: Any,
    x: Tensor,
    context: Tensor | None,
    event_ndims: tuple[int, int],
    inverse: bool,
    finish: Finish,
    overwrite: bool = False,
) -> Sequence[Tensor]:
    """Return ``finish(output, logdet)`` of a transform, computed in blocks where that is safe.

    Args:
        transform: The layers.
        x: The input, of shape (*batch, *event).
        context: None, or a tensor whose batch shape broadcasts to that of ``x``.
        event_ndims: The number of event dimensions of ``x`` and of the context.
        inverse: Whether to apply the transform's inverse.
        finish: Makes the results of a block, row by row.
        overwrite: Whether the first result may take the memory of ``x``.
    """
    event_ndim, context_ndim = event_ndims
    batch = x.shape[: x.ndim - event_ndim]
    rows = block_rows(transform, x, batch)
    if rows is None:
        return finish(*apply(transform, x, context, inverse))

    step = transform.inverse if inverse else transform
    if context is not None:
        batch_ndim = context.ndim - context_ndim
        if _embeds(transform):
            context, step = transform.encode(context), partial(transform.run, inverse=inverse)
        context = context.expand(*batch, *context.shape[batch_ndim:])
    results: list[Tensor] = []
    for index in _indices(batch, rows):
        block = x[index]
        parts = finish(*step(block, None if context is None else context[index]))
        if not results:
            split = block.ndim - event_ndim
            reuse = overwrite and (parts[0].shape, parts[0].dtype) == (block.shape, block.dtype)
            results = [x] if reuse else []
            results += [p.new_empty((*batch, *p.shape[split:])) for p in parts[len(results) :]]
        for result, part in zip(results, parts, strict=True):
            result[index] = part
    return results


def block_rows(transform: nn.Module, x: Tensor, batch: Shape) -> int | None:
    """The most rows that a block may have, or None if all must go at once."""
    if torch.is_grad_enabled() or not backend.is_plain(x):
        return None
    fewest, elements = CPU_BLOCK if x.is_cpu else GPU_BLOCK
    rows, event = math.prod(batch), x.shape[len(batch) :]
    sites = math.prod(event[1:])
    if rows * sites <= fewest:
        return None
    layers: Any = transform.layers if _embeds(transform) else transform
    width = max((*event[:1], *map(_width, backend.modules(layers))))
    most = max(max(fewest, elements // width) // sites, 1)
    return most if rows > most and is_own(layers) else None


def _embeds(transform: nn.Module) -> bool:
    """Whether this starts with an embedding, which is a user's and so runs once on all rows."""
    return (
        type(transform) is Conditioned
        and transform.embedding is not None
        and backend.is_unhooked(transform)
    )


def _width(module: nn.Module) -> int:
    """The elements per site of a module's input or output, whichever is wider."""
    if isinstance(module, nn.Linear):
        return max(module.in_features, module.out_features)
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return max(module.in_channels, module.out_channels)
    return 1


def _indices(batch: Shape, rows: int) -> Iterator[tuple[int | slice, ...]]:
    """Cut a batch into even blocks. Flattening it first would copy a tensor that is broadcast."""
    size, inner = batch[0], math.prod(batch[1:])
    if inner > rows:
        for i in range(size):
            yield from ((i, *rest) for rest in _indices(batch[1:], rows))
    else:
        count = math.ceil(size / (rows // inner))
        for i in range(count):
            yield (slice(size * i // count, size * (i + 1) // count),)
