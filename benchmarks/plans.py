"""The sizes that a run covers. The first of each list is also raced under `torch.compile`."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.device import CUDA


class Size(NamedTuple):
    """A flow and its batch."""

    features: int
    width: int
    rows: int

    def __str__(self):
        return f"({self.features}, {self.width}, {self.rows})"


class Shape(tuple):
    """An operation's input: a batch, then an event."""

    def __str__(self):
        return "×".join(map(str, self))

    @property
    def elements(self):
        return math.prod(self)


@dataclass(frozen=True)
class Plan:
    """Each list feeds the benchmarks' argument of the same name."""

    affine_shape: list[Shape]
    spline_shape: list[Shape]
    size: list[Size]
    """For whole flows without gradients."""
    step_size: list[Size]
    """For training steps."""
    side_size: list[Size]
    """For single layers, `accelerate`, `fit`, memory and growth."""
    image_shape: list[Shape]
    seconds: float
    """The time that a race aims to take."""
    compile: str = "formula"
    layers: int = 8


def _sizes(*sizes):
    return [Size(*size) for size in sizes]


def _shapes(*shapes):
    return [Shape(shape) for shape in shapes]


_IMAGES = _shapes((16, 3, 256, 256), (4, 1, 1024, 1024))
_CPU_SIZES = _sizes((16, 64, 4096), (2, 64, 256), (2, 64, 65536), (64, 256, 4096))
_CPU_SIZES += _sizes((5, 50, 1), (11, 100, 1001))

_CPU = Plan(
    affine_shape=_shapes((65536, 16), (256, 2), (16, 3, 256, 256)),
    spline_shape=_shapes((16384, 8), (256, 2)),
    size=_CPU_SIZES,
    step_size=_CPU_SIZES,
    side_size=_sizes((16, 64, 1000)),
    image_shape=_shapes((16, 3, 32, 32)),
    seconds=1.0,
)
_GPU = Plan(
    affine_shape=_shapes((2**21, 16), (2**24, 2), (500_003, 63), (256, 2)) + _IMAGES,
    spline_shape=_shapes((2**19, 16), (100_003, 63), (256, 2)),
    size=_sizes((16, 64, 65536), (2, 64, 256), (3, 50, 4001), (32, 64, 4096), (2, 64, 2**22)),
    step_size=_sizes((16, 64, 4096), (2, 64, 256)),
    side_size=_sizes((16, 64, 4096)),
    image_shape=_shapes((64, 3, 32, 32)),
    seconds=0.2,
)
_DEFAULT = _GPU if CUDA else _CPU

_MORE = _sizes((2, 64, 1), (3, 64, 17), (8, 128, 512), (32, 64, 16384), (63, 200, 2049))
_FULL = replace(
    _DEFAULT,
    affine_shape=[*_GPU.affine_shape, *_shapes((1, 2), (2**19, 64), (8, 100_003))],
    spline_shape=[*_DEFAULT.spline_shape, *_shapes((1, 2), (2**20, 2), (8, 100_003))],
    size=_DEFAULT.size + _MORE + _sizes((32, 64, 2**22) if CUDA else (2, 64, 2**21)),
    step_size=_DEFAULT.step_size + _MORE,
    side_size=_DEFAULT.side_size + _sizes((2, 64, 256), (7, 50, 201), (2, 64, 65536)),
    image_shape=_DEFAULT.image_shape + _shapes((64, 1, 28, 28), (4, 3, 64, 64)),
    seconds=3.0,
    compile="all",
)
_TINY = Plan(
    affine_shape=_shapes((4, 2), (2, 3, 8, 8)),
    spline_shape=_shapes((33, 3)),
    size=_sizes((3, 8, 10)),
    step_size=_sizes((3, 8, 10)),
    side_size=_sizes((3, 8, 10)),
    image_shape=_shapes((2, 1, 4, 4)),
    seconds=0.0,
    layers=1,
)

PLANS = {"default": _DEFAULT, "full": _FULL, "tiny": _TINY}
