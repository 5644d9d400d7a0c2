"""Boolean masks. True is kept and feeds the conditioner; ``~mask`` is the complement."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastflow.shapes import as_channels_and_space, as_size

__all__ = ["alternating", "channels", "checkerboard", "halves"]


def halves(features: int) -> Tensor:
    """Keep the first ``features // 2`` elements."""
    features = as_size(features, "features")
    return torch.arange(features) < features // 2


def alternating(features: int) -> Tensor:
    """Keep elements 0, 2, 4, ..."""
    features = as_size(features, "features")
    return torch.arange(features) % 2 == 0


def checkerboard(shape: Sequence[int]) -> Tensor:
    """Keep the sites whose coordinates have an even sum, in every channel.

    For ``shape = (channels, *space)``, the mask has the same shape.
    """
    count, *space = as_channels_and_space(shape, least_dims=1)
    coordinates = torch.meshgrid([torch.arange(size) for size in space], indexing="ij")
    return (torch.stack(coordinates).sum(0) % 2 == 0).expand(count, *space).clone()


def channels(shape: Sequence[int]) -> Tensor:
    """Keep the first half of the channels.

    For ``shape = (channels, *space)``, the mask has shape ``(channels, 1, ..., 1)``.
    """
    count, *space = as_channels_and_space(shape)
    return halves(count).view(count, *[1] * len(space))
