"""Launch the flow kernel on weights that stay where they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from fastflow.kernels import flow

Pair = tuple[Tensor, Tensor]
Sides = tuple[tuple[int, ...], tuple[int, ...]]

BLOCK, WARPS = 64, 4
"""The rows of a program and its warps. A tensor core takes 16 rows from a warp."""


@dataclass(frozen=True)
class Net:
    """What the kernel is compiled for, with the layers in the order of their use."""

    features: int
    half: int
    """The columns of a sample's kept part, and of its moved part, with their padding."""
    context: int
    hidden: tuple[int, ...]
    kept: tuple[int, ...]
    """The number of features that each layer keeps."""
    regroups: tuple[bool, ...]
    """Whether each layer's mask is other than the complement of the one before."""
    scale_map: tuple[object, ...]
    shift_gain: float


class Launch:
    """The kernel for one flow's contiguous float32 tensors, which must keep their addresses.

    Args:
        sides: Each layer's kept and moved positions. Layers are listed from base to data.
        context: The number of context columns.
        hidden: The widths of each MLP.
        constants: The parametrisation of the affine transform.
        scalings: (loc, scale) or None, for the features and for the context.
        orders: Each layer's kept positions and then its moved ones, on the device.
        mlps: Each layer's weights and biases.
    """

    def __init__(
        self,
        sides: Sequence[Sides],
        context: int,
        hidden: tuple[int, ...],
        constants: dict[str, Any],
        scalings: Sequence[Pair | None],
        orders: Sequence[Tensor],
        mlps: Sequence[Sequence[Pair]],
    ) -> None:
        self.nets, self.tensors = {}, {}
        for inverse, step in (False, 1), (True, -1):
            self.nets[inverse] = Net(
                features=len(orders[0]),
                half=next_power_of_2(max(4, *(len(side) for pair in sides for side in pair))),
                context=context,
                hidden=hidden,
                kept=tuple(len(kept) for kept, _ in sides[::step]),
                regroups=(False, *(a != b[::-1] for a, b in pairwise(sides[::step]))),
                scale_map=constants["SCALE_MAP"],
                shift_gain=constants["SHIFT_GAIN"],
            )
            weights, biases = zip(*(pair for mlp in mlps[::step] for pair in mlp), strict=True)
            self.tensors[inverse] = *scalings, tuple(orders[::step]), weights, biases
        self.net = self.nets[False]
        self.compiled: dict[tuple[bool, ...], tuple[Any, Any]] = {}

    def __call__(
        self, x: Tensor, log_prob: Tensor | None, context: Tensor | None, inverse: bool, tf32: bool
    ) -> None:
        """Run `flow.whole_flow` on matrices with any strides, and a contiguous ``log_prob``."""
        rows = x.shape[0]
        grid = (rows + BLOCK - 1) // BLOCK, 1, 1
        repeats = (1, 0, 0) if context is None else (context.shape[0], *context.stride())
        data = x, log_prob, context, rows, *x.stride(), *repeats
        constants = self.nets[inverse], inverse, tf32, BLOCK
        variant = inverse, tf32, log_prob is None
        kernel, addresses = self.compiled.get(variant, (None, None))
        with torch.cuda.device_of(x):
            if kernel is not None:
                kernel[grid](*data, *addresses, *constants)
                return
            # Triton inspects every tensor to find the kernel, which takes longer than running it.
            # As nothing in `data` is specialised on, its answer stays the same.
            tensors = self.tensors[inverse]
            kernel = flow.whole_flow[grid](*data, *tensors, *constants, num_warps=WARPS)
        addresses = [group and tuple(map(Tensor.data_ptr, group)) for group in tensors]
        self.compiled[variant] = kernel, addresses
