"""Shapes: reading them from arguments, and checking tensors against them."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = tuple[int, ...]


def as_shape(value: int | Sequence[int], name: str, minimum: int = 1) -> Shape:
    """A size or a sequence of sizes, as a tuple."""
    try:
        shape = tuple(map(_size, value if isinstance(value, Sequence) else [value]))
    except TypeError:
        raise TypeError(f"Expected whole numbers for {name}; got {value!r}.") from None
    if any(size < minimum for size in shape):
        raise ValueError(f"Expected sizes of at least {minimum} for {name}; got {value!r}.")
    return shape


def as_size(value: int, name: str, minimum: int = 1) -> int:
    """One size."""
    if isinstance(value, Sequence):
        raise TypeError(f"Expected one whole number for {name}; got {value!r}.")
    return as_shape(value, name, minimum)[0]


def as_channels_and_space(value: int | Sequence[int], least_dims: int = 0) -> Shape:
    """An event shape (channels, *space), with at least this many spatial dimensions."""
    shape = as_shape(value, "shape")
    if len(shape) <= least_dims:
        raise ValueError(f"Expected a shape (channels, *space); got {shape}.")
    return shape


def _size(value: int) -> int:
    return value if isinstance(value, int | torch.SymInt) else operator.index(value)


def as_context_shape(context: int | Sequence[int]) -> Shape | None:
    """A constructor's ``context`` argument as an event shape, or None for no context."""
    return None if context == 0 else as_shape(context, "context")


def check_floating(x: Tensor, name: str = "x") -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"Expected a floating-point tensor for {name}; got {got}.")


def batch_shape(x: Tensor, event: Shape, name: str = "x") -> Shape:
    """The dimensions of ``x`` in front of its event, which must have the given shape."""
    split = x.ndim - len(event)
    if split < 0 or x.shape[split:] != event:
        expected = ", ".join(["...", *map(str, event)])
        raise ValueError(f"Expected {name} of shape ({expected}); got {tuple(x.shape)}.")
    return x.shape[:split]


def fits(shape: Shape, target: Shape) -> bool:
    """Whether ``shape`` broadcasts to ``target``."""
    extra = len(target) - len(shape)
    return extra >= 0 and all(a == 1 or a == b for a, b in zip(shape, target[extra:], strict=True))


def context_batch(context: Tensor | None, event: Shape | None) -> Shape:
    """The batch shape of a context, which must be there exactly if ``event`` is."""
    if event is None:
        if context is not None:
            raise ValueError(
                "Expected no context; got one. A flow and each of its couplings must declare "
                "theirs with context=."
            )
        return ()
    if context is None:
        raise ValueError(f"Expected a context with events of shape {event}; got none.")
    if not isinstance(context, Tensor):
        raise TypeError(f"Expected a tensor for the context; got {type(context).__name__}.")
    return batch_shape(context, event, "a context")


def joint_batch(points: Shape, context: Shape) -> Shape:
    """The batch shape of points together with their context."""
    if not context or points == context:
        return points
    try:
        return torch.broadcast_shapes(points, context)
    except RuntimeError:
        raise ValueError(
            f"Expected a context whose batch shape broadcasts with {tuple(points)}; "
            f"got {tuple(context)}."
        ) from None


def as_rows(x: Tensor, batch: Shape, event_ndim: int) -> Tensor:
    """Broadcast ``x`` to a batch shape, and flatten that to one dimension."""
    split = x.ndim - event_ndim
    if x.shape[:split] != batch:
        x = x.expand(*batch, *x.shape[split:])
    return x.flatten(0, len(batch) - 1) if batch else x[None]


def from_rows(x: Tensor, batch: Shape) -> Tensor:
    """Undo the flattening of `as_rows`."""
    return x if len(batch) == 1 else x.reshape((*batch, *x.shape[1:]))


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic and of logdets: at least float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def sum_event(x: Tensor, event_ndim: int) -> Tensor:
    """Sum the last ``event_ndim`` dimensions, in at least float32."""
    dtype = wide(x.dtype)
    if event_ndim == 1 and x.dtype is dtype:  # the usual case, and the cheapest call
        return x.sum(-1)
    return x.sum(tuple(range(-event_ndim, 0)), dtype=dtype) if event_ndim else x.to(dtype)
