"""The default conditioner for signals, images and lattices."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastflow import backend, shapes


class ConvNet(nn.Module):
    """A ReLU network of convolutions of size 3, from (rows, inputs, *space) to the same space.

    Args:
        inputs: The number of input channels, which may be 0.
        outputs: The number of output channels.
        hidden: The numbers of hidden channels.
        dims: The number of spatial dimensions, from 1 to 3.
        context: The size or event shape of the context, or 0 for none. One with ``1 + dims``
            dimensions is an image, which joins the input as more channels. Any other is
            flattened, and seen by every site.
        periodic: Whether space wraps around. Otherwise it is padded with zeros.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        *,
        dims: int = 2,
        context: int | Sequence[int] = 0,
        periodic: bool = False,
    ) -> None:
        super().__init__()
        if dims not in (1, 2, 3):
            raise ValueError(
                "Expected 1 to 3 spatial dimensions for the default conditioner; "
                f"got {dims}. Pass a conditioner of your own."
            )
        self.inputs, self.outputs, self.periodic = inputs, outputs, periodic
        if (event := shapes.as_context_shape(context)) is not None:
            inputs += event[0] if len(event) == 1 + dims else math.prod(event)
        # A convolution needs a channel on either side: `forward` makes one up, or drops it.
        sizes = (max(inputs, 1), *shapes.as_shape(hidden, "hidden"), max(outputs, 1))
        conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
        padding = 0 if periodic else 1
        self.layers = nn.ModuleList(conv(*pair, 3, padding=padding) for pair in pairwise(sizes))
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        rows, channels, *space = x.shape
        if channels != self.inputs:
            raise ValueError(
                f"Expected {self.inputs} input channels for the default conditioner; got "
                f"{channels}. It takes their number from the mask: give `keep` all its channels."
            )
        layers: list[Any] = list(self.layers)
        *hidden, last = layers
        dtype = last.bias.dtype
        x = x if x.dtype == dtype else x.to(dtype)
        if context is not None:
            x = _join(x, context.to(dtype))
        if x.shape[1] == 0:
            x = x.new_ones((rows, 1, *space))
        if self.periodic:
            # Wrapping the narrow input once, for all layers, saves copying each wide activation.
            x = _wrap(x, len(layers))
        # For planes on a CPU, channels-last spares oneDNN from reordering each wide activation.
        reorder = x.is_cpu and len(space) == 2 and x.stride(1) != 1 and backend.is_plain()
        if reorder:
            x = x.clone(memory_format=torch.channels_last)
        for layer in hidden:
            x = F.relu(layer(x), inplace=backend.is_unhooked(layer))
        x = last(x).contiguous() if reorder else last(x)
        return x if self.outputs else x[:, :0]

    def extra_repr(self) -> str:
        return f"periodic={self.periodic}"


def _join(x: Tensor, context: Tensor) -> Tensor:
    """The channels of ``x``, then those of the context, in ``x``'s memory format."""
    space = x.shape[2:]
    if context.ndim != x.ndim:
        context = context.unsqueeze(-1).flatten(1)[(..., *[None] * len(space))]
    elif not shapes.fits(context.shape[2:], space):
        raise ValueError(
            f"Expected an image context of x's spatial size, {tuple(space)}; "
            f"got {tuple(context.shape[2:])}."
        )
    context = context.expand(-1, -1, *space)
    if x.stride(1) == 1:
        return torch.cat([x.movedim(1, -1), context.movedim(1, -1)], -1).movedim(-1, 1)
    return torch.cat([x, context], 1)


def _wrap(x: Tensor, margin: int) -> Tensor:
    """Continue every spatial dimension periodically, by ``margin`` sites at both ends."""
    for dim in range(2, x.ndim):
        periods = -(-margin // x.shape[dim])
        tiled = x if periods == 1 else torch.cat([x] * periods, dim)
        x = torch.cat([tiled.narrow(dim, -margin, margin), x, tiled.narrow(dim, 0, margin)], dim)
    return x
