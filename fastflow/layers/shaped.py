"""What the layers that are built from an event shape share."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from fastflow import shapes


class ShapedLayer(nn.Module):
    """A layer on events of shape (channels, *space), where a spatial size of 1 fits any size.

    Rows of features are events with channels and no space.
    """

    def __init__(self, shape: int | Sequence[int]) -> None:
        super().__init__()
        self.shape = shapes.as_channels_and_space(shape)
        self.channel_dim = -len(self.shape)

    def forward(self, u: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map base to data, and return the output and its logdet."""
        return self._run(u, context, inverse=False)

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map data to base, and return the output and its logdet."""
        return self._run(x, context, inverse=True)

    def extra_repr(self) -> str:
        return f"shape={self.shape}"

    def _run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Either direction. A layer whose two have little in common overrides them instead."""
        raise NotImplementedError

    def _batch_shape(self, x: Tensor, own: Tensor | None = None) -> shapes.Shape:
        """Check an input, also against one of the layer's tensors, and return its batch shape."""
        shapes.check_floating(x)
        if own is not None and own.device != x.device:
            raise ValueError(f"Expected the layer on x's device, {x.device}; got {own.device}.")
        event = x.shape[self.channel_dim :]
        if event != self.shape and not (
            shapes.fits(self.shape, event) and event[0] == self.shape[0]
        ):
            raise ValueError(f"Expected x with events of shape {self.shape}; got {tuple(x.shape)}.")
        return x.shape[: self.channel_dim]

    def _at_every_site(self, logdet: Tensor, x: Tensor) -> Tensor:
        """Each sample's logdet, from the one that all of its sites share."""
        batch = x.shape[: self.channel_dim]
        return (logdet * math.prod(x.shape[len(batch) + 1 :])).expand(batch)
