"""Base densities as modules, which follow ``.to()`` and are saved with the flow."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from fastflow import shapes


class StandardNormal(nn.Module):
    """Independent standard normal elements."""

    def __init__(self, shape: shapes.Shape) -> None:
        super().__init__()
        self.shape = shape

    def log_prob(self, u: Tensor) -> Tensor:
        squares = shapes.sum_event(u.to(shapes.wide(u.dtype)).square(), len(self.shape))
        return squares * -0.5 - math.prod(self.shape) * math.log(2 * math.pi) / 2

    def draw(self, batch: shapes.Shape, like: Tensor, differentiable: bool) -> Tensor:
        return torch.randn((*batch, *self.shape), dtype=like.dtype, device=like.device)


class CustomBase(nn.Module):
    """A user's distribution, or a module that returns one when called without arguments.

    A distribution's tensors become buffers, and it is put together again for each use.
    """

    def __init__(self, source: Distribution | nn.Module, shape: shapes.Shape) -> None:
        super().__init__()
        self.shape = shape
        if isinstance(source, Distribution):
            source = _map_tensors(source, self._register)
        elif not isinstance(source, nn.Module):
            raise TypeError(
                f"Expected a Distribution, or a module that returns one, as base; got {source!r}."
            )
        self.source = source
        found = self._distribution()
        if not shapes.fits(found.batch_shape + found.event_shape, shape) or (
            shape[len(shape) - len(found.event_shape) :] != found.event_shape
        ):
            got = tuple(found.batch_shape + found.event_shape)
            raise ValueError(f"Expected a base with samples of shape {shape}; got {got}.")

    def log_prob(self, u: Tensor) -> Tensor:
        base = self._distribution()
        # torch's distributions raise outside their support, where the density is simply zero.
        inside = base.support.check(u) if base.support is not None else None
        event_ndim = len(base.event_shape)
        if inside is None:
            return shapes.sum_event(base.log_prob(u), len(self.shape) - event_ndim)
        with torch.random.fork_rng([u.device] if u.is_cuda else [], enabled=not inside.all()):
            if not inside.all():
                u = torch.where(inside[(..., *[None] * event_ndim)], u, base.sample())
        log_prob = torch.where(inside, base.log_prob(u), -math.inf)
        return shapes.sum_event(log_prob, len(self.shape) - event_ndim)

    def draw(self, batch: shapes.Shape, like: Tensor, differentiable: bool) -> Tensor:
        base = self._distribution()
        independent = self.shape[: len(self.shape) - len(base.event_shape)]
        if base.batch_shape != independent:
            base = base.expand(torch.Size(independent))
        # A base with nothing to learn needs no reparametrisation for the gradient to be right.
        learned = differentiable and any(p.requires_grad for p in self.parameters())
        return base.rsample(batch) if learned else base.sample(batch)

    def _register(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            raise ValueError(
                "Expected a base without gradients; to train one, pass a module that returns it."
            )
        self.register_buffer(name, tensor.clone(memory_format=torch.contiguous_format))
        return tensor

    def _distribution(self) -> Distribution:
        if isinstance(self.source, nn.Module):
            return self.source()
        return _map_tensors(self.source, lambda name, _: self.get_buffer(name))


def _map_tensors(value: Any, change: Callable[[str, Tensor], Tensor], name: str = "base") -> Any:
    """A copy of a distribution with every tensor inside it changed."""
    if isinstance(value, Tensor):
        return change(name, value)
    if isinstance(value, list):
        return [_map_tensors(item, change, f"{name}_{i}") for i, item in enumerate(value)]
    if isinstance(value, Distribution | Transform):
        value = copy.copy(value)
        for key, item in vars(value).items():
            vars(value)[key] = _map_tensors(item, change, f"{name}_{key}")
    return value
