"""Tell in microseconds whether what was learned about some modules is still true."""

import operator
from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn


class Snapshot:
    """The classes, attributes, children and hooks of modules, and where some tensors of theirs lie.

    What the tensors hold is no part of it. Each comparison is one loop in C, since a loop in Python
    over a flow's modules would take longer than the flow's kernel.
    """

    def __init__(self, modules: Sequence[nn.Module], contiguous: Sequence[Tensor]) -> None:
        self.modules, self.tensors = modules, contiguous
        self.types = list(map(type, modules))
        self.attributes = [vars(module).copy() for module in modules]
        tables = [v for found in self.attributes for v in found.values() if isinstance(v, dict)]
        self.empty = [table for table in tables if not table]
        self.filled = [table.values() for table in tables if table]
        self.entries = list(chain.from_iterable(self.filled))
        self.addresses = list(map(Tensor.data_ptr, contiguous))
        # While these hold the memory, no tensor of another dtype or size can get its address.
        self.memory = [tensor.untyped_storage() for tensor in contiguous]

    def holds(self) -> bool:
        entries = list(chain.from_iterable(self.filled))
        try:
            same_attributes = list(map(vars, self.modules)) == self.attributes
        except (RuntimeError, ValueError):  # an array was replaced, and == has no one answer
            return False
        return (
            same_attributes
            and list(map(type, self.modules)) == self.types
            and not any(self.empty)
            and len(entries) == len(self.entries)
            and all(map(operator.is_, entries, self.entries))
            and list(map(Tensor.data_ptr, self.tensors)) == self.addresses
            and all(map(Tensor.is_contiguous, self.tensors))
        )
