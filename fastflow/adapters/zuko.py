"""The layers of zuko. They are lazy: given a context, they return a torch ``Transform``."""

import inspect
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import constraints
from zuko import flows, transforms

from fastflow import scales
from fastflow.adapters.arithmetic import add
from fastflow.adapters.probing import Probe
from fastflow.adapters.replacement import Replacement, Unsupported, number
from fastflow.functional.affine import Affine
from fastflow.functional.coupling import couple
from fastflow.functional.packing import take
from fastflow.functional.spline import Spline
from fastflow.functional.transform import Transform

OPTIONS = ("univariate", "shapes", "total", "meta")


class GeneralCouplingTransform(Replacement, flows.GeneralCouplingTransform):
    """Its plan is the transform and the number of kept features, which the weights' shapes fix."""

    options = (*OPTIONS, "mask")

    @staticmethod
    def describe(layer: Any) -> tuple[Transform | None, int]:
        return _describe_univariate(layer), int(layer.mask.sum())

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterable[Tensor]:
        transform, _ = layer._plan
        vars(layer).update(_plan=(transform, 1), mask=torch.tensor([False, True, False]))
        return _trial(layer, probe, inverse, probe.points(transform, 3))

    def forward(self, c: Tensor | None = None) -> distributions.Transform:
        transform, kept = self._plan
        return _Coupling(partial(_condition, transform, self.hyper, c), self.mask, kept)


class MaskedAutoregressiveTransform(Replacement, flows.MaskedAutoregressiveTransform):
    options = OPTIONS

    @staticmethod
    def describe(layer: Any) -> Transform | None:
        return _describe_univariate(layer)

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterable[Tensor]:
        vars(layer).update(passes=2)
        return _trial(layer, probe, inverse, probe.points(layer._plan, 2))

    def forward(self, c: Tensor | None = None) -> distributions.Transform:
        meta = partial(_condition, self._plan, self.hyper, c)
        return transforms.AutoregressiveTransform(meta, self.passes)


def _describe_univariate(layer: Any) -> Transform | None:
    """Very different flows share zuko's two layer classes, and differ in this attribute."""
    kind, keywords = layer.univariate, {}
    if type(kind) is partial and not kind.args:
        kind, keywords = layer.univariate.func, layer.univariate.keywords
    if not keywords.keys() <= {"slope", "bound"}:
        raise Unsupported("of a univariate's options, only slope and bound are covered")

    def option(name: str) -> float:
        return number(keywords.get(name, inspect.signature(kind).parameters[name].default), name)

    shapes = [tuple(shape) for shape in layer.shapes]
    if kind is transforms.AdditiveTransform and shapes == [()]:
        return None
    if kind is transforms.MonotonicAffineTransform and shapes == [(), ()]:
        return Affine(scales.Softsign(abs(math.log(option("slope")))), shift_first=True)
    if kind is transforms.MonotonicRQSTransform:
        (bins,), bound = shapes[0], option("bound")
        clip = abs(math.log(option("slope")))
        return Spline(int(bins), -bound, bound, min_width=0.0, min_height=0.0, clip=clip)
    name = getattr(kind, "__name__", type(kind).__name__)
    raise Unsupported(f"the univariate {name} is not covered")


def _trial(layer: Any, probe: Probe, inverse: bool, x: Tensor) -> Iterable[Tensor]:
    vars(layer).update(hyper=probe.conditioner(2 * layer.total))
    bijection = layer.forward(probe.points(None, 1))
    return (bijection.inv if inverse else bijection).call_and_ladj(x)


def _condition(
    transform: Transform | None, hyper: Callable[[Tensor], Tensor], c: Tensor | None, x: Tensor
) -> distributions.Transform:
    """Run the conditioner, and return the map of the moved features."""
    if c is not None:
        if c.shape[:-1] != x.shape[:-1]:
            batch = torch.broadcast_shapes(x.shape[:-1], c.shape[:-1])
            x, c = x.expand(*batch, -1), c.expand(*batch, -1)
        x = torch.cat([x, c], -1)
    return _Elementwise(transform, hyper(x))


class _Bijection(distributions.Transform):
    """Both directions from one method."""

    domain = codomain = constraints.real_vector
    bijective = True

    def call_and_ladj(self, x: Tensor, inverse: bool = False) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        return self.call_and_ladj(x)[0]

    def _inverse(self, y: Tensor) -> Tensor:
        return self.call_and_ladj(y, inverse=True)[0]


class _Elementwise(_Bijection):
    def __init__(self, transform: Transform | None, output: Tensor) -> None:
        super().__init__()
        self.transform, self.output = transform, output

    def call_and_ladj(self, x: Tensor, inverse: bool = False) -> tuple[Tensor, Tensor]:
        if self.transform is None:
            return add(x, self.output, inverse, batch_ndim=-1)
        raw = torch.unflatten(self.output, -1, (-1, self.transform.count))
        if raw.shape[:-1] != x.shape:
            x = x.expand(torch.broadcast_shapes(x.shape, raw.shape[:-1]))
            raw = raw.expand(*x.shape, -1)
        return couple(self.transform, x, raw.movedim(-1, 0), None, inverse)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.call_and_ladj(x)[1]


class _Coupling(_Bijection, transforms.CouplingTransform):
    """Finds the mask's indices by sorting, since ``nonzero`` makes the host wait for a GPU."""

    def __init__(self, meta: Callable[[Tensor], Any], mask: Tensor, kept: int) -> None:
        distributions.Transform.__init__(self)
        self.meta = meta
        order = mask.byte().argsort(descending=True, stable=True)
        self.idx_a, self.idx_b = order.split_with_sizes([kept, len(mask) - kept])

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        batch = x.shape[:-1]
        if len(batch) == 1:
            return take(x, self.idx_a), take(x, self.idx_b)
        kept_at, moved_at = self.idx_a.expand(*batch, -1), self.idx_b.expand(*batch, -1)
        return x.gather(-1, kept_at), x.gather(-1, moved_at)

    def call_and_ladj(self, x: Tensor, inverse: bool = False) -> tuple[Tensor, Tensor]:
        kept, moved = self.split(x)
        y, logdet = self.meta(kept).call_and_ladj(moved, inverse)
        if y.shape != moved.shape:  # The context has more batch dimensions.
            return self.merge(kept, y, x.shape), logdet
        return x.scatter(-1, self.idx_b.expand_as(y), y.to(x.dtype)), logdet


REPLACEMENTS = (GeneralCouplingTransform, MaskedAutoregressiveTransform)
RELATIVES = (flows.ElementWiseTransform,)
