"""Small steps that the layers of several libraries share."""

import torch
from torch import Tensor

from fastflow import backend
from fastflow.elementwise import LARGE
from fastflow.functional.affine import Affine
from fastflow.functional.packing import chunked, interleaved
from fastflow.functional.transform import Parameters
from fastflow.shapes import wide

Result = tuple[Tensor, Tensor]
"""An output and its logdet."""


def holds(output: Tensor, count: int, x: Tensor) -> bool:
    """Whether a conditioner's output has exactly ``count`` numbers for each element of ``x``.

    Any other shape goes to the library's own code, which broadcasts or refuses it in its own way.
    """
    shape = x.shape
    return len(shape) > 1 and output.shape == (shape[0], count * shape[1], *shape[2:])


def is_small(x: Tensor) -> bool:
    """Whether a library's own affine step, if it has few operations, is quicker than calling ours.

    `use_backend` asks for ours whatever the size, as the check before each swap does.
    """
    if not x.is_cpu or torch.compiler.is_compiling():
        return False
    return x.numel() < LARGE and x.itemsize >= 4 and backend.requested() == "auto"


def raw_and_shift(affine: Affine, output: Tensor, by_pairs: bool = False) -> Parameters:
    """A conditioner's output as `couple` takes it best: chunked, or interleaved ``by_pairs``.

    A kernel writes the gradient of one packed view in place. The formula is quicker with two
    views from one operation, whose backward pass is one copy.
    """
    if backend.takes_kernels(output):
        return interleaved(output, 2) if by_pairs else chunked(output, 2)
    if not by_pairs:
        return affine.chunks(output)
    parts = torch.unflatten(output, 1, (output.shape[1] // 2, 2)).unbind(2)
    return parts[::-1] if affine.shift_first else parts


def add(x: Tensor, shift: Tensor, inverse: bool, batch_ndim: int = 1) -> Result:
    """An additive coupling, whose plan is None. It is one torch operation, and needs no kernel."""
    y = x - shift if inverse else x + shift
    return y, y.new_zeros(y.shape[:batch_ndim], dtype=wide(y.dtype))
