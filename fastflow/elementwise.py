"""Cheaper forms of elementwise steps for eager CPU tensors. All others get torch's usual ones."""

import functools
import math
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fastflow import backend

LARGE = 2**12
"""The number of elements from which arithmetic takes longer than calling it."""


def scalar(value: float, like: Tensor) -> Tensor | float:
    """A number to combine with ``like``.

    Torch makes a float64 tensor of a Python number and converts that, in the backward pass too.
    On a small float32 tensor this takes longer than the arithmetic.
    """
    return _float32(value) if _is_eager_float32(like) else value


def zero_under(mask: Tensor, x: Tensor) -> Tensor:
    """``x`` with zeros where ``mask`` is True, even in place of NaN."""
    if _is_eager_float32(x) and x.numel() >= max(LARGE, 2 * mask.numel()):
        return backend.where_positive(mask.logical_not().float(), x)
    return torch.where(mask, scalar(0, x), x)


def tanh(x: Tensor, gain: float, height: float) -> Tensor:
    """height · tanh(gain · x). A sigmoid is quicker, but its error near 0 grows with the height."""
    if not _is_eager_float32(x):
        return torch.tanh(x * gain) * height
    if x.numel() < LARGE or abs(height) > 4:
        return (x if gain == 1 else x * _float32(gain)).tanh() * _float32(height)
    return _float32(-height).add((x * _float32(2 * gain)).sigmoid_(), alpha=2 * height)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)). On a CPU, torch's log1p takes longer than all of these steps together."""
    if not _is_eager_float32(x) or x.numel() < LARGE:
        return F.softplus(x)
    excess = (x - 20).relu_()
    power = (x - excess).exp_()
    total = power + 1
    with torch.no_grad():  # what rounding the total took from its logarithm
        lost = (1 - total).add_(power).div_(total)
    return total.log().add_(lost).add_(excess)


def logsigmoid(x: Tensor) -> Tensor:
    """log(sigmoid(x)), which torch computes with log1p too."""
    return -softplus(-x) if _is_eager_float32(x) and x.numel() >= LARGE else F.logsigmoid(x)


def softsign(x: Tensor, bound: float) -> Tensor:
    """x / (1 + |x| / bound)."""
    if _is_eager_float32(x):
        return x / _float32(1.0).add(x.abs(), alpha=1 / bound)
    return x / (x.abs() / bound + 1)


def cumulative_softmax(x: Tensor) -> Tensor:
    """The running sums of a softmax along dimension 1. It may overwrite ``x``.

    torch's own cumsum is not vectorised.
    """
    if not _is_eager_float32(x) or x.numel() < LARGE * x.shape[1]:
        return x.softmax(1).cumsum(1)
    if x.requires_grad:
        return torch.stack(list(accumulate(x.softmax(1).unbind(1))), 1)
    sums = x.sub_(x.amax(1, keepdim=True)).mul_(1 / math.log(2)).exp2_().split(1, 1)
    for before, current in pairwise(sums):
        current.add_(before)
    return x.mul_(sums[-1].reciprocal())


def _is_eager_float32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype is torch.float32 and backend.is_plain(x)


@functools.lru_cache(256)
def _float32(value: float) -> Tensor:
    with torch.inference_mode(False):  # or autograd could not save it later
        return torch.tensor(value, dtype=torch.float32, device="cpu")
