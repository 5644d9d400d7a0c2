"""The default conditioner for rows of features."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastflow.backend import is_unhooked, weight_and_bias
from fastflow.nets import products
from fastflow.shapes import as_shape


class Dense(nn.Linear):
    """A linear layer and, if asked for, the ReLU after it."""

    def __init__(self, inputs: int, outputs: int, relu: bool) -> None:
        self.relu = relu
        super().__init__(inputs, outputs)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.in_features, 1)) if self.relu else 0.0
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        y = F.linear(x if x.dtype == weight.dtype else x.to(weight.dtype), weight, self.bias)
        return y.relu_() if self.relu else y

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, relu={self.relu}"


class MLP(nn.Sequential):
    """A ReLU network on the kept features followed by the flattened context."""

    def __init__(self, inputs: int, outputs: int, hidden: Sequence[int] = (64, 64)) -> None:
        sizes = (inputs, *as_shape(hidden, "hidden"))
        hidden_layers = [Dense(*pair, relu=True) for pair in pairwise(sizes)]
        super().__init__(*hidden_layers, Dense(sizes[-1], outputs, relu=False))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        return self.bind(x)(x, context).contiguous()

    def bind(self, like: Tensor) -> Callable[..., Tensor]:
        """`forward` for the rows of ``like``, with its look-ups done, and in any memory order."""
        parameters = self._bare_parameters()
        network = products.route(like, parameters) if parameters else None

        def run(x: Tensor, context: Tensor | None = None) -> Tensor:
            if context is not None:
                x = torch.cat([x, context.unsqueeze(-1).flatten(1)], 1)
            if network is None:
                for layer in self:
                    x = layer(x)
                return x
            dtype = parameters[0].dtype
            return network(x if x.dtype is dtype else x.to(dtype), parameters)

        return run

    def __getitem__(self, index: int | slice) -> nn.Module:  # type: ignore[override]
        """A layer, or for a slice a plain ``nn.Sequential`` of the same layers."""
        return nn.Sequential(*self)[index]

    def _bare_parameters(self) -> list[Tensor]:
        """Each layer's weight and bias, or none if a layer was changed or hooked."""
        parameters: list[Tensor] = []
        last = len(self) - 1
        for i, layer in enumerate(self):
            if type(layer) is not Dense or layer.relu != (i < last) or not is_unhooked(layer):
                return []
            weight, bias = weight_and_bias(layer)
            if bias is None:
                return []
            parameters += weight, bias
        return parameters
