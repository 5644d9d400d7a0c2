"""Small steps that the layers of several libraries share."""

from torch import Tensor

from fastflow.shapes import wide


def holds(output: Tensor, count: int, x: Tensor) -> bool:
    """Whether a conditioner's output has exactly ``count`` numbers for each element of ``x``.

    Any other shape goes to the library's own code, which broadcasts or refuses it in its own way.
    """
    shape = x.shape
    return len(shape) > 1 and output.shape == (shape[0], count * shape[1], *shape[2:])


def put(x: Tensor, dim: int, index: Tensor, part: Tensor) -> Tensor:
    """A copy of ``x`` with one part replaced. On a CPU, scatter is far quicker than indexing."""
    if trailing := x.ndim - 1 - dim:
        index = index.view(-1, *[1] * trailing)
    return x.scatter(
        dim, index.expand_as(part), part if part.dtype == x.dtype else part.to(x.dtype)
    )


def add(x: Tensor, shift: Tensor, inverse: bool, batch_ndim: int = 1) -> tuple[Tensor, Tensor]:
    """An additive coupling, whose plan is None. It is one torch operation, and needs no kernel."""
    y = x - shift if inverse else x + shift
    return y, y.new_zeros(y.shape[:batch_ndim], dtype=wide(y.dtype))
