"""The layers of normflows. Its splines are those of nflows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from normflows.flows import Merge, Split
from normflows.flows.affine import autoregressive as affine_autoregressive
from normflows.flows.affine import coupling as affine
from normflows.flows.neural_spline import autoregressive, coupling
from torch import Tensor

from fastflow import scales
from fastflow.adapters import nflows_family as family
from fastflow.adapters.arithmetic import add, holds, raw_and_shift
from fastflow.adapters.probing import Probe
from fastflow.adapters.replacement import Replacement, Unsupported, stand_in, subclasses
from fastflow.functional.affine import Affine
from fastflow.functional.coupling import couple
from fastflow.shapes import sum_event

SCALE_MAPS = {
    "exp": None,
    "sigmoid": scales.LogSigmoid(shift=2.0, power=-1.0),
    "sigmoid_inv": scales.LogSigmoid(shift=2.0),
}


class AffineCoupling(Replacement, affine.AffineCoupling):
    """Takes and returns the pair that a ``Split`` has made."""

    options = ("scale", "scale_map")

    @staticmethod
    def describe(layer: Any) -> Affine | None:
        if not layer.scale:
            return None
        if layer.scale_map not in SCALE_MAPS:
            raise Unsupported(f"the scale_map {layer.scale_map!r} is not covered")
        return Affine(SCALE_MAPS[layer.scale_map], shift_first=True)

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterator[Tensor]:
        vars(layer).update(param_map=probe.conditioner(6 if layer.scale else 3))
        for space in [(), (2, 1)]:
            z = [probe.points(None, 2, *space), probe.points(None, 3, *space)]
            pair, logdet = layer.inverse(z) if inverse else layer.forward(z)
            yield from (*pair, logdet)

    def forward(self, z: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        return self._couple(z, False)

    def inverse(self, z: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        return self._couple(z, True)

    def _couple(self, z: Sequence[Tensor], inverse: bool) -> tuple[list[Tensor], Tensor]:
        kept, x = z
        output = self.param_map(kept)
        if self._plan is None:
            y, logdet = add(x, output, inverse)
        elif holds(output, 2, x):
            parameters = raw_and_shift(self._plan, output, by_pairs=True)
            y, logdet = couple(self._plan, x, parameters, None, inverse, x.ndim - 1)
        else:
            theirs = stand_in(self, self.original, param_map=lambda _: output)
            return theirs.inverse(z) if inverse else theirs.forward(z)
        return [kept, y], logdet


class AffineCouplingBlock(Replacement, affine.AffineCouplingBlock):
    """A split, a coupling and a merge, without the four operations that add their zeros up."""

    @staticmethod
    def describe(layer: Any) -> None:
        if any("checkerboard" in getattr(flow, "mode", "") for flow in layer.flows):
            raise Unsupported("a checkerboard split is not covered, only the coupling inside it")

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterable[Tensor]:
        step = stand_in(
            affine.AffineCoupling(None), affine.AffineCoupling, param_map=probe.conditioner(2)
        )
        vars(layer).update(flows=[Split("channel"), step, Merge("channel_inv")])
        z = probe.points(None, 2)
        return layer.inverse(z) if inverse else layer.forward(z)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return _chain(self.flows, z)

    def inverse(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return _chain([flow.inverse for flow in self.flows][::-1], z)


def _chain(steps: Iterable[Any], z: Tensor) -> tuple[Tensor, Tensor]:
    logdets = []
    for step in steps:
        z, logdet = step(z)
        if isinstance(logdet, Tensor) or logdet:
            logdets.append(logdet)
    if len(logdets) == 1 and getattr(logdets[0], "shape", None) == z.shape[:1]:
        return z, logdets[0]
    return z, sum(logdets, z.new_zeros(z.shape[0]))


class MaskedAffineFlow(Replacement, affine.MaskedAffineFlow):
    """Two networks see ``b · z``. The mask is a weight, which may be soft, learnt or edited."""

    @staticmethod
    def describe(layer: Any) -> Affine:
        return Affine()

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterator[Tensor]:
        vars(layer).update(s=probe.conditioner(3), t=probe.conditioner(3))
        for b in [torch.tensor([[0, 1, 0]]), probe.normal(1, 3, 2)]:
            vars(layer).update(b=b)
            z = probe.points(None, *b.shape[1:])
            yield from layer.inverse(z) if inverse else layer.forward(z)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self._couple(z, False)

    def inverse(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self._couple(z, True)

    def _couple(self, z: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        b = self.b
        kept = b * z
        log_scale, shift = self.s(kept), self.t(kept)
        if z.ndim == b.ndim > 1 and z.shape == kept.shape == log_scale.shape == shift.shape:
            y, log_slope = couple(self._plan, z, (log_scale, shift), None, inverse, event_ndim=0)
            moved = 1 - b
            return torch.addcmul(kept, moved, y), sum_event(moved * log_slope, z.ndim - 1)
        theirs = stand_in(self, self.original, s=lambda _: log_scale, t=lambda _: shift)
        return theirs.inverse(z) if inverse else theirs.forward(z)


class MaskedAffineAutoregressive(
    family.AffineAutoregressive, affine_autoregressive.MaskedAffineAutoregressive
):
    @staticmethod
    def describe(layer: Any) -> Affine:
        return Affine(family.SIGMOID)


SPLINES: dict[type, type[Replacement]] = {
    coupling.PiecewiseRationalQuadraticCoupling: family.SplineCoupling,
    coupling.PiecewiseRationalQuadraticCDF: family.UnconditionalSpline,
    autoregressive.MaskedPiecewiseRationalQuadraticAutoregressive: family.SplineAutoregressive,
}
REPLACEMENTS = (
    AffineCoupling,
    AffineCouplingBlock,
    MaskedAffineFlow,
    MaskedAffineAutoregressive,
    *subclasses(globals(), SPLINES),
)
RELATIVES = (coupling.Coupling, affine_autoregressive.Autoregressive)
