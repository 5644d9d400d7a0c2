"""The default conditioner for images and lattices."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from fastflow.shapes import Shape, as_shape


class ConvNet(nn.Module):
    """A ReLU network of convolutions of size 3, which keeps the size of its input."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        *,
        dims: int = 2,
        context: Shape | None = None,
        periodic: bool = False,
    ) -> None:
        super().__init__()
        conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
        sizes = (inputs + (context[0] if context else 0), *as_shape(hidden, "hidden"), outputs)
        mode = "circular" if periodic else "zeros"
        self.layers = nn.ModuleList(
            conv(*p, 3, padding=1, padding_mode=mode) for p in pairwise(sizes)
        )
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        if context is not None:
            context = context[(..., *[None] * (x.ndim - context.ndim))]
            x = torch.cat([x, context.expand(-1, -1, *x.shape[2:])], 1)
        *hidden, last = self.layers
        for layer in hidden:
            x = layer(x).relu_()
        return last(x)
