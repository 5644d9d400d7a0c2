"""Layers one after another."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from fastflow import backend
from fastflow.layers.checkpoint import can_checkpoint, checkpointed
from fastflow.layers.coupling import AffineCoupling, SplineCoupling, run_couplings
from fastflow.layers.interface import apply, check_layer, other_events
from fastflow.layers.shaped import ShapedLayer


class Chain(nn.Module):
    """The composition of layers, listed from base to data.

    A layer is any module whose ``forward`` and ``inverse`` take ``(x, context)`` and return
    ``(output, logdet)``. A chain is indexed like a list, and ``chain[i] = layer`` replaces one.

    Args:
        checkpoint: Whether each layer keeps only its input for the backward pass, and runs again
            there. Gradients and running statistics stay the same.
    """

    def __init__(self, *layers: nn.Module, checkpoint: bool = False) -> None:
        super().__init__()
        if not layers:
            raise ValueError("Expected at least one layer; got none.")
        self.layers = nn.ModuleList(map(check_layer, layers))
        self.checkpoint = checkpoint

    def forward(self, u: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map base to data, and return the output and its logdet."""
        return self.run(u, context, inverse=False)

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map data to base, and return the output and its logdet."""
        return self.run(x, context, inverse=True)

    def run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        """Apply the layers in either direction."""
        layers: list[Any] = list(self.layers)
        if inverse:
            layers.reverse()
        recompute = self.checkpoint and can_checkpoint()
        logdet: Any = None
        for group in [[layer] for layer in layers] if recompute else groups(layers):
            if len(group) > 1:
                x, step = run_couplings(group, x, context, inverse)
            elif recompute and _saves_memory(group[0]):
                x, step = checkpointed(group[0], x, context, inverse)
            else:
                x, step = apply(group[0], x, context, inverse)
            logdet = step if logdet is None else _add(logdet, step)
        return x, logdet

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.layers)

    def __getitem__(self, index: int | slice) -> nn.Module:
        if isinstance(index, slice):
            return Chain(*self.layers[index], checkpoint=self.checkpoint)
        return self.layers[index]

    def __setitem__(self, index: int, layer: nn.Module) -> None:
        self.layers[index] = check_layer(layer)


def _add(logdet: Tensor, step: Tensor) -> Tensor:
    try:
        return logdet + step
    except RuntimeError as error:
        raise other_events(f"shapes {tuple(logdet.shape)} and {tuple(step.shape)}") from error


def _saves_memory(layer: nn.Module) -> bool:
    """Whether a layer would keep more than its input, and does not checkpoint by itself."""
    inside = list(layer.modules())
    if isinstance(layer, ShapedLayer) and len(inside) == 1:
        return False
    return not any(isinstance(module, Chain) and module.checkpoint for module in inside)


def groups(layers: Iterable[Any]) -> list[list[Any]]:
    """Gather the couplings that can hand their two parts on, without being called themselves."""
    groups: list[list[Any]] = []
    last = None
    for layer in layers:
        plain = type(layer) in (AffineCoupling, SplineCoupling) and backend.is_unhooked(layer)
        if plain and last is not None and layer.complements(last):
            groups[-1].append(layer)
        else:
            groups.append([layer])
        last = layer if plain else None
    return groups
