"""The map between pixel values and the real line."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastflow import shapes
from fastflow.layers.bounds import Bounds
from fastflow.layers.shaped import ShapedLayer


class Dequantize(ShapedLayer):
    """u = logit(margin + (1 − 2·margin)·(x + ½)/levels), for pixels x from 0 to levels − 1.

    Each whole number stands for the cell of width 1 around it. `inverse` first moves an image of
    whole numbers, of any dtype, to a uniformly random point of its cell, so that its log-density
    is on average a lower bound on the image's log-probability (Theis et al. 2016). Any other
    image is such a point already.

    Args:
        shape: The event shape (channels, *space).
        levels: The number of values that a pixel can take.
        margin: The share of the sigmoid's range that is left free at either end.
    """

    def __init__(self, shape: int | Sequence[int], levels: int = 256, margin: float = 0.05) -> None:
        super().__init__(shape)
        self.levels = shapes.as_size(levels, "levels", minimum=2)
        if not 0 <= margin < 0.5:
            raise ValueError(f"Expected a margin from 0 to below 0.5; got {margin}.")
        beyond = 0.5 + self.levels * margin / (1 - 2 * margin)
        self.bounds = Bounds((-beyond, self.levels - 1 + beyond), 1)

    def forward(self, u: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map base to data, and return the output, which is not rounded, and its logdet."""
        self._batch_shape(u, self.bounds.low)
        x, log_slope = self.bounds(u.unsqueeze(-1))
        return x.squeeze(-1), shapes.sum_event(log_slope, len(self.shape))

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map data to base, and return the output and its logdet."""
        integer = isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex())
        x = x.to(shapes.wide(self.bounds.low.dtype)) if integer else x
        self._batch_shape(x, self.bounds.low)
        dtype = self.bounds.low.dtype if integer else x.dtype
        x = x.to(shapes.wide(dtype))  # 16 bits would round the noise away
        whole = (x == x.round()).all(tuple(range(self.channel_dim, 0)), keepdim=True)
        x = torch.addcmul(x, _Noise.apply(x.detach()), whole)
        u, log_slope = self.bounds.inverse(x.unsqueeze(-1))
        return u.squeeze(-1).to(dtype), shapes.sum_event(log_slope, len(self.shape))

    def quantize(self, x: Tensor) -> Tensor:
        """The nearest pixel values: uint8 for up to 256 levels, and int64 beyond."""
        pixels = x.to(shapes.wide(x.dtype)).round().clamp(0, self.levels - 1)
        return pixels.to(torch.uint8 if self.levels <= 256 else torch.int64)

    def extra_repr(self) -> str:
        return f"shape={self.shape}, levels={self.levels}"


class _Noise(torch.autograd.Function):
    """Uniform noise of width 1, also under `vmap`, which by default refuses to draw any."""

    @staticmethod
    def forward(like: Tensor) -> Tensor:
        return torch.rand(like.shape, dtype=like.dtype, device=like.device) - 0.5

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved, as there is no gradient."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int], like: Tensor) -> tuple[Tensor, int]:
        return _Noise.apply(like), in_dims[0]
