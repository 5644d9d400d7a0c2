"""Whether a module is ours through and through, so that a shortcut cannot skip a user's code."""

from torch import nn

from fastflow import backend, scales
from fastflow.layers.coupling import Coupling

_TORCH_TYPES = (nn.ModuleList, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def is_own(module: nn.Module) -> bool:
    """Whether nothing in this module was written, subclassed or hooked by a user."""
    return all(map(_is_own_alone, backend.modules(module)))


def _is_own_alone(module: nn.Module) -> bool:
    kind = type(module)
    if not (kind.__module__.startswith("fastflow.") or kind in _TORCH_TYPES):
        return False
    if isinstance(module, Coupling):
        scale_map = getattr(module.transform, "scale_map", None)
        if scale_map is not None and type(scale_map) not in scales.FUSED:
            return False
    return backend.is_unhooked(module)
