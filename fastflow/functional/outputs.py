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
    # A user's scale map may depend on the feature, so it is applied here, before any flattening.
    fusable, parts = transform.fusable(transform.chunks(output), None)
    if output.is_contiguous() or fusable is not transform:
        if x.dtype is output.dtype is torch.float32:  # `couple` would have nothing to do
            return fusable.formula(x, fusable.unpack(parts), inverse)
        return couple(fusable, x, parts, None, inverse, 0)
    # The rows are probably innermost, and the formula is quickest in the order of the memory.
    # Flattening brings x, and the gradients too, into that order.
    rows, size = x.shape
    packed = output.T.reshape(transform.count, size * rows)
    y, log_slope = couple(transform, x.T.flatten(), packed, None, inverse, 0)
    return y.view(size, rows).T, log_slope.view(size, rows).T
