"""What the coupling operation needs to know about an elementwise transform."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

from torch import Tensor

from fastflow.functional.packing import chunked

Parameters = Tensor | Sequence[Tensor]
"""Either one tensor of shape (count, *x.shape), or its `Transform.parts` as separate tensors."""


class Transform(ABC):
    """A family of increasing maps of one number. Subclasses are frozen dataclasses."""

    kernel: ClassVar[str]
    """The module of `fastflow.kernels` that computes it."""

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of parameters per element."""

    @abstractmethod
    def parts(self, packed: Tensor) -> Sequence[Tensor]:
        """Views of a (count, *x.shape) tensor that cover it, in the order `formula` takes them."""

    @abstractmethod
    def formula(self, x: Tensor, parts: Sequence[Tensor], inverse: bool) -> tuple[Tensor, Tensor]:
        """The output, and the log of its derivative by ``x``, element by element."""

    @abstractmethod
    def constants(self) -> dict[str, object]:
        """The parametrisation, as keyword arguments of the kernels."""

    def fusable(self, parameters: Parameters, keep: Tensor | None) -> tuple[Self, Parameters]:
        """An equal transform and parameters, with what the kernels cannot do already applied."""
        return self, parameters

    def chunks(self, output: Tensor) -> Sequence[Tensor]:
        """The parts of a conditioner's `chunked` output."""
        return self.parts(chunked(output, self.count))

    def unpack(self, parameters: Parameters) -> Sequence[Tensor]:
        return self.parts(parameters) if isinstance(parameters, Tensor) else parameters
