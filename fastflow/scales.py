"""Scale maps, which turn a network's raw output r into a log-scale inside the kernel.

Any other elementwise callable serves as a ``scale_map`` too; it is applied in torch first.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastflow.elementwise import scalar, softplus, tanh

__all__ = ["Atan", "LogSigmoid", "LogSoftplus", "ScaleMap", "Softsign", "Tanh"]


@dataclass(frozen=True)
class ScaleMap(ABC):
    """A map that the kernels know by its class's name and its fields."""

    @abstractmethod
    def __call__(self, raw: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _Bounded(ScaleMap):
    """An odd map with the given slope at 0 that tends to ±bound."""

    bound: float = 3.0
    slope: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.bound < math.inf and math.isfinite(self.slope)):
            raise ValueError(f"Expected a finite, positive bound and a finite slope; got {self}.")


class Tanh(_Bounded):
    """bound · tanh(slope · r / bound). The layers' default."""

    def __call__(self, raw: Tensor) -> Tensor:
        return tanh(raw, self.slope / self.bound, self.bound)


class Atan(_Bounded):
    """c · atan(slope · r / c), with c = 2 · bound / π."""

    def __call__(self, raw: Tensor) -> Tensor:
        height = 2 * self.bound / math.pi
        return torch.atan(raw * (self.slope / height)) * height


class Softsign(_Bounded):
    """slope · r / (1 + |slope · r| / bound)."""

    def __call__(self, raw: Tensor) -> Tensor:
        return F.softsign(raw * (self.slope / self.bound)) * self.bound


@dataclass(frozen=True)
class LogSigmoid(ScaleMap):
    """power · log(sigmoid(r + shift) + floor)."""

    shift: float = 0.0
    floor: float = 0.0
    power: float = 1.0

    def __call__(self, raw: Tensor) -> Tensor:
        raw = raw + self.shift
        log_scale = torch.log(torch.sigmoid(raw) + self.floor) if self.floor else F.logsigmoid(raw)
        return log_scale if self.power == 1 else log_scale * self.power


@dataclass(frozen=True)
class LogSoftplus(ScaleMap):
    """log(min(softplus(r) + floor, ceiling))."""

    floor: float = 1e-3
    ceiling: float = math.inf

    def __call__(self, raw: Tensor) -> Tensor:
        scale = softplus(raw) + scalar(self.floor, raw)
        return torch.log(scale if self.ceiling == math.inf else scale.clamp(max=self.ceiling))


FUSED = (Tanh, Atan, Softsign, LogSigmoid, LogSoftplus)
"""The exact types that the kernels compute. A subclass may differ, so it runs in torch."""
