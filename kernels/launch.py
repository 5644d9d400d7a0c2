"""Launch any transform's kernels on strided views, read and written in place.

Operands come in the kernel's order, x first, and may be None. Each broadcasts to x's shape, or
has that shape behind a leading dimension of bins.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastflow.kernels import layout
from fastflow.kernels.layout import Plan, Strided

Operands = Sequence[Any]
Geometry = tuple[torch.Size, tuple[int, ...]]

BYTES_PER_THREAD = 16


def forward(
    kernel: Any, operands: Operands, event_ndim: int, dtype: torch.dtype, **constants: object
) -> Tensor:
    """Run a forward kernel with arithmetic in ``dtype``, and return the logdet."""
    x = operands[0]
    plan = _plan(_geometry(operands), None, event_ndim, x.itemsize, dtype)
    batch = x.shape[: x.ndim - event_ndim]
    whole = plan.splits == 1
    sums = x.new_empty(batch if whole else (*batch, plan.splits), dtype=dtype)
    _run(kernel, plan, operands, constants, sums)
    return sums if whole else sums.sum(-1)  # rather than atomics, whose order varies


def backward(
    kernel: Any,
    operands: Operands,
    grad_logdet: Tensor | None,
    event_ndim: int,
    dtype: torch.dtype,
    **constants: object,
) -> None:
    """Run a backward kernel, which fills the operands that are gradients."""
    per_row = () if grad_logdet is None else grad_logdet.stride()
    geometry = _geometry(operands)
    plan = _plan(geometry, per_row, event_ndim, operands[0].itemsize, dtype)
    _run(kernel, plan, (*operands, grad_logdet), constants)


def _geometry(operands: Operands) -> tuple[Geometry | None, ...]:
    return tuple([None if t is None else (t.shape, t.stride()) for t in operands])


@functools.lru_cache(maxsize=1024)
def _plan(
    geometry: tuple[Any, ...],
    per_row: tuple[int, ...] | None,
    event_ndim: int,
    itemsize: int,
    dtype: torch.dtype,
) -> Plan:
    shape = geometry[0][0]
    operands = [None if g is None else _broadcast(g, len(shape)) for g in geometry]
    if per_row is not None:
        operands.append(Strided((*per_row, *[0] * (len(shape) - len(per_row)))))
    # With bins, one element is work enough for a thread.
    binned = any(g is not None and len(g[0]) > len(shape) for g in geometry)
    per_thread = 1 if binned else BYTES_PER_THREAD // itemsize
    working = tl.float64 if dtype == torch.float64 else tl.float32
    return layout.plan(shape, event_ndim, operands, per_thread, working)


def _broadcast(geometry: Geometry, ndim: int) -> Strided:
    shape, strides = geometry
    if len(shape) > ndim:
        return Strided(strides[1:], shape[0], strides[0])
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return Strided([0] * (ndim - len(shape)) + own)


def _run(
    kernel: Any, plan: Plan, operands: Operands, constants: dict[str, object], *plain: Tensor
) -> None:
    addressed = [
        None if tensor is None else (tensor, *address)
        for tensor, address in zip(operands, plan.addressing, strict=True)
    ]
    x = operands[0]
    with torch.cuda.device_of(x):
        kernel[(plan.programs,)](
            *addressed,
            *plain,
            plan.rows,
            plan.groups,
            plan.splits,
            plan.tiling,
            num_warps=max(plan.threads // warp_size(x.device), 1),
            **constants,
        )


@functools.cache
def warp_size(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).warp_size if device.type == "cuda" else 32
