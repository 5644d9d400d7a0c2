"""Base densities as modules, which follow ``.to()`` and are saved with the flow."""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, ExpTransform, Transform, constraints
from torch.distributions.utils import lazy_property

from fastflow import backend, shapes
from fastflow.elementwise import scalar
from fastflow.flows.modes import forked_rng

_INVERSE = type(ExpTransform().inv)


class StandardNormal(nn.Module):
    """Independent standard normal elements."""

    def __init__(self, shape: shapes.Shape) -> None:
        super().__init__()
        self.shape = shape

    def log_prob(self, u: Tensor) -> Tensor:
        squares = shapes.sum_event(u.to(shapes.wide(u.dtype)).square(), len(self.shape))
        constant = math.prod(self.shape) * math.log(2 * math.pi)
        return (squares + scalar(constant, squares)) * scalar(-0.5, squares)

    def draw(self, batch: shapes.Shape, like: Tensor, differentiable: bool) -> Tensor:
        return torch.randn((*batch, *self.shape), dtype=like.dtype, device=like.device)


class CustomBase(nn.Module):
    """A user's distribution, or a module that returns one when called without arguments.

    A distribution's tensors become buffers, and it is put together again for each use.
    """

    stand_in: Tensor
    """A point of the support, which takes the place of those outside."""

    def __init__(self, source: Distribution | nn.Module, shape: shapes.Shape) -> None:
        super().__init__()
        self.shape = shape
        if isinstance(source, Distribution):
            source = self._take_apart(source, "base")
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
        device = next(iter([*self.parameters(), *self.buffers()]), torch.empty(0)).device
        with forked_rng(device):
            self.register_buffer("stand_in", found.sample())

    def log_prob(self, u: Tensor) -> Tensor:
        base = self._distribution()
        event_ndim = len(base.event_shape)
        # Outside its support, where the density is zero, a distribution raises or returns junk.
        support = base.support or constraints.independent(constraints.real, event_ndim)
        inside = support.check(u)
        valid = torch.where(inside[(..., *[None] * event_ndim)], u, self.stand_in)
        unknown = shapes.sum_event(u.detach().abs(), event_ndim).isnan()
        log_prob = base.log_prob(valid).where(inside, -math.inf).masked_fill(unknown, math.nan)
        return shapes.sum_event(log_prob, len(self.shape) - event_ndim)

    def draw(self, batch: shapes.Shape, like: Tensor, differentiable: bool) -> Tensor:
        base = self._distribution()
        independent = self.shape[: len(self.shape) - len(base.event_shape)]
        if base.batch_shape != independent:
            base = base.expand(torch.Size(independent))
        # A base with nothing to learn needs no reparametrisation for the gradient to be right.
        learned = differentiable and any(p.requires_grad for p in self.parameters())
        return base.rsample(batch) if learned else base.sample(batch)

    def _take_apart(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            if value.requires_grad:
                raise ValueError(
                    "Expected a fixed base; to train one, pass a module that returns it."
                )
            self.register_buffer(name, value.clone(memory_format=torch.contiguous_format))
            return _Buffer(name)
        if isinstance(value, list):
            return [self._take_apart(item, f"{name}_{i}") for i, item in enumerate(value)]
        if isinstance(value, Distribution | Transform):
            parts = {k: self._take_apart(v, f"{name}_{k}") for k, v in _state(value).items()}
            return _Object(type(value), parts | backend.UNCHECKED_DISTRIBUTION)
        return value

    def _put_together(self, value: Any) -> Any:
        if isinstance(value, _Buffer):
            return self.get_buffer(value.name)
        if isinstance(value, list):
            return [self._put_together(item) for item in value]
        if isinstance(value, _Object):
            whole: Any = object.__new__(value.kind)
            for key, part in value.parts.items():  # torch 2.11 cannot compile `vars().update`
                setattr(whole, key, self._put_together(part))
            return whole
        return value

    def _distribution(self) -> Distribution:
        source = self.source
        return source() if isinstance(source, nn.Module) else self._put_together(source)


class _Buffer(NamedTuple):
    name: str


class _Object(NamedTuple):
    kind: type
    parts: dict[str, Any]


def _state(value: Any) -> dict[str, Any]:
    """The attributes without those cached by use, so that stored keys don't depend on use."""
    # A transform's state leaves out its cached inverse, but an inverse consists of that link.
    attributes = vars(value) if isinstance(value, _INVERSE) else value.__getstate__()
    return {
        key: item
        for key, item in attributes.items()
        if not isinstance(inspect.getattr_static(type(value), key, None), lazy_property)
        or sum(item is other for other in attributes.values()) > 1  # given, not derived
    }
