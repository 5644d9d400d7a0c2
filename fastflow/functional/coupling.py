"""The one coupling operation, which the public functions, the layers and the adapters all call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastflow import backend
from fastflow.elementwise import zero_under
from fastflow.functional.transform import Parameters, Transform
from fastflow.shapes import check_floating, fits, sum_event, wide


def couple(
    transform: Transform,
    x: Tensor,
    parameters: Parameters,
    keep: Tensor | None = None,
    inverse: bool = False,
    event_ndim: int = 1,
) -> tuple[Tensor, Tensor]:
    """Transform ``x`` where ``keep`` is False, and return the output and its logdet.

    Nothing is checked here. Parameters already end in ``x``'s shape, with any strides, and
    ``keep`` broadcasts to it.
    """
    transform, parameters = transform.fusable(parameters, keep)
    packed = isinstance(parameters, Tensor)
    tensors = (parameters,) if isinstance(parameters, Tensor) else parameters
    if backend.takes_kernels(x, *tensors, *(() if keep is None else (keep,))) and x.numel():
        call = _Call(transform, packed, inverse, event_ndim)
        if torch.is_grad_enabled():
            return _Coupling.apply(call, keep, x, *tensors)
        return call.launch(keep, x, tensors)
    return _formula(transform, x, transform.unpack(parameters), keep, inverse, event_ndim)


def _formula(
    transform: Transform,
    x: Tensor,
    parts: Sequence[Tensor],
    keep: Tensor | None,
    inverse: bool,
    event_ndim: int,
) -> tuple[Tensor, Tensor]:
    dtype = _result_dtype(x, parts)
    working = wide(dtype)
    x = x if x.dtype == working else x.to(working)
    parts = [part if part.dtype == working else part.to(working) for part in parts]
    if keep is None:
        y, log_slope = transform.formula(x, parts, inverse)
    else:
        if not backend.is_plain(x, *parts) or any(t.requires_grad for t in (x, *parts)):
            # Junk under the mask goes before the arithmetic, or its gradient would be 0 · NaN.
            parts = [zero_under(keep, part) for part in parts]
        y, log_slope = transform.formula(x, parts, inverse)
        y, log_slope = torch.where(keep, x, y), zero_under(keep, log_slope)
    return y if dtype == working else y.to(dtype), sum_event(log_slope, event_ndim)


def _result_dtype(x: Tensor, parameters: Sequence[Tensor]) -> torch.dtype:
    dtype = x.dtype
    for tensor in parameters:
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


class _Call(NamedTuple):
    """All of a call but its tensors."""

    transform: Transform
    packed: bool
    inverse: bool
    event_ndim: int

    def parts(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.transform.parts(tensors[0]) if self.packed else tensors

    def launch(
        self, keep: Tensor | None, x: Tensor, tensors: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        y = torch.empty_like(x, dtype=_result_dtype(x, tensors))
        logdet = backend.kernels("launch").forward(
            backend.kernels(self.transform.kernel).forward,
            (x, y, keep, *self.parts(tensors)),
            self.event_ndim,
            wide(y.dtype),
            INVERSE=self.inverse,
            **self.transform.constants(),
        )
        return y, logdet


class _Coupling(torch.autograd.Function):
    """The kernels under autograd. Only the inputs are saved; the backward kernel recomputes."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, keep: Tensor | None, x: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(keep, x, *tensors)
        return call.launch(keep, x, tensors)

    @staticmethod
    def backward(
        ctx: Any, grad_y: Tensor | None, grad_logdet: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        keep, *inputs = ctx.saved_tensors
        needed = ctx.needs_input_grad[2:]
        incoming = [grad for grad in (grad_y, grad_logdet) if grad is not None]
        if not incoming:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() or not backend.is_plain(*incoming):
            return None, None, *_formula_grads(call, keep, inputs, needed, (grad_y, grad_logdet))

        # A packed gradient gets its parameter's layout, and the kernel writes through views of it.
        grads: list[Any] = [
            torch.empty_like(tensor) if need else None
            for tensor, need in zip(inputs, needed, strict=True)
        ]
        parts = call.parts(inputs[1:])
        unwanted = call.packed and grads[1] is None
        grad_parts = [None] * len(parts) if unwanted else call.parts(grads[1:])
        backend.kernels("launch").backward(
            backend.kernels(call.transform.kernel).backward,
            (inputs[0], grad_y, keep, *parts, grads[0], *grad_parts),
            grad_logdet,
            call.event_ndim,
            wide(_result_dtype(inputs[0], parts)),
            INVERSE=call.inverse,
            **call.transform.constants(),
        )
        return None, None, *grads


def _formula_grads(
    call: _Call,
    keep: Tensor | None,
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    incoming: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The same gradients from the formula, so that they can be differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views make these partial derivatives, even if the parameters depend on x.
        x, *tensors = inputs = [tensor.view_as(tensor) for tensor in inputs]
        outputs = _formula(
            call.transform, x, call.parts(tensors), keep, call.inverse, call.event_ndim
        )
    live = [i for i, grad in enumerate(incoming) if grad is not None and outputs[i].requires_grad]
    if not live:
        return [None] * len(inputs)
    grads = iter(
        torch.autograd.grad(
            [outputs[i] for i in live],
            [tensor for tensor, need in zip(inputs, needed, strict=True) if need],
            [incoming[i] for i in live],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(grads) if need else None for need in needed]


def check_input(x: Tensor, keep: Tensor | None, event_ndim: int) -> None:
    """Refuse arguments of a public operation that `couple` cannot take."""
    check_floating(x)
    if not isinstance(event_ndim, int) or not 0 <= event_ndim <= x.ndim:
        raise ValueError(
            f"Expected event_ndim from 0 to {x.ndim} for x of shape {tuple(x.shape)}; "
            f"got {event_ndim!r}."
        )
    if keep is not None:
        if not isinstance(keep, Tensor) or keep.dtype != torch.bool:
            got = keep.dtype if isinstance(keep, Tensor) else type(keep).__name__
            raise TypeError(f"Expected a boolean tensor for keep; got {got}.")
        _check_operand(keep, "keep", x, x.shape)


def broadcast_parameter(tensor: Tensor, name: str, x: Tensor, *last: int) -> Tensor:
    """A view of a public operation's parameter, of shape ``(*x.shape, *last)``."""
    check_floating(tensor, name)
    shape = (*x.shape, *last)
    _check_operand(tensor, name, x, shape)
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _check_operand(tensor: Tensor, name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.device != x.device:
        raise ValueError(f"Expected {name} on x's device, {x.device}; got {tensor.device}.")
    if tensor.shape != shape and not fits(tensor.shape, shape):
        raise ValueError(
            f"Expected {name} that broadcasts to {tuple(shape)}; got {tuple(tensor.shape)}."
        )
