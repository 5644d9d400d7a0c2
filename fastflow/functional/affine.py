"""The affine transform, x·exp(s) + t."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fastflow import scales
from fastflow.elementwise import scalar
from fastflow.functional.coupling import broadcast_parameter, check_input, couple
from fastflow.functional.transform import Parameters, Transform


@dataclass(frozen=True)
class Affine(Transform):
    """x·exp(s) + shift_gain·t, with s = scale_map(r). Its parts are (r, t).

    Attributes:
        scale_map: The map from r to s, or None for s = r.
        shift_first: Whether packed parameters hold t before r.
        shift_gain: A constant factor on t.
    """

    scale_map: Callable[[Tensor], Tensor] | None = None
    shift_first: bool = False
    shift_gain: float = 1.0

    kernel = "affine"

    def __post_init__(self) -> None:
        if self.scale_map is not None and (
            not callable(self.scale_map) or isinstance(self.scale_map, type)
        ):
            raise TypeError(
                "Expected a scale_map such as scales.Tanh(), another callable, or None; "
                f"got {self.scale_map!r}."
            )

    @property
    def count(self) -> int:
        return 2

    def parts(self, packed: Tensor) -> Sequence[Tensor]:
        return packed.unbind()[:: -1 if self.shift_first else 1]

    def chunks(self, output: Tensor) -> Sequence[Tensor]:
        half = output.shape[1] // 2  # one operation instead of three, in the backward pass too
        return output.split_with_sizes([half, half], 1)[:: -1 if self.shift_first else 1]

    def formula(self, x: Tensor, parts: Sequence[Tensor], inverse: bool) -> tuple[Tensor, Tensor]:
        raw, shift = parts
        if self.shift_gain != 1:
            shift = shift * scalar(self.shift_gain, shift)
        scale_map: Any = self.scale_map
        known = type(scale_map) in scales.FUSED
        if known and (scale := scale_map.scale(raw)) is not None:
            if inverse:
                return (x - shift) / scale, -scale.log()
            return torch.addcmul(shift, x, scale), scale.log()
        if inverse:
            log_slope = scale_map.negated(raw) if known else -self._log_scale(raw)
            return (x - shift) * log_slope.exp(), log_slope
        log_slope = self._log_scale(raw)
        return torch.addcmul(shift, x, log_slope.exp()), log_slope

    def _log_scale(self, raw: Tensor) -> Tensor:
        return raw if self.scale_map is None else self.scale_map(raw)

    def constants(self) -> dict[str, object]:
        known = self.scale_map
        described = (
            ("Identity",) if known is None else (type(known).__name__, *vars(known).values())
        )
        return {"SCALE_MAP": described, "SHIFT_GAIN": self.shift_gain}

    def fusable(self, parameters: Parameters, keep: Tensor | None) -> tuple[Self, Parameters]:
        if self.scale_map is None or type(self.scale_map) in scales.FUSED:
            return self, parameters
        raw, shift = self.unpack(parameters)
        log_scale = self.scale_map(raw if keep is None else torch.where(keep, 0, raw))
        if log_scale.shape != raw.shape:
            raise ValueError(
                f"Expected an elementwise scale_map, with a result of shape {tuple(raw.shape)}; "
                f"got {tuple(log_scale.shape)}."
            )
        return replace(self, scale_map=None), (log_scale, shift)


def affine_coupling(
    x: Tensor,
    log_scale: Tensor,
    shift: Tensor,
    keep: Tensor | None = None,
    *,
    inverse: bool = False,
    scale_map: Callable[[Tensor], Tensor] | None = None,
    event_ndim: int = 1,
) -> tuple[Tensor, Tensor]:
    """Compute x·exp(s) + t, or its inverse (x − t)·exp(−s), where ``keep`` is False.

    Where ``keep`` is True, ``x`` passes bit for bit, whatever the parameters hold there.

    Args:
        x: The input, of shape (*batch, *event).
        log_scale: s, or the raw value that ``scale_map`` turns into s. Broadcasts to ``x``.
        shift: t. Broadcasts to ``x``.
        keep: A boolean mask that broadcasts to ``x``. None transforms every element.
        inverse: Whether to compute the inverse.
        scale_map: One of `fastflow.scales`, any elementwise callable, or None.
        event_ndim: The number of trailing dimensions that make one sample.

    Returns:
        The output, and the logdet of ∂output/∂x, of shape (*batch) and at least float32.
    """
    check_input(x, keep, event_ndim)
    parts = broadcast_parameter(log_scale, "log_scale", x), broadcast_parameter(shift, "shift", x)
    y, logdet = couple(Affine(scale_map), x, parts, keep, inverse, event_ndim)
    return y, logdet if event_ndim else logdet.clone()  # unsummed, it may be `log_scale` itself
