"""An invertible matrix on the channels."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastflow import shapes
from fastflow.layers.shaped import ShapedLayer


class LULinear(ShapedLayer):
    """u = P·L·U·x at every site: a linear layer, or Glow's invertible 1×1 convolution.

    P is a fixed permutation with signs, L is lower triangular with a diagonal of ones, and U is
    upper triangular with a positive diagonal. A new layer is a random rotation or reflection.
    ``factors`` holds L below its diagonal, U above it, and the log of U's diagonal on it.

    Args:
        shape: The number of features, or an event shape (channels, *space).
    """

    pivots: Tensor

    def __init__(self, shape: int | Sequence[int]) -> None:
        super().__init__(shape)
        pivots, lower, upper = torch.linalg.lu(nn.init.orthogonal_(torch.empty(self.shape[:1] * 2)))
        signs = upper.diagonal().sign()
        lower, upper = signs[:, None] * lower * signs, signs[:, None] * upper
        factors = lower.tril(-1) + upper.triu(1) + upper.diagonal().log().diag()
        self.factors = nn.Parameter(factors.contiguous())
        self.register_buffer("pivots", (pivots * signs).contiguous())

    def _run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        self._batch_shape(x, self.pivots)
        dtype = torch.promote_types(x.dtype, self.factors.dtype)
        matrix, logdet = compose(self.factors.to(shapes.wide(dtype)), self.pivots, inverse)
        y = multiply(matrix, x, None, self.channel_dim)
        return y.to(dtype), self._at_every_site(logdet, x)


def compose(factors: Tensor, pivots: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    """One direction's matrix, or a stack of them, and the sum of their logdets."""
    pivots, log_diagonal = pivots.to(factors.dtype), factors.diagonal(0, -2, -1)
    upper = factors.triu(1) + log_diagonal.exp().diag_embed()
    if inverse:
        with _full_precision(factors):
            return pivots @ (factors.tril(-1) @ upper + upper), log_diagonal.sum()
    solve = torch.linalg.solve_triangular
    matrix = solve(upper, solve(factors, pivots.mT, upper=False, unitriangular=True), upper=True)
    return matrix, -log_diagonal.sum()


def multiply(matrix: Tensor, x: Tensor, bias: Tensor | None, dim: int) -> Tensor:
    """matrix·x + bias along the negative dimension ``dim``, in ``x``'s memory format.

    A convolution would do, but on a GPU it rounds to tf32.
    """
    x = x.to(matrix.dtype)
    with _full_precision(x):
        if dim == -1 or x.stride(dim) == 1:
            return F.linear(x.movedim(dim, -1), matrix, bias).movedim(-1, dim)
        sites = x.reshape(-1, x.shape[dim], math.prod(x.shape[dim + 1 :]))
        matrices = matrix.expand(sites.shape[0], -1, -1)
        y = matrices.bmm(sites) if bias is None else torch.baddbmm(bias[:, None], matrices, sites)
        return y.view(x.shape)


def _full_precision(x: Tensor) -> AbstractContextManager:
    """A product in 16 bits would be too coarse for the other direction to undo."""
    device = "cpu" if x.is_meta else x.device.type
    return (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else nullcontext()
    )
