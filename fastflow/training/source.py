"""What `fit` needs of its data, whether that came as a table or as a DataLoader."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fastflow.training.rows import Rows
from fastflow.training.step import Batch


@dataclass(frozen=True)
class Source:
    """Checked data, in the flow's dtype and on its device.

    Attributes:
        batches: This rank's (x, context, factor on the mean loss), without end.
        first: Some training rows, for layers that initialise themselves.
        steps: The batches in one epoch, the same on all ranks.
        batch_size: The most rows in a step, over all ranks.
        effective_rows: How many equally weighted rows the training rows are worth.
        held: This rank's validation rows, or None if no rank has any.
        held_weights: Their weights, in float64 on the CPU.
        blurred: The number of batches, at the start, that carry noise.
    """

    batches: Iterator[Batch]
    first: Rows
    steps: int
    batch_size: int
    effective_rows: float
    held: Rows | None
    held_weights: Tensor
    blurred: int = 0


def most_held(rows: Rows) -> int:
    """The most rows like these to hold out: more would cost time and memory, and tell no more."""
    return max(16, min(20_000, 2**25 // rows.width()))
