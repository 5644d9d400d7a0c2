"""A fixed reordering of the channels."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastflow import inputs, shapes
from fastflow.layers.shaped import ShapedLayer


class Permute(ShapedLayer):
    """Channel i of x is channel ``order[i]`` of u.

    Args:
        shape: The number of features, or an event shape (channels, *space).
        order: Each channel's index, once. The default is a random order.
    """

    order: Tensor

    def __init__(self, shape: int | Sequence[int], order: Tensor | ArrayLike | None = None) -> None:
        super().__init__(shape)
        count = self.shape[0]
        given = torch.randperm(count) if order is None else inputs.as_tensor(order, "order")
        if given.ndim != 1 or sorted(given.tolist()) != list(range(count)):
            raise ValueError(f"Expected an order with each of 0 to {count - 1} once; got {given}.")
        self.register_buffer("order", torch.empty(count, dtype=torch.long).copy_(given))

    def _run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        order = self.order.argsort() if inverse else self.order
        logdet = x.new_zeros(self._batch_shape(x, order), dtype=shapes.wide(x.dtype))
        dim = self.channel_dim
        if x.stride(dim) == 1:  # channels-last stays so
            return x.movedim(dim, -1).index_select(-1, order).movedim(-1, dim), logdet
        return x.index_select(dim, order), logdet
