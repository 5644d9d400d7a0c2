"""A whole flow as one kernel: which flows can take it, and the calls that they make."""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fastflow import backend, shapes
from fastflow.flows.base import StandardNormal
from fastflow.flows.conditioned import Conditioned
from fastflow.flows.own import is_own
from fastflow.flows.snapshot import Snapshot
from fastflow.layers.bounds import Bounds
from fastflow.layers.chain import Chain
from fastflow.layers.coupling import AffineCoupling
from fastflow.layers.standardize import Standardize
from fastflow.nets.mlp import MLP, Dense


def suits(net: Any, device: torch.device) -> bool:
    """The rule for taking the kernel, given a flow's `kernels.flow_launch.Net`.

    It rests on what the compiler reports: these sizes stay in registers and shared memory, and
    this many pointers fit in a launch's 4 KB of arguments.
    """
    return (
        _has_tf32(device)
        and net.half <= 16
        and max((2 * net.half + net.context, *net.hidden)) <= 64
        and len(net.kept) * (2 * len(net.hidden) + 3) <= 480
    )


@functools.cache
def _has_tf32(device: torch.device) -> bool:
    if device.type == "cpu":  # in the interpreter
        return True
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


class Finder:
    """Finds a flow's kernel, and remembers it for as long as the flow's layers stay as they are."""

    def __init__(self) -> None:
        self.last: Fused | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Finder, ()  # a copy of the flow has weights of its own

    def __call__(self, flow: Any, x: Tensor, context: Tensor | None) -> "Fused | None":
        """The kernel for a call with these checked inputs, or None to go layer by layer."""
        inputs = (x,) if context is None else (x, context)
        if not backend.takes_kernels(*inputs) or x.dtype != torch.float32 or not x.numel():
            return None
        transform = flow.transform
        if type(flow.base) is not StandardNormal or not backend.is_unhooked(transform):
            return None
        fused = self.last
        if fused is None or fused.transform is not transform or not fused.snapshot.holds():
            fused = self.last = _describe(transform, flow.shape, flow.context_shape)
        if fused is None or (torch.is_grad_enabled() and fused.needs_gradients(inputs)):
            return None
        device = x.device
        return fused if device == fused.device and suits(fused.launch.net, device) else None


