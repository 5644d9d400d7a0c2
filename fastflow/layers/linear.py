"""An invertible matrix on the channels."""

from collections.abc import Sequence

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

    def forward(self, u: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map base to data, and return the output and its logdet."""
        return self._run(u, inverse=False)

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map data to base, and return the output and its logdet."""
        return self._run(x, inverse=True)

    def _run(self, x: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        self._batch_shape(x)
        dtype = torch.promote_types(x.dtype, self.factors.dtype)
        factors, pivots = self.factors.to(shapes.wide(dtype)), self.pivots.to(shapes.wide(dtype))
        log_diagonal = factors.diagonal()
        upper = factors.triu(1) + log_diagonal.exp().diag()
        # A product in 16 bits would be too coarse for the other direction to undo.
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            if inverse:
                matrix = pivots @ torch.addmm(upper, factors.tril(-1), upper)
            else:
                solve = torch.linalg.solve_triangular
                matrix = solve(factors, pivots.T, upper=False, unitriangular=True)
                matrix = solve(upper, matrix, upper=True)
            y = self._multiply(matrix, x.to(matrix.dtype))
        logdet = log_diagonal.sum()
        return y.to(dtype), self._at_every_site(logdet if inverse else -logdet, x)

    def _multiply(self, matrix: Tensor, x: Tensor) -> Tensor:
        """The product in ``x``'s memory format. A convolution would round to tf32 on a GPU."""
        dim = self.channel_dim
        if dim == -1 or x.stride(dim) == 1:
            return F.linear(x.movedim(dim, -1), matrix).movedim(-1, dim)
        sites = x.flatten(dim + 1)
        # Expanded, or matmul would transpose and copy x to make one large product of it.
        return (matrix.expand(*sites.shape[:-1], -1) @ sites).view(x.shape)
