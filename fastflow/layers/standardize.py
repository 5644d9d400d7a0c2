"""The fixed affine map between raw columns and standard ones."""

import torch
from torch import Tensor, nn

from fastflow import shapes


class Standardize(nn.Module):
    """x = u·scale + loc, element by element. It starts as the identity, and `fit` sets it."""

    loc: Tensor
    scale: Tensor

    def __init__(self, shape: shapes.Shape) -> None:
        super().__init__()
        self.register_buffer("loc", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, u: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logdet = self.log_volume().expand(shapes.batch_shape(u, self.scale.shape))
        return self.restore(u), logdet

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logdet = (-self.log_volume()).expand(shapes.batch_shape(x, self.scale.shape))
        return self.standardize(x), logdet

    def restore(self, u: Tensor) -> Tensor:
        """The forward map, without its logdet."""
        return torch.addcmul(self.loc, u, self.scale)

    def standardize(self, x: Tensor) -> Tensor:
        """The inverse, without its logdet."""
        return (x - self.loc) / self.scale

    def log_volume(self) -> Tensor:
        """The forward logdet, which all samples share."""
        scale = self.scale
        return scale.to(shapes.wide(scale.dtype)).log().sum()

    def is_identity(self) -> bool:
        return bool((self.loc == 0).all() and (self.scale == 1).all())

    @torch.no_grad()
    def set(self, loc: Tensor, scale: Tensor) -> None:
        self.loc.copy_(loc)
        self.scale.copy_(scale)
