"""Rows of data with their context: reading, checking and summarising them."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastflow import inputs, shapes
from fastflow.flows.flow import Flow
from fastflow.flows.image import ImageFlow
from fastflow.inputs import Data

BLOCK = 2**20
"""The most elements to check or summarise at once."""


class Rows(NamedTuple):
    x: Tensor
    context: Tensor | None

    @classmethod
    def read(cls, flow: Flow, data: Data, context: Data | None = None) -> Self:
        """Tensors with one batch dimension, in the dtype and on the device that they came in."""
        if isinstance(flow, ImageFlow):
            data = flow.as_images(data)
        x = _read(data, flow.shape, "the data")
        if context is None or flow.context_shape is None:
            shapes.context_batch(None if context is None else x, flow.context_shape)
            return cls(x, None)
        context = _read(context, flow.context_shape, "the context")
        if len(context) != len(x):
            raise ValueError(f"Expected a context for each of {len(x)} rows; got {len(context)}.")
        return cls(x, context)

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> Self:
        contexts = [part.context for part in parts if part.context is not None]
        return cls(torch.cat([part.x for part in parts]), torch.cat(contexts) if contexts else None)

    def take(self, index: Tensor | slice) -> "Rows":
        return self._map(lambda part: part[index])

    def like(self, anchor: Tensor) -> "Rows":
        """In a flow's dtype and on its device. A copy to a GPU does not wait for it."""
        return self._map(lambda part: part.to(anchor, non_blocking=anchor.is_cuda))

    def stored(self, anchor: Tensor) -> "Rows":
        """On a flow's device, and in its dtype unless their own is smaller, as uint8 is."""
        return self._map(
            lambda part: part.to(anchor.device if part.itemsize < anchor.itemsize else anchor)
        )

    def blocks(self) -> Iterator[slice]:
        size = max(1, BLOCK // self.width())
        return (slice(start, start + size) for start in range(0, len(self.x), size))

    def width(self) -> int:
        """The number of elements in a row."""
        return sum(math.prod(part.shape[1:]) for part in self if part is not None)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(change(self.x), None if self.context is None else change(self.context))


def _read(data: Data, event: shapes.Shape, name: str) -> Tensor:
    tensor = inputs.as_tensor(data, name).detach()
    if tensor.ndim == 1 and event == (1,):
        tensor = tensor[:, None]
    if tensor.shape[1:] != event or tensor.ndim == 0:
        expected = ", ".join(["rows", *map(str, event)])
        raise ValueError(f"Expected {name} of shape ({expected}); got {tuple(tensor.shape)}.")
    return tensor


@dataclass(frozen=True)
class Columns:
    """Names the place of a fault in the data or the context."""

    name: str
    labels: Sequence[object] | None = None

    def column(self, index: Sequence[int]) -> str:
        if len(index) != 1:
            return f"element {tuple(index)}"
        return f"column {index[0]}" + (
            "" if self.labels is None else f" ({self.labels[index[0]]!r})"
        )

    def require(self, good: Tensor, values: Tensor, start: int, expected: str) -> None:
        """Refuse the first value that is not good, in rows that are counted from ``start``."""
        if not good.all():
            row, *index = (~good).nonzero()[0].tolist()
            raise ValueError(
                f"Expected {expected} in {self.name}; got {values[row, *index].item()} "
                f"in row {start + row}, {self.column(index)}."
            )

    def warn_if_coarse(self, sample: Tensor, advice: str) -> None:
        """Warn of the first column whose values each come ten times or more, on average."""
        ordered = sample.sort(0).values
        distinct = (ordered[1:] != ordered[:-1]).sum(0) + 1
        for index in (distinct * 10 <= len(sample)).nonzero()[:1].tolist():
            warnings.warn(
                f"Only {distinct[*index]} distinct value(s) in {self.column(index)} of "
                f"{self.name}, among {len(sample)} samples. {advice}",
                stacklevel=2,
            )


@dataclass(frozen=True)
class Moments:
    """The weighted mean, variance and range of each column, in float64. They add up."""

    weight: float
    mean: Tensor
    variance: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor) -> Self:
        values = values.cpu().double()
        shares = weights / weights.sum()
        mean = torch.tensordot(shares, values, 1)
        variance = torch.tensordot(shares, (values - mean).square(), 1)
        return cls(weights.sum().item(), mean, variance, values.amin(0), values.amax(0))

    @property
    def spread(self) -> Tensor:
        return self.variance.sqrt()

    def __add__(self, other: "Moments") -> "Moments":
        weight = self.weight + other.weight
        share = other.weight / weight
        between = (other.mean - self.mean).square() * share * (1 - share)
        return Moments(
            weight,
            self.mean.lerp(other.mean, share),
            self.variance.lerp(other.variance, share) + between,
            self.low.minimum(other.low),
            self.high.maximum(other.high),
        )
