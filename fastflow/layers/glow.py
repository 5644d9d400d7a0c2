"""Glow's steps, with the work on their small weights done for all of them at once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastflow import backend, shapes
from fastflow.layers import actnorm, linear
from fastflow.layers.chain import Chain
from fastflow.layers.checkpoint import can_checkpoint, checkpointed
from fastflow.layers.interface import apply


class GlowSteps(Chain):
    """A chain of steps that are each a coupling, an `LULinear` and an `ActNorm`, of one shape.

    It computes what a `Chain` would, but each `LULinear` and its `ActNorm` become one product.
    """

    def run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        layers: list[Any] = list(self.layers)
        couplings, linears, norms = layers[0::3], layers[1::3], layers[2::3]
        if len(couplings) != len(norms) or not _can_fold(linears, norms):
            return super().run(x, context, inverse)
        for norm in norms:
            if norm._is_due():
                if inverse:  # each needs the output of the layers before it
                    return super().run(x, context, inverse)
                norm._initialize(None)

        dim, dtype = norms[0].channel_dim, torch.promote_types(x.dtype, norms[0].loc.dtype)
        norms[0]._batch_shape(x, norms[0].loc)
        matrices, biases, logdet = _fold(linears, norms, dtype, inverse)
        logdet = logdet * math.prod(x.shape[x.ndim + dim + 1 :])
        recompute = self.checkpoint and can_checkpoint()
        steps = list(zip(couplings, matrices.unbind(), biases.unbind(), strict=True))
        for coupling, matrix, bias in steps[::-1] if inverse else steps:
            how = functools.partial(_step, matrix, bias, dim, dtype)
            arguments = coupling, x, context, inverse
            x, step = checkpointed(*arguments, how) if recompute else how(*arguments)
            logdet = logdet + step
        return x, logdet


def _step(
    matrix: Tensor,
    bias: Tensor,
    dim: int,
    dtype: torch.dtype,
    coupling: nn.Module,
    x: Tensor,
    context: Tensor | None,
    inverse: bool,
) -> tuple[Tensor, Tensor]:
    """A coupling and the product on its data side, with the coupling's logdet."""
    if inverse:
        return apply(coupling, linear.multiply(matrix, x, bias, dim).to(dtype), context, inverse)
    x, logdet = apply(coupling, x, context, inverse)
    return linear.multiply(matrix, x, bias, dim).to(dtype), logdet


def _can_fold(linears: Sequence[Any], norms: Sequence[Any]) -> bool:
    """Whether nobody has replaced or hooked these layers."""
    return (
        all(type(layer) is linear.LULinear for layer in linears)
        and all(type(layer) is actnorm.ActNorm for layer in norms)
        and all(backend.is_unhooked(layer) for layer in (*linears, *norms))
    )


def _fold(
    linears: Sequence[Any], norms: Sequence[Any], dtype: torch.dtype, inverse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix and the bias of each step, and their total logdet at one site."""

    def stack(layers: Sequence[Any], *names: str) -> list[Tensor]:
        return [torch.stack([getattr(layer, name) for layer in layers]) for name in names]

    factors, pivots = stack(linears, "factors", "pivots")
    matrices, logdet = linear.compose(factors.to(shapes.wide(dtype)), pivots, inverse)
    log_scale, shift, scale, loc = stack(norms, "log_scale", "shift", "scale", "loc")
    log_scale, shift = actnorm.combine(log_scale, shift, scale, loc, dtype)
    if inverse:
        matrices = matrices / log_scale.exp()[:, None]
        return matrices, -(matrices * shift[:, None]).sum(-1), logdet - log_scale.sum()
    return matrices * log_scale.exp()[..., None], shift, logdet + log_scale.sum()
