"""Trading space for channels."""

from collections.abc import Sequence

from torch import Tensor, nn

from fastflow import shapes
from fastflow.layers.interface import apply, check_layer
from fastflow.layers.shaped import ShapedLayer


class Squeeze(ShapedLayer):
    """Apply a layer to the input with each block of 2 × … × 2 sites moved into the channels.

    The layer sees (4·C, H/2, W/2) of an image (C, H, W), in the order of `pixel_unshuffle`.
    Its output is moved back, so that base and data keep one shape.

    Args:
        shape: The event shape (channels, *space), with even spatial sizes.
        layer: A layer or a `Chain` on events of shape ``Squeeze.inner_shape(shape)``.
        context: The context's event shape. An image context is squeezed along with the input;
            any other reaches the layer as it is, and need not be declared.
    """

    def __init__(
        self, shape: Sequence[int], layer: nn.Module, *, context: int | Sequence[int] = 0
    ) -> None:
        super().__init__(shape)
        self.inner_shape(self.shape)
        self.layer = check_layer(layer)
        event = shapes.as_context_shape(context)
        self.image_context = event if event and len(event) == len(self.shape) else None
        if self.image_context and self.image_context[1:] != self.shape[1:]:
            raise ValueError(
                f"Expected an image context of spatial size {self.shape[1:]}; got shape {event}."
            )

    @staticmethod
    def inner_shape(shape: Sequence[int]) -> shapes.Shape:
        """The shape that squeezing makes of an event shape."""
        channels, *space = shape
        if not space or any(size % 2 for size in space):
            raise ValueError(
                f"Expected a shape (channels, *space) with even spatial sizes; got {tuple(shape)}."
            )
        return (channels * 2 ** len(space), *(size // 2 for size in space))

    def _run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        self._batch_shape(x)
        dims = len(self.shape) - 1
        if self.image_context:
            shapes.context_batch(context, self.image_context)
            assert context is not None
            context = _squeeze(context, dims)
        y, logdet = apply(self.layer, _squeeze(x, dims), context, inverse)
        return _unsqueeze(y, dims), logdet


def _squeeze(x: Tensor, dims: int) -> Tensor:
    first = x.ndim - dims
    halved = [n for size in x.shape[first:] for n in (size // 2, 2)]
    blocks = x.reshape(*x.shape[:first], *halved)
    blocks = blocks.movedim(tuple(range(1 - 2 * dims, 0, 2)), tuple(range(-2 * dims, -dims)))
    if x.stride(first - 1) == 1:  # channels-last stays so
        blocks = blocks.movedim(tuple(range(-dims, 0)), tuple(range(first - 1, x.ndim - 1)))
        return blocks.flatten(-dims - 1).movedim(-1, first - 1)
    return blocks.flatten(first - 1, -dims - 1)


def _unsqueeze(x: Tensor, dims: int) -> Tensor:
    first = x.ndim - dims
    channels = x.shape[first - 1] // 2**dims
    space = [2 * size for size in x.shape[first:]]
    blocks = x.unflatten(first - 1, (channels, *[2] * dims))
    blocks = blocks.movedim(tuple(range(-2 * dims, -dims)), tuple(range(1 - 2 * dims, 0, 2)))
    if x.stride(first - 1) == 1:
        blocks = blocks.movedim(first - 1, -1)
        return blocks.reshape(*x.shape[: first - 1], *space, channels).movedim(-1, first - 1)
    return blocks.reshape(*x.shape[: first - 1], channels, *space)