class Fused:
    """The calls of a flow that fits the kernel. An embedding and bounds run beside it."""

    def __init__(self, transform: Any, launch: Any, snapshot: Snapshot) -> None:
        self.transform, self.launch, self.snapshot = transform, launch, snapshot
        self.device = snapshot.tensors[0].device
        self.device_type = self.device.type
        self.embeds = getattr(transform, "embedding", None) is not None
        self.context_shape = transform[0].context_shape
        self.bounds = transform[-1] if type(transform[-1]) is Bounds else None

    def needs_gradients(self, inputs: Sequence[Tensor]) -> bool:
        return self.embeds or any(t.requires_grad for t in (*inputs, *self.snapshot.tensors))

    def log_prob(self, x: Tensor, context: Tensor | None) -> Tensor:
        log_prob = x.new_empty(x.shape[:-1])
        if self.bounds is None:
            self._run(x, log_prob, context, inverse=True)
            return log_prob
        x, logdet = self.bounds.inverse(x)
        self._run(x, log_prob, context, inverse=True)
        return log_prob.add_(logdet)

    def sample(self, u: Tensor, context: Tensor | None) -> Tensor:
        """Turn fresh draws from the base into samples, in their own memory."""
        self._run(u, None, context, inverse=False)
        return u if self.bounds is None else self.bounds(u)[0]

    def sample_and_log_prob(self, u: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        """`sample`, with the log-densities."""
        log_prob = u.new_empty(u.shape[:-1])
        self._run(u, log_prob, context, inverse=False)
        if self.bounds is None:
            return u, log_prob
        x, logdet = self.bounds(u)
        return x, log_prob.sub_(logdet)

    def _run(
        self, x: Tensor, log_prob: Tensor | None, context: Tensor | None, inverse: bool
    ) -> None:
        rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        context = None if context is None else self._context_rows(context, x.shape[:-1])
        self.launch(rows, log_prob, context, inverse, _allows_tf32(self.device_type))

    def _context_rows(self, context: Tensor, batch: shapes.Shape) -> Tensor:
        """Flat contexts that, repeated, give one for each point."""
        if self.embeds:
            context = self.transform.encode(context).float()
        own = shapes.context_batch(context, self.context_shape)
        while own and own[0] == 1:
            own = own[1:]
        if own != batch[len(batch) - len(own) :]:
            context = context.expand(*batch, *self.context_shape)
        return context.reshape(-1, self.launch.net.context)


def _allows_tf32(device: str) -> bool:
    return torch.is_autocast_enabled(device) or torch.backends.cuda.matmul.fp32_precision == "tf32"


def _describe(transform: Any, event: shapes.Shape, context: shapes.Shape | None) -> Fused | None:
    """The kernel for a chain of alike affine couplings, then standardisation, then bounds."""
    if type(transform) not in (Chain, Conditioned) or len(event) != 1:
        return None
    couplings: list[Any] = list(transform)
    _pop(couplings, Bounds)
    scaling = _pop(couplings, Standardize)
    if not couplings or not all(_is_alike(layer, couplings[0], event) for layer in couplings):
        return None
    first = couplings[0]
    embeds = getattr(transform, "embedding", None) is not None
    context_scaling = None if embeds else getattr(transform, "context_scaling", None)
    scalings = [(scaling, event), (context_scaling, context)]
    if (
        first.transform.shift_first
        or not (embeds or first.context_shape == context)
        or not all(is_own(m) for m in (transform.layers, context_scaling) if m is not None)
    ):
        return None

    seen = math.prod(first.context_shape or (0,))
    hidden = tuple(len(dense.weight) for dense in first.conditioner)[:-1]
    expected: list[tuple[Any, Any]] = [
        (tensor, shape) for m, shape in scalings if m is not None for tensor in (m.loc, m.scale)
    ]
    for layer in couplings:
        kept, moved = map(len, layer.sides)
        sizes = pairwise((kept + seen, *hidden, 2 * moved))
        for dense, (inputs, outputs) in zip(layer.conditioner, sizes, strict=True):
            expected += (dense.weight, (outputs, inputs)), (dense.bias, (outputs,))
    orders = [layer.order for layer in couplings]
    if not all(_is_readable(tensor, shape, orders[0].device) for tensor, shape in expected):
        return None

    launch = backend.kernels("flow_launch").Launch(
        sides=[layer.sides for layer in couplings],
        context=seen,
        hidden=hidden,
        constants=first.transform.constants(),
        scalings=[None if m is None else (m.loc, m.scale) for m, _ in scalings],
        orders=orders,
        mlps=[[(dense.weight, dense.bias) for dense in layer.conditioner] for layer in couplings],
    )
    modules = [transform, *backend.modules(transform.layers)]
    modules += [] if context_scaling is None else [context_scaling]
    return Fused(transform, launch, Snapshot(modules, orders + [tensor for tensor, _ in expected]))


def _pop(layers: list[nn.Module], kind: type) -> Any:
    return layers.pop() if layers and type(layers[-1]) is kind else None


def _is_alike(layer: Any, first: Any, event: shapes.Shape) -> bool:
    """Whether this is a coupling with a default conditioner, set up like the first one."""
    if type(layer) is not AffineCoupling or type(layer.conditioner) is not MLP:
        return False
    relus = [dense.relu if type(dense) is Dense else None for dense in layer.conditioner]
    return (
        relus == [True] * (len(first.conditioner) - 1) + [False]
        and layer.event_shape == event
        and layer.context_shape == first.context_shape
        and layer.transform == first.transform
    )


def _is_readable(tensor: Tensor | None, shape: shapes.Shape, device: torch.device) -> bool:
    return (
        tensor is not None
        and backend.is_plain(tensor)
        and (tensor.shape, tensor.dtype, tensor.device) == (shape, torch.float32, device)
        and tensor.is_contiguous()
    )
