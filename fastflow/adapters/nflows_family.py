"""The layers of nflows, which glasflow's fork and normflows repeat under other names."""

import math
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastflow import scales
from fastflow.adapters.arithmetic import Result, add, holds, is_small, raw_and_shift
from fastflow.adapters.probing import Probe
from fastflow.adapters.recognition import is_fixed, recognise
from fastflow.adapters.replacement import Replacement, Unsupported, number
from fastflow.functional.affine import Affine
from fastflow.functional.coupling import couple
from fastflow.functional.packing import interleaved, take
from fastflow.functional.spline import MAX_BINS, Spline

SIGMOID = scales.LogSigmoid(shift=2.0, floor=1e-3)
SPLINE_OPTIONS = ("tails", "tail_bound", "min_bin_width", "min_bin_height", "min_derivative")


class Coupling(Replacement):
    """Splits by the layer's own index buffers at each call, so no mask can go stale."""

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterator[Tensor]:
        vars(layer).update(
            features=3,
            identity_features=torch.tensor([1]),
            transform_features=torch.tensor([0, 2]),
            transform_net=probe.conditioner(
                2 * layer._transform_dim_multiplier(), layer.transform_net
            ),
            unconditional_transform=None,
        )
        for event in [(3,), (3, 2, 1)]:
            x, context = probe.points(layer._plan, *event), probe.points(None, 1)
            yield from layer.inverse(x, context) if inverse else layer.forward(x, context)

    def forward(self, inputs: Tensor, context: Any = None) -> Result:
        return self._split_and_couple(inputs, context, False)

    def inverse(self, inputs: Tensor, context: Any = None) -> Result:
        return self._split_and_couple(inputs, context, True)

    def _split_and_couple(self, x: Tensor, context: Any, inverse: bool) -> Result:
        usual = x.ndim in (2, 4) and x.shape[1] == self.features and x.is_contiguous()
        if not usual or self.unconditional_transform is not None:
            # The library splits and merges, around the two methods below.
            return (self.original.inverse if inverse else self.original.forward)(self, x, context)
        kept_at, moved_at = self.identity_features, self.transform_features
        kept = take(x, kept_at)
        output = self.transform_net(kept, context)
        step = self._coupling_transform_inverse if inverse else self._coupling_transform_forward
        moved, logdet = step(take(x, moved_at), output)
        # As in the library, what a conditioner does to its input in place reaches the result.
        whole = torch.empty_like(x).index_copy(1, kept_at, kept)
        return whole.index_copy(1, moved_at, moved.to(x.dtype)), logdet

    def _coupling_transform_forward(self, inputs: Tensor, transform_params: Tensor) -> Result:
        result = self._couple(inputs, transform_params, False)
        return result or self.original._coupling_transform_forward(self, inputs, transform_params)

    def _coupling_transform_inverse(self, inputs: Tensor, transform_params: Tensor) -> Result:
        result = self._couple(inputs, transform_params, True)
        return result or self.original._coupling_transform_inverse(self, inputs, transform_params)

    def _couple(self, x: Tensor, output: Tensor, inverse: bool) -> Result | None:
        """Transform the moved part, or return None to leave this call to the library."""
        raise NotImplementedError


class AffineCoupling(Coupling):
    options = ("scale_activation", "_scale_and_shift")

    @staticmethod
    def describe(layer: Any) -> Affine:
        return Affine(_scale_map(layer, SIGMOID), shift_first=True)

    def _couple(self, x: Tensor, output: Tensor, inverse: bool) -> Result | None:
        return _affine(self, x, output, inverse, by_pairs=False)


class AdditiveCoupling(Coupling):
    options = ("_scale_and_shift",)

    @staticmethod
    def describe(layer: Any) -> None:
        return None

    def _couple(self, x: Tensor, output: Tensor, inverse: bool) -> Result | None:
        return add(x, output, inverse) if holds(output, 1, x) else None


class SplineCoupling(Coupling):
    options = (
        *SPLINE_OPTIONS,
        "num_bins",
        "transform_net",
        "_coupling_transform",
        "_piecewise_cdf",
    )

    @staticmethod
    def describe(layer: Any) -> Spline:
        net = layer.transform_net
        width = getattr(net, "hidden_features", getattr(net, "hidden_channels", 1))
        return _describe_spline(layer, layer.num_bins, width)

    def _couple(self, x: Tensor, output: Tensor, inverse: bool) -> Result | None:
        return _spline(self._plan, x, output, inverse)


class Autoregressive(Replacement):
    """Replaces the elementwise step, and leaves the loop to the library."""

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterable[Tensor]:
        net = probe.conditioner(2 * layer._output_dim_multiplier(), layer.autoregressive_net)
        vars(layer).update(features=2, autoregressive_net=net)
        x, context = probe.points(layer._plan, 2), probe.points(None, 1)
        return layer.inverse(x, context) if inverse else layer.forward(x, context)

    def _elementwise_forward(self, inputs: Tensor, autoregressive_params: Tensor) -> Result:
        result = self._couple(inputs, autoregressive_params, False)
        return result or self.original._elementwise_forward(self, inputs, autoregressive_params)

    def _elementwise_inverse(self, inputs: Tensor, autoregressive_params: Tensor) -> Result:
        result = self._couple(inputs, autoregressive_params, True)
        return result or self.original._elementwise_inverse(self, inputs, autoregressive_params)

    def _couple(self, x: Tensor, output: Tensor, inverse: bool) -> Result | None:
        """Transform every element, or return None to leave this call to the library."""
        raise NotImplementedError


