"""Ready-made flows for rows of features."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fastflow import masks, scales, shapes
from fastflow.flows.conditioned import Conditioned, check_embedding, check_summary
from fastflow.flows.flow import Flow
from fastflow.flows.modes import evaluating
from fastflow.inputs import Data
from fastflow.layers.bounds import Bounds
from fastflow.layers.chain import Chain
from fastflow.layers.coupling import AffineCoupling, Coupling, SplineCoupling
from fastflow.layers.standardize import Standardize


class TabularFlow(Flow):
    """Couplings, then standardisation, then bounds if there are any."""

    def __init__(
        self,
        coupling: Callable[..., Coupling],
        features: int,
        context: int | Sequence[int],
        layers: int,
        bounds: tuple[Data, Data] | None,
        embedding: nn.Module | None,
    ) -> None:
        features = shapes.as_size(features, "features")
        layers = shapes.as_size(layers, "layers")
        event = shapes.as_context_shape(context)
        seen = context
        if embedding is not None:
            seen = _output_shape(embedding, check_embedding(embedding, event))
        steps: list[nn.Module] = [coupling(keep, context=seen) for keep in _masks(features, layers)]
        steps.append(Standardize((features,)))
        if bounds is not None:
            steps.append(Bounds(bounds, features))
        if event is None:
            transform = Chain(*steps)
        else:
            transform = Conditioned(*steps, context=event, embedding=embedding, standardize=True)
        super().__init__(transform, features, context=context)


class RealNVP(TabularFlow):
    """A flow of affine couplings (Dinh et al. 2017). A new one is a standard normal.

    Args:
        features: The number of columns.
        context: The size or event shape of the context, or 0 for none.
        layers: The number of couplings.
        hidden: The widths of each conditioner.
        bounds: ``(low, high)``, each a number or one per feature; infinite ones are allowed.
            Samples stay inside, and ``log_prob`` is −inf outside.
        embedding: A module that summarises the context once per call, trained with the flow.
    """

    def __init__(
        self,
        features: int,
        context: int | Sequence[int] = 0,
        *,
        layers: int = 8,
        hidden: Sequence[int] = (64, 64),
        bounds: tuple[Data, Data] | None = None,
        embedding: nn.Module | None = None,
    ) -> None:
        features = shapes.as_size(features, "features")
        # Scales compound over features and layers. At a slope of 1, a wide flow learns some that
        # give an unusual row a log-density of −10⁴; a gentler slope keeps their range.
        scale_map = scales.Tanh(slope=features**-0.5)
        coupling = functools.partial(AffineCoupling, hidden=hidden, scale_map=scale_map)
        super().__init__(coupling, features, context, layers, bounds, embedding)


class SplineFlow(TabularFlow):
    """A flow of spline couplings (Durkan et al. 2019), with the arguments of `RealNVP`.

    Args:
        bins: The number of bins of each spline, from 2 to 64.
    """

    def __init__(
        self,
        features: int,
        context: int | Sequence[int] = 0,
        *,
        layers: int = 8,
        hidden: Sequence[int] = (64, 64),
        bounds: tuple[Data, Data] | None = None,
        embedding: nn.Module | None = None,
        bins: int = 8,
    ) -> None:
        coupling = functools.partial(SplineCoupling, hidden=hidden, bins=bins)
        super().__init__(coupling, features, context, layers, bounds, embedding)


def _masks(features: int, layers: int) -> list[Tensor]:
    if features == 1:
        return [torch.tensor([False])] * layers
    keep = masks.alternating(features)
    return [~keep if i % 2 else keep for i in range(layers)]


def _output_shape(embedding: nn.Module, context: shapes.Shape) -> shapes.Shape:
    """Call the embedding once, in evaluation mode, so that its statistics stay as they are."""
    like = next(embedding.parameters(), torch.empty(0))
    try:
        with torch.no_grad(), evaluating(embedding):
            output = embedding(torch.zeros((2, *context), dtype=like.dtype, device=like.device))
    except RuntimeError as error:
        raise ValueError(
            f"Expected an embedding that takes contexts of shape {context}; got: {error}"
        ) from error
    return tuple(check_summary(output, 2).shape[1:])
