"""Finding the layers of other libraries in a model."""

import importlib

from torch import nn

from fastflow.adapters.replacement import Replacement, Unsupported, replace, review
from fastflow.adapters.report import Report

LIBRARIES = ("nflows", "glasflow", "zuko", "normflows", "FrEIA")
"""Each has a module here, with its ``REPLACEMENTS`` and the ``RELATIVES`` that a report names."""


def accelerate(model: nn.Module) -> Report:
    """Make the coupling layers of nflows, glasflow, zuko, normflows and FrEIA use fastflow.

    The model is changed in place and computes the same function, with the same parameters and
    the same ``state_dict``. Each layer is first compared with its library's own arithmetic, and
    stays as it is if the two differ. A second call changes nothing and gives the same report.

    Args:
        model: Any module. Layers are found at any depth.

    Returns:
        What was replaced, what was skipped and why, and a way back: print it, or call ``undo()``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, such as a flow or an sbi posterior's "
            f"posterior_estimator; got {type(model).__name__}."
        )
    report = Report()
    for name, layer in model.named_modules():
        if isinstance(layer, Replacement):
            review(layer)
        try:
            if not isinstance(layer, Replacement) and (replacement := _replacement(type(layer))):
                replace(layer, replacement)
        except Unsupported as reason:
            report.skipped[name] = str(reason)
        if isinstance(layer, Replacement):
            report.add_replaced(name, layer)
    return report


def _replacement(kind: type) -> type[Replacement] | None:
    """The replacement for this exact type, or None for a module that is no coupling at all."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    try:
        adapters = [
            importlib.import_module(f"fastflow.adapters.{library.lower()}")
            for library in LIBRARIES
            if library in packages
        ]
    except (ImportError, AttributeError) as error:
        raise Unsupported(f"this version of its library is not covered ({error})") from None
    known = {new.original: new for adapter in adapters for new in adapter.REPLACEMENTS}
    if kind in known:
        return known[kind]
    for base in kind.__mro__:
        if base in known:
            raise Unsupported(f"{kind.__name__} is a subclass of {base.__name__}, and may differ")
    if any(issubclass(kind, adapter.RELATIVES) for adapter in adapters):
        raise Unsupported(f"{kind.__name__} is not covered")
    return None
