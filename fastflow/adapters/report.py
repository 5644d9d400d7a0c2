"""What `accelerate` did, and the way back."""

from collections import defaultdict

from torch import nn

from fastflow.adapters.replacement import restore


class Report:
    """The layers that `accelerate` found, by their names in ``model.named_modules()``.

    Attributes:
        replaced: The class name of each layer that runs through fastflow.
        skipped: The reason why each other layer stays as it is.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self._layers: list[nn.Module] = []

    def add_replaced(self, name: str, layer: nn.Module) -> None:
        self.replaced[name] = type(layer).__name__
        self._layers.append(layer)

    def undo(self) -> None:
        """Give every replaced layer its library's own class again. Weights stay as they are."""
        for layer in self._layers:
            restore(layer)

    def __repr__(self) -> str:
        if not self.replaced and not self.skipped:
            return "Found no coupling layer of nflows, glasflow, zuko, normflows or FrEIA."
        lines = _section("Replaced", self.replaced)
        return "\n".join(lines + _section("Skipped", self.skipped) if self.skipped else lines)


def _section(verb: str, layers: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, text in layers.items():
        groups[text].append(name or "(the model itself)")
    lines = [f"{verb} {len(layers)} layer{'' if len(layers) == 1 else 's'}{':' if layers else '.'}"]
    for text, names in groups.items():
        lines += [f"  {text}", *(f"    {name}" for name in names)]
    return lines
