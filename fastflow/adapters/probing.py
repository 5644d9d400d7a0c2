"""Comparing a library's arithmetic with ours, on numbers of our own making."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastflow.backend import use_backend
from fastflow.functional.spline import Spline

ROWS = 16
TOLERANCE = 1e-9


@contextmanager
def isolated() -> Iterator[None]:
    """Compute on the CPU with gradients, whatever modes are on, and leave no trace."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        use_backend("torch"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


class Probe:
    """A repeatable source of float64 inputs, which remembers them for their gradients."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []

    def normal(self, *shape: int) -> Tensor:
        return self._leaf(torch.randn(shape, generator=self.generator, dtype=torch.float64))

    def points(self, transform: object, *event: int) -> Tensor:
        """Rows of inputs: for a spline, over its whole interval and into any tails."""
        if not isinstance(transform, Spline):
            return self.normal(ROWS, *event)
        span = transform.high - transform.low
        margin = 0 if transform.free_ends else span / 8
        x = torch.empty((ROWS, *event), dtype=torch.float64)
        x.uniform_(transform.low - margin, transform.high + margin, generator=self.generator)
        return self._leaf(x)

    def conditioner(self, size: int, like: object = None) -> Callable[..., Tensor]:
        """A random function with this many outputs, and the attributes of the network ``like``."""
        return _Conditioner(self, size, like)

    def _leaf(self, x: Tensor) -> Tensor:
        self.leaves.append(x.requires_grad_())
        return x.clone()  # Some layers work in place.


class _Conditioner:
    """Draws afresh at each call, so results agree only if the calls and their arguments do."""

    def __init__(self, probe: Probe, size: int, like: object) -> None:
        self.probe, self.size, self.like = probe, size, like

    def __getattr__(self, name: str) -> Any:
        return getattr(self.like, name)

    def __call__(self, x: Tensor, *context: Tensor) -> Tensor:
        output = 2 * self.probe.normal(len(x), self.size, *x.shape[2:])
        for given in (x, *context):
            output = output + (given.tanh() * self.probe.normal(*given.shape)).mean()
        return output


def results(trial: Callable[[Probe, bool], Iterable[Tensor]]) -> list[Tensor]:
    """A trial's outputs in both directions, then the gradients of all that it drew."""
    probe = Probe()
    outputs = [*trial(probe, False), *trial(probe, True)]
    leaves = list(probe.leaves)
    loss = torch.stack([(output * probe.normal(*output.shape)).sum() for output in outputs]).sum()
    return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether two lists of results are equal but for rounding. NaN equals nothing."""
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and bool((a - b).abs().max() <= TOLERANCE * (1 + a.abs().max()))
        for a, b in zip(ours, theirs, strict=True)
    )