class AffineAutoregressive(Autoregressive):
    options = ("scale_activation", "_epsilon", "_unconstrained_scale_and_shift")

    @staticmethod
    def describe(layer: Any) -> Affine:
        return Affine(
            _scale_map(layer, scales.LogSoftplus(floor=number(layer._epsilon, "_epsilon")))
        )

    def _couple(self, x: Tensor, output: Tensor, inverse: bool) -> Result | None:
        if x.ndim != 2 or is_small(x):
            return None
        return _affine(self, x, output, inverse, by_pairs=True)


class SplineAutoregressive(Autoregressive):
    options = (*SPLINE_OPTIONS, "num_bins", "autoregressive_net", "_elementwise")

    @staticmethod
    def describe(layer: Any) -> Spline:
        width = getattr(layer.autoregressive_net, "hidden_features", 1)
        return _describe_spline(layer, layer.num_bins, width)

    def _couple(self, x: Tensor, output: Tensor, inverse: bool) -> Result | None:
        return _spline(self._plan, x, output, inverse) if x.ndim == 2 else None


class UnconditionalSpline(Replacement):
    """A spline with parameters of its own, which some couplings apply to their kept part."""

    options = SPLINE_OPTIONS

    @staticmethod
    def describe(layer: Any) -> Spline:
        return _describe_spline(layer, layer.unnormalized_widths.shape[-1], 1)

    @staticmethod
    def trial(layer: Any, probe: Probe, inverse: bool) -> Iterable[Tensor]:
        for name in ("unnormalized_widths", "unnormalized_heights", "unnormalized_derivatives"):
            vars(layer)[name] = probe.normal(3, getattr(layer, name).shape[-1])
        x = probe.points(layer._plan, 3)
        return layer.inverse(x) if inverse else layer.forward(x)

    def _spline(self, inputs: Tensor, inverse: bool = False) -> Result:
        raws = self.unnormalized_widths, self.unnormalized_heights, self.unnormalized_derivatives
        spline = self._plan
        if raws[0].shape != (*inputs.shape[1:], spline.bins) or not _in_domain(spline, inputs):
            return self.original._spline(self, inputs, inverse)
        parts = [raw.expand(*inputs.shape, -1).movedim(-1, 0) for raw in raws]
        return couple(spline, inputs, parts, None, inverse, inputs.ndim - 1)


def layers(transforms: ModuleType) -> dict[type, type[Replacement]]:
    """The covered classes of nflows' or its fork's ``transforms`` package, with their mixins."""
    return {
        transforms.AffineCouplingTransform: AffineCoupling,
        transforms.AdditiveCouplingTransform: AdditiveCoupling,
        transforms.PiecewiseRationalQuadraticCouplingTransform: SplineCoupling,
        transforms.MaskedAffineAutoregressiveTransform: AffineAutoregressive,
        transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform: SplineAutoregressive,
        transforms.PiecewiseRationalQuadraticCDF: UnconditionalSpline,
    }


def relatives(transforms: ModuleType) -> tuple[type, ...]:
    return transforms.coupling.CouplingTransform, transforms.autoregressive.AutoregressiveTransform


def _scale_map(layer: Any, built_in: scales.ScaleMap) -> scales.ScaleMap | None:
    """The layer's scale function as a map of ours, or None if it must be called as it is."""
    activation = getattr(layer, "scale_activation", None)
    if activation is None:
        return built_in
    if not is_fixed(activation):
        return None
    maps = [built_in, SIGMOID, scales.LogSoftplus(floor=1e-3, ceiling=3.0)]
    limit = activation(torch.tensor([1e6], dtype=torch.float64, device="cpu")).log().item()
    if 0 < limit < math.inf:  # glasflow's "logN"
        maps.append(scales.Tanh(limit, slope=limit / 2))
    return recognise(lambda raw: activation(raw).log(), maps)


def _affine(layer: Any, x: Tensor, output: Tensor, inverse: bool, by_pairs: bool) -> Result | None:
    if not holds(output, 2, x):
        return None
    affine = layer._plan
    parameters = raw_and_shift(affine, output, by_pairs)
    if affine.scale_map is None:
        raw, shift = affine.unpack(parameters)
        parameters = layer.scale_activation(raw).log().expand_as(x), shift
    return couple(affine, x, parameters, None, inverse, x.ndim - 1)


def _describe_spline(layer: Any, bins: int, width: int) -> Spline:
    if layer.tails not in (None, "linear"):
        kind = repr(layer.tails) if isinstance(layer.tails, str) else "per-feature"
        raise Unsupported(f"{kind} tails are not covered")
    bound = number(layer.tail_bound, "tail_bound")
    if not 2 <= bins <= MAX_BINS:
        raise Unsupported(f"splines of 2 to {MAX_BINS} bins are covered, and it has {bins}")
    return Spline(
        int(bins),
        low=-bound if layer.tails else 0.0,
        high=bound if layer.tails else 1.0,
        gain=1 / math.sqrt(width),
        min_width=number(layer.min_bin_width, "min_bin_width"),
        min_height=number(layer.min_bin_height, "min_bin_height"),
        min_slope=number(layer.min_derivative, "min_derivative"),
        slope_shift=0.0,
        free_ends=not layer.tails,
    )


def _spline(spline: Spline, x: Tensor, output: Tensor, inverse: bool) -> Result | None:
    if not holds(output, spline.count, x) or not _in_domain(spline, x):
        return None
    return couple(spline, x, interleaved(output, spline.count), None, inverse, x.ndim - 1)


def _in_domain(spline: Spline, x: Tensor) -> bool:
    """Without tails, the library must see a point outside [0, 1], to raise its own error."""
    return not spline.free_ends or torch.equal(x.clamp(0, 1), x)
