"""The blocks of FrEIA. Their splitting, conditions and permutations stay the library's."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from FrEIA import modules
from FrEIA.modules import coupling_layers
from torch import Tensor

from fastflow import scales
from fastflow.adapters.arithmetic import Result, holds, is_small, raw_and_shift
from fastflow.adapters.probing import Probe
from fastflow.adapters.recognition import is_fixed, recognise
from fastflow.adapters.replacement import Replacement, Unsupported, number, stand_in
from fastflow.functional.affine import Affine
from fastflow.functional.coupling import couple
from fastflow.functional.transform import Parameters

ATAN_FACTOR = 0.636
"""FrEIA's rounding of 2/π."""

Half = Callable[[Any, Tensor, Tensor, bool], Result]
"""The library's own method for one half."""


class TwoCouplings(Replacement):
    """A block that transforms each half in turn, with the log-scale ``clamp · f_clamp(r)``."""

    options = ("clamp", "f_clamp")

    @staticmethod
    def describe(layer: Any) -> Affine:
        clamp = _clamp(layer)
        if not is_fixed(layer.f_clamp):
            return Affine()
        height = ATAN_FACTOR * clamp
        maps = [
            scales.Atan(height * math.pi / 2, slope=height),
            scales.Tanh(clamp, slope=clamp),
            scales.Tanh(clamp, slope=clamp / 2),
        ]
        return Affine(recognise(lambda raw: clamp * layer.f_clamp(raw), maps))

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterable[Tensor]:
        sizes = {"1": 6, "2": 4, "_s1": 3, "_t1": 3, "_s2": 2, "_t2": 2}
        vars(layer).update({f"subnet{name}": probe.conditioner(n) for name, n in sizes.items()})
        vars(layer).update(split_len1=2, split_len2=3, conditional=False)
        x = probe.points(None, 5, *[2] * (layer.ndims - 1))
        (y,), logdet = layer.forward([x], rev=inverse)
        return y, logdet

    def _coupling1(self, x1: Tensor, u2: Tensor, rev: bool = False) -> Result:
        theirs = self.original._coupling1
        return theirs(self, x1, u2, rev) if is_small(x1) else self._half(theirs, 2, x1, u2, rev)

    def _coupling2(self, x2: Tensor, u1: Tensor, rev: bool = False) -> Result:
        theirs = self.original._coupling2
        return theirs(self, x2, u1, rev) if is_small(x2) else self._half(theirs, 1, x2, u1, rev)

    def _half(self, theirs: Half, side: int, x: Tensor, u: Tensor, rev: bool) -> Result:
        """Transform ``x`` by this side's subnets on ``u``. Unusual shapes go to ``theirs``."""
        raise NotImplementedError

    def _couple(self, x: Tensor, parameters: Parameters, rev: bool) -> Result:
        if self._plan.scale_map is None:
            raw, shift = self._plan.unpack(parameters)
            parameters = (self.clamp * self.f_clamp(raw)).expand_as(x), shift
        return couple(self._plan, x, parameters, None, bool(rev), self.ndims)


class GLOWCouplingBlock(TwoCouplings, modules.GLOWCouplingBlock):
    def _half(self, theirs: Half, side: int, x: Tensor, u: Tensor, rev: bool) -> Result:
        name = f"subnet{side}"
        output = getattr(self, name)(u)
        if x.ndim == self.ndims + 1 and holds(output, 2, x):
            return self._couple(x, raw_and_shift(self._plan, output), rev)
        return theirs(stand_in(self, self.original, **{name: lambda _: output}), x, u, rev)


class RNVPCouplingBlock(TwoCouplings, modules.RNVPCouplingBlock):
    def _half(self, theirs: Half, side: int, x: Tensor, u: Tensor, rev: bool) -> Result:
        scale_net, shift_net = f"subnet_s{side}", f"subnet_t{side}"
        raw, shift = getattr(self, scale_net)(u), getattr(self, shift_net)(u)
        if x.ndim == self.ndims + 1 and x.shape == raw.shape == shift.shape:
            return self._couple(x, (raw, shift), rev)
        outputs = {scale_net: lambda _: raw, shift_net: lambda _: shift}
        return theirs(stand_in(self, self.original, **outputs), x, u, rev)


class AllInOneBlock(Replacement, modules.AllInOneBlock):
    """One coupling, with its conditioner's output scaled by 0.1."""

    options = ("clamp", "GIN")

    @staticmethod
    def describe(layer: Any) -> Affine:
        if layer.GIN:
            raise Unsupported("gin_block=True is not covered")
        clamp = _clamp(layer)

        def log_scale(raw: Tensor) -> Tensor:
            """The logdet of rows of one element."""
            output = torch.stack([raw, raw], 1).view(-1, 2, *[1] * layer.input_rank)
            return modules.AllInOneBlock._affine(layer, torch.zeros_like(output[:, :1]), output)[1]

        # Version 0.2 has the first on PyPI, and the second in git.
        maps = [scales.Tanh(clamp, slope=0.1 * clamp), scales.Tanh(clamp, slope=0.1)]
        if (scale_map := recognise(log_scale, maps)) is None:
            raise Unsupported("its scale function is not one that fastflow knows")
        return Affine(scale_map, shift_gain=0.1)

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterable[Tensor]:
        space = [2] * layer.input_rank
        output = 10 * probe.points(None, 6, *space)
        return layer._affine(probe.points(None, 3, *space), output, rev=inverse)

    def _affine(self, x: Tensor, a: Tensor, rev: bool = False) -> Result:
        if is_small(x) or x.ndim != self.input_rank + 2 or not holds(a, 2, x):
            return self.original._affine(self, x, a, rev)
        return couple(self._plan, x, raw_and_shift(self._plan, a), None, bool(rev), x.ndim - 1)


def _clamp(layer: Any) -> float:
    if not 0 < number(layer.clamp, "clamp") < math.inf:
        raise Unsupported("its clamp is not a positive number")
    return float(layer.clamp)


REPLACEMENTS = (GLOWCouplingBlock, RNVPCouplingBlock, AllInOneBlock)
RELATIVES = (
    coupling_layers._BaseCouplingBlock,
    modules.AffineCouplingOneSided,
    modules.ConditionalAffineTransform,
)
