"""The multi-scale split, which lets half of the channels skip the coarser layers."""

from collections.abc import Sequence

from torch import Tensor, nn

from fastflow import shapes
from fastflow.functional.packing import merge
from fastflow.layers.interface import apply, check_layer
from fastflow.layers.shaped import ShapedLayer


class Split(ShapedLayer):
    """Pass the first ``channels // 2`` channels unchanged, and apply a layer to the others.

    As the first layer of a `Chain`, it sends those channels straight to the base density
    (Dinh et al. 2017).

    Args:
        shape: The number of features, or an event shape (channels, *space).
        layer: A layer or a `Chain` on events of shape ``Split.inner_shape(shape)``.
    """

    def __init__(self, shape: int | Sequence[int], layer: nn.Module) -> None:
        super().__init__(shape)
        self.layer = check_layer(layer)

    @staticmethod
    def inner_shape(shape: int | Sequence[int]) -> shapes.Shape:
        """The shape of the part that the layer gets."""
        channels, *space = shapes.as_channels_and_space(shape)
        return (channels - channels // 2, *space)

    def _run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        self._batch_shape(x)
        dim, half, ndim = self.channel_dim, self.shape[0] // 2, len(self.shape)
        moved, logdet = apply(
            self.layer, x.narrow(dim, half, self.shape[0] - half), context, inverse
        )
        batch = moved.shape[:dim]  # a context may have enlarged it
        x, moved = shapes.as_rows(x, batch, ndim), shapes.as_rows(moved, batch, ndim)
        y = merge(x[:, :half], moved, slice(0, half, 1), slice(half, None, 1), x)
        return shapes.from_rows(y, batch), logdet
