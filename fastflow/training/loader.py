"""Batches from a DataLoader, whose data need not fit in memory."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm.auto import tqdm

from fastflow.flows.flow import Flow
from fastflow.training import ranks
from fastflow.training.rows import Rows
from fastflow.training.source import Source, most_held
from fastflow.training.step import Batch
from fastflow.training.survey import Survey, check_count


def from_loader(
    flow: Flow, loader: DataLoader, validation: float, seed: int, progress: bool
) -> Source:
    """Read this rank's loader once, to check it, split it and standardise a new flow on it.

    Every row has a random-looking key that is the same in each epoch. The rows with the lowest
    keys are kept in memory for validation, and left out whenever they come again.
    """
    survey, lowest, largest = Survey(flow), _Lowest(), 0
    quiet = not progress or ranks.rank() > 0
    for rows, keys in tqdm(_epoch(flow, loader, 0, seed), "reading", disable=quiet, leave=False):
        survey.check(rows, survey.rows)
        survey.add(rows)
        lowest.add(rows, keys)
        largest = max(largest, len(keys))
    own = survey.rows
    check_count(own, "from the DataLoader")
    survey.merge_ranks()

    pool, keys = lowest.trim()
    count = min(math.ceil(validation * own), len(keys) - 1)
    limit = min(ranks.gather(int(keys[count]) if count else _LOWEST_KEY))
    held = pool.take(keys < limit).like(flow.anchor)
    first = pool.take(slice(-max(largest, 256), None)).like(flow.anchor)
    survey.finish(first)

    own -= len(held.x)
    size = min(largest, own)
    counts, sizes = zip(*ranks.gather((own, size)), strict=True)
    factor = own * ranks.size() / sum(counts)
    return Source(
        batches=_batches(flow, loader, seed, limit, size, factor),
        first=first,
        steps=math.ceil(sum(counts) / sum(sizes)),
        batch_size=sum(sizes),
        effective_rows=sum(counts),
        held=held if sum(counts) < survey.rows else None,
        held_weights=torch.ones(len(held.x), dtype=torch.float64, device="cpu"),
    )


_LOWEST_KEY = torch.iinfo(torch.int64).min


class _Lowest:
    """The rows with the lowest keys so far, in bounded memory."""

    def __init__(self) -> None:
        self.parts: list[tuple[Rows, Tensor]] = []
        self.count = 0

    def add(self, rows: Rows, keys: Tensor) -> None:
        self.parts.append((rows.take(torch.arange(len(keys), device="cpu")), keys))  # a copy
        self.count += len(keys)
        if self.count > 2 * most_held(rows):
            self.trim()

    def trim(self) -> tuple[Rows, Tensor]:
        """Drop all but the lowest, and return those in order."""
        parts, keys = zip(*self.parts, strict=True)
        kept, order = (values[: most_held(parts[0])] for values in torch.cat(keys).sort())
        self.parts, self.count = [(Rows.join(parts).take(order), kept)], len(kept)
        return self.parts[0]


def _batches(
    flow: Flow, loader: DataLoader, seed: int, limit: int, size: int, factor: float
) -> Iterator[Batch]:
    """Full batches without end, so that ranks with shards of unequal length stay in step."""
    waiting: list[Rows] = []
    for epoch in itertools.count(1):
        seen = 0
        for rows, keys in _epoch(flow, loader, epoch, seed):
            rows = rows.take(keys >= limit)
            seen += len(rows.x)
            rows = Rows.join([*waiting, rows])
            while len(rows.x) >= size:
                yield *rows.take(slice(size)).like(flow.anchor), factor
                rows = rows.take(slice(size, None))
            waiting = [rows]
        if not seen:
            raise ValueError("Expected a DataLoader that can be read again; got no rows this time.")


def _epoch(flow: Flow, loader: DataLoader, epoch: int, seed: int) -> Iterator[tuple[Rows, Tensor]]:
    """Each batch with its keys, which come from the rows' indices, or else from their values."""
    for outer in loader.sampler, loader.batch_sampler:
        if isinstance(sampler := getattr(outer, "sampler", outer), DistributedSampler):
            sampler.set_epoch(epoch)
    order = _indices(loader)
    if order is None:
        for batch in loader:
            rows = _read(flow, batch)
            bits = rows.x.cpu().double().flatten(1).view(torch.int64)
            salt = _scramble(torch.arange(bits.shape[1], device="cpu") + seed)
            yield rows, _scramble(bits ^ salt).sum(1)
        return

    # A dataset may add fresh noise to a row, so only its index tells that it is the same one.
    same = DataLoader(
        loader.dataset,
        batch_sampler=order,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=loader.generator,
        prefetch_factor=loader.prefetch_factor,
    )
    for batch, indices in zip(same, order, strict=True):
        rows = _read(flow, batch)
        if len(rows.x) != len(indices):
            raise ValueError(
                f"Expected one row for each of a batch's {len(indices)} items; got {len(rows.x)}."
            )
        yield rows, _scramble(torch.as_tensor(indices, dtype=torch.int64, device="cpu") + seed)


def _indices(loader: DataLoader) -> list[Any] | None:
    """An epoch's batches of row numbers, if they are all that decides what the loader yields."""
    plain = type(loader).__iter__ is DataLoader.__iter__
    if not plain or isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return None
    order = list(loader.batch_sampler)
    numbered = all(isinstance(batch[0], SupportsIndex) for batch in order)
    return order if numbered else None


def _read(flow: Flow, batch: Any) -> Rows:
    parts = batch if isinstance(batch, list | tuple) else [batch]
    expected = ["x"] if flow.context_shape is None else ["x", "context"]
    if isinstance(batch, dict) or len(parts) != len(expected):
        got = "a dict" if isinstance(batch, dict) else f"{len(parts)} part(s)"
        raise ValueError(f"Expected batches of ({', '.join(expected)}) for this flow; got {got}.")
    return Rows.read(flow, *parts)


def _scramble(values: Tensor) -> Tensor:
    """A hash of each 64-bit integer: every bit of it moves every bit of the result."""
    for _ in range(3):
        values = (values ^ (values >> 32)) * 0x2545F4914F6CDD1D
    return values
