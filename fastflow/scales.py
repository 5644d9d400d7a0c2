"""Scale maps, which turn a network's raw output r into a log-scale inside the kernel.

Any other elementwise callable serves as a ``scale_map`` too; it is applied in torch first.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real

from torch import Tensor

from fastflow.elementwise import logsigmoid, scalar, softplus, softsign, tanh

__all__ = ["Atan", "LogSigmoid", "LogSoftplus", "ScaleMap", "Softsign", "Tanh"]


@dataclass(frozen=True)
class ScaleMap(ABC):
    """A map that the kernels know by its class's name and its fields."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items() if type(self) in FUSED else ():
            if not isinstance(value, Real):
                raise TypeError(
                    f"Expected a number for {name}; got {type(value).__name__}. "
                    "For a scale_map that learns, pass a module."
                )
            object.__setattr__(self, name, float(value))

    @abstractmethod
    def __call__(self, raw: Tensor) -> Tensor: ...

    def negated(self, raw: Tensor) -> Tensor:
        """−s, for the inverse."""
        return -self(raw)

    def scale(self, raw: Tensor) -> Tensor | None:
        """exp(s), if the map computes that first and then takes its logarithm."""
        return None


@dataclass(frozen=True)
class _Bounded(ScaleMap):
    """An odd map with the given slope at 0 that tends to ±bound."""

    bound: float = 3.0
    slope: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.bound < math.inf and math.isfinite(self.slope)):
            raise ValueError(f"Expected a finite, positive bound and a finite slope; got {self}.")


class Tanh(_Bounded):
    """bound · tanh(slope · r / bound). The layers' default."""

    def __call__(self, raw: Tensor) -> Tensor:
        return tanh(raw, self.slope / self.bound, self.bound)

    def negated(self, raw: Tensor) -> Tensor:
        return tanh(raw, self.slope / self.bound, -self.bound)


class Atan(_Bounded):
    """c · atan(slope · r / c), with c = 2 · bound / π."""

    def __call__(self, raw: Tensor) -> Tensor:
        height = 2 * self.bound / math.pi
        if not math.isclose(self.slope, height, rel_tol=1e-15):
            raw = raw * scalar(self.slope / height, raw)
        return raw.atan() * scalar(height, raw)


class Softsign(_Bounded):
    """slope · r / (1 + |slope · r| / bound)."""

    def __call__(self, raw: Tensor) -> Tensor:
        raw = raw if self.slope == 1 else raw * self.slope
        return softsign(raw, self.bound)


@dataclass(frozen=True)
class LogSigmoid(ScaleMap):
    """power · log(sigmoid(r + shift) + floor)."""

    shift: float = 0.0
    floor: float = 0.0
    power: float = 1.0

    def __call__(self, raw: Tensor) -> Tensor:
        if self.floor:
            log_scale = self._floored(raw).log()
        else:
            log_scale = logsigmoid(raw + scalar(self.shift, raw))
        return log_scale if self.power == 1 else log_scale * scalar(self.power, raw)

    def scale(self, raw: Tensor) -> Tensor | None:
        return self._floored(raw) if self.floor and self.power == 1 else None

    def _floored(self, raw: Tensor) -> Tensor:
        return (raw + scalar(self.shift, raw)).sigmoid_() + scalar(self.floor, raw)


@dataclass(frozen=True)
class LogSoftplus(ScaleMap):
    """log(min(softplus(r) + floor, ceiling))."""

    floor: float = 1e-3
    ceiling: float = math.inf

    def __call__(self, raw: Tensor) -> Tensor:
        return self.scale(raw).log()

    def scale(self, raw: Tensor) -> Tensor:
        scale = softplus(raw) + scalar(self.floor, raw)
        return scale if self.ceiling == math.inf else scale.clamp(max=self.ceiling)


FUSED = (Tanh, Atan, Softsign, LogSigmoid, LogSoftplus)
"""The exact types that the kernels compute. A subclass may differ, so it runs in torch."""
