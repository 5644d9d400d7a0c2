"""Recognising a scale function by its values, since most are lambdas."""

import inspect
from collections.abc import Callable, Iterable
from types import ModuleType

import torch
from torch import Tensor, nn

from fastflow.adapters.probing import TOLERANCE
from fastflow.adapters.replacement import Unsupported
from fastflow.scales import ScaleMap


def recognise(log_scale: Callable[[Tensor], Tensor], maps: Iterable[ScaleMap]) -> ScaleMap | None:
    """The first of these maps that equals ``log_scale`` from −10⁶ to 10⁶, if any does."""
    sizes = torch.logspace(-3, 6, 400, dtype=torch.float64, device="cpu")
    raw = torch.cat([-sizes, sizes])
    values = log_scale(raw.clone())
    return next((m for m in maps if torch.allclose(m(raw), values, 0, TOLERANCE)), None)


def is_fixed(function: Callable[[Tensor], Tensor]) -> bool:
    """Whether today's values identify this function for good.

    One that reads a variable, such as a temperature, must be called each time instead.
    """
    if isinstance(function, nn.Module):
        if function.state_dict():
            raise Unsupported("its scale function has parameters or buffers")
        return False
    if _comes_from(function, "torch", "nflows", "glasflow", "FrEIA"):
        return True
    if not inspect.isfunction(function) or function.__defaults__ or function.__kwdefaults__:
        return False
    nonlocals, globals_, _, _ = inspect.getclosurevars(function)
    return not nonlocals and all(_comes_from(v, "torch", "math") for v in globals_.values())


def _comes_from(value: object, *packages: str) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in packages
    plain = inspect.isfunction(value) or inspect.isbuiltin(value)
    # A torch decorator, such as no_grad, keeps the module of the function that it wraps.
    return plain and (value.__module__ or "").partition(".")[0] in packages
