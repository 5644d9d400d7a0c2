"""The coupling operation on a conditioner's output, whose parameters are chunked."""

import torch
from torch import Tensor

from fastflow.functional.coupling import couple
from fastflow.functional.packing import chunked
from fastflow.functional.transform import Transform


def couple_events(
    transform: Transform, x: Tensor, output: Tensor, inverse: bool, keep: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Transform ``x`` by a conditioner's output, with a logdet for each row."""
    return couple(transform, x, chunked(output, transform.count), keep, inverse, x.ndim - 1)


def couple_elements(
    transform: Transform, x: Tensor, output: Tensor, inverse: bool
) -> tuple[Tensor, Tensor]:
    """The same for features on a CPU, where it is quicker to leave the logdet's sum for later."""
    if output.is_contiguous():
        parts = transform.chunks(output)
        if x.dtype is output.dtype is torch.float32:  # `couple` would have nothing to do
            transform, fusable = transform.fusable(parts, None)
            return transform.formula(x, transform.unpack(fusable), inverse)
        return couple(transform, x, parts, None, inverse, 0)
    # The rows are probably innermost, and the formula is quickest in the order of the memory.
    # Flattening brings x, and the gradients too, into that order.
    rows, size = x.shape
    packed = output.T.reshape(transform.count, size * rows)
    y, log_slope = couple(transform, x.T.flatten(), packed, None, inverse, 0)
    return y.view(size, rows).T, log_slope.view(size, rows).T
