"""Coupling layers: a mask, a conditioner and a transform."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fastflow import backend, nets, scales, shapes
from fastflow.functional.affine import Affine
from fastflow.functional.outputs import couple_elements, couple_events
from fastflow.functional.packing import Index, merge, split
from fastflow.functional.spline import Spline
from fastflow.functional.transform import Transform


class Coupling(nn.Module):
    """Transform the elements where ``keep`` is False, as a function of the others.

    A layer is packed if ``keep`` varies along the first event dimension alone. Its conditioner
    then gets only the kept slices, and returns parameters for only the others. Otherwise it gets
    the whole input with the other elements set to zero, and returns parameters for all.
    """

    keep: Tensor
    order: Tensor
    """Of a packed layer: the kept positions, then the moved ones."""
    sides: tuple[tuple[int, ...], tuple[int, ...]] | None
    """Of a packed layer: the kept and the moved positions, known without asking the device."""

    def __init__(
        self,
        transform: Transform,
        keep: Tensor | ArrayLike,
        conditioner: nn.Module | None,
        context: int | Sequence[int],
        hidden: Sequence[int],
        periodic: bool,
    ) -> None:
        super().__init__()
        self.transform = transform
        self.context_shape = shapes.as_context_shape(context)
        self.register_buffer("keep", _as_mask(keep))
        self._read_mask()
        if conditioner is None:
            conditioner = self._default_conditioner(context, hidden, periodic)
        elif not isinstance(conditioner, nn.Module):
            raise TypeError(f"Expected an nn.Module as the conditioner; got {conditioner!r}.")
        self.conditioner = conditioner

    def forward(self, u: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map base to data, and return the output and its logdet."""
        return run_couplings([self], u, context, inverse=False)

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map data to base, and return the output and its logdet."""
        return run_couplings([self], x, context, inverse=True)

    def complements(self, other: "Coupling") -> bool:
        """Whether both are packed, take the same input, and each keeps what the other moves."""
        return (
            self.sides is not None
            and self.sides[::-1] == other.sides
            and self.event_shape == other.event_shape
            and self.context_shape == other.context_shape
        )

    def extra_repr(self) -> str:
        return f"event={self.event_shape}, transform={self.transform}"

    def _default_conditioner(
        self, context: int | Sequence[int], hidden: Sequence[int], periodic: bool
    ) -> nn.Module:
        slices, *space = self.event_shape
        inputs, moved = (slices, slices) if self.sides is None else map(len, self.sides)
        outputs = self.transform.count * moved
        if space:
            return nets.ConvNet(
                inputs, outputs, hidden, dims=len(space), context=context, periodic=periodic
            )
        seen = 0 if self.context_shape is None else math.prod(self.context_shape)
        return nets.MLP(inputs + seen, outputs, hidden)

    def _read_mask(self) -> None:
        """Derive all that calls need from ``keep``, so that none of them waits for a GPU."""
        keep = self.keep
        self.event_shape = tuple(keep.shape)
        by_slice = keep.reshape(len(keep), -1)
        self.sides = None
        if torch.equal(by_slice, by_slice[:, :1].expand_as(by_slice)):
            flags = by_slice[:, 0].tolist()
            kept, moved = (tuple(i for i, f in enumerate(flags) if f == v) for v in (True, False))
            self.sides = kept, moved
            self._slices = (_as_slice(kept), _as_slice(moved))
            if len(keep) == 1:  # which fits any size
                self._slices = (slice(0, None if kept else 0, 1), slice(0, 0 if kept else None, 1))
            with torch.inference_mode(False):  # or autograd could not save it later
                order = torch.tensor(kept + moved, device=keep.device)
            old = getattr(self, "order", None)  # a CUDA graph may hold its address
            stale = old is None or old.is_inference() or old.device != order.device
            if stale or not torch.equal(self.order, order):
                self.register_buffer("order", order, persistent=False)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._read_mask()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "keep" or "sides" not in vars(self) or torch.compiler.is_compiling():
            return super().__setattr__(name, value)
        device = value.device if isinstance(value, Tensor) else self.keep.device
        super().__setattr__(name, _as_mask(value).to(device))
        self._read_mask()

    def _positions(self) -> tuple[Index, Index]:
        assert self.sides is not None
        kept, moved = self._slices
        count = len(self.sides[0])
        return (
            self.order[:count] if kept is None else kept,
            self.order[count:] if moved is None else moved,
        )

    def _batch_shape(self, x: Tensor, context: Tensor | None) -> shapes.Shape:
        """Check a call's arguments, and return their joint batch shape."""
        shapes.check_floating(x)
        event = self.event_shape
        lead = x.ndim - len(event)
        if lead < 0 or not (x.shape[lead:] == event or shapes.fits(event, x.shape[lead:])):
            raise ValueError(f"Expected x with events of shape {event}; got {tuple(x.shape)}.")
        batch = shapes.joint_batch(
            x.shape[:lead], shapes.context_batch(context, self.context_shape)
        )
        for name, tensor in ("the layer", self.keep), ("the context", context):
            if tensor is not None and tensor.device != x.device:
                raise ValueError(f"Expected {name} on x's device, {x.device}; got {tensor.device}.")
        return batch

    def _network(self, like: Tensor) -> Callable[..., Tensor]:
        """The conditioner, or for an unhooked default one a function that is quicker to call."""
        conditioner = backend.child(self, "conditioner")
        if type(conditioner) is nets.MLP and backend.is_unhooked(conditioner):
            return conditioner.bind(like)
        return conditioner

    def _condition(
        self, network: Callable[..., Tensor], seen: Tensor, x: Tensor, context: Tensor | None
    ) -> Tensor:
        """The parameters for ``x`` that the `_network` makes of ``seen``."""
        output = network(seen) if context is None else network(seen, context)
        count = self.transform.count
        rows, slices, *space = x.shape
        expected = (rows, count * slices, *space)
        if not isinstance(output, Tensor) or output.shape != expected:
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"Expected the conditioner to return shape {expected}, which is {count} "
                f"parameters for each element of {tuple(x.shape)}; got {got}."
            )
        return output


def run_couplings(
    layers: Sequence[Coupling], x: Tensor, context: Tensor | None, inverse: bool
) -> tuple[Tensor, Tensor]:
    """Apply one layer, or several that each complement the last, with one split and one merge."""
    first = layers[0]
    batch = first._batch_shape(x, context)
    x = shapes.as_rows(x, batch, len(first.event_shape))
    if context is not None and first.context_shape is not None:
        context = shapes.as_rows(context, batch, len(first.context_shape))

    if first.sides is None:
        keep = first.keep
        if x.ndim > 2 and x.stride(1) == 1:  # `where` follows its mask's memory format
            keep = keep.movedim(0, -1).contiguous().movedim(-1, 0)
        output = first._condition(first._network(x), torch.where(keep, x, 0), x, context)
        y, logdet = couple_events(first.transform, x, output, inverse, keep)
    else:
        parts, logdets = run_parts(layers, x, context, inverse)
        y, logdet = merge_parts(layers[-1], parts, x), sum_parts(logdets)
    return shapes.from_rows(y, batch), shapes.from_rows(logdet, batch)


def run_parts(
    layers: Sequence[Coupling],
    x: Tensor,
    context: Tensor | None,
    inverse: bool,
    with_logdet: bool = True,
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """Split checked rows, and hand the parts through packed layers that each complement the last.

    Returns:
        The last layer's kept and moved part, and the logdets of those that any layer moved. For
        features on a CPU these are by element, since a sum over a few features is slow.
    """
    moved, kept = split(x, *layers[0]._positions())  # each layer starts by swapping the two
    by_element = x.ndim == 2 and x.is_cpu and not backend.takes_kernels(x)
    update = couple_elements if by_element else couple_events
    # Python is slower between the products, which push it out of the cache.
    networks = [layer._network(x) for layer in layers]
    logdets: list[Tensor] = []
    for layer, network in zip(layers, networks, strict=True):
        kept, moved = moved, kept
        output = layer._condition(network, kept, moved, context)
        moved, step = update(layer.transform, moved, output, inverse)
        if with_logdet:
            logdets.append(step if len(logdets) < 2 else logdets.pop(0) + step)
        del output, step  # or they would add to the next conditioner's peak of memory
    return (kept, moved), logdets


def merge_parts(last: Coupling, parts: Sequence[Tensor], like: Tensor) -> Tensor:
    """The output whose parts `run_parts` returned."""
    return merge(parts[0], parts[1], *last._positions(), like)


def sum_parts(logdets: list[Tensor]) -> Tensor:
    """One number for each row, from the logdets that `run_parts` returned."""
    if logdets[0].shape != logdets[-1].shape:
        return torch.cat(logdets, 1).sum(1)
    total = functools.reduce(torch.add, logdets)
    return total if total.ndim == 1 else total.sum(1)


def _as_mask(keep: Tensor | ArrayLike) -> Tensor:
    values = torch.as_tensor(keep)
    if values.ndim == 0 or values.numel() == 0:
        raise ValueError(f"Expected keep in the shape of an event; got {tuple(values.shape)}.")
    others = values[(values != 0) & (values != 1)]
    if len(others):
        raise ValueError(f"Expected keep to hold booleans, or 0 and 1; got {others[0].item()}.")
    return (values != 0).contiguous()


def _as_slice(positions: tuple[int, ...]) -> slice | None:
    """The slice that takes these positions, if they are evenly spaced."""
    steps = {b - a for a, b in pairwise(positions)} or {1}
    if len(steps) > 1:
        return None
    return slice(positions[0], positions[-1] + 1, steps.pop()) if positions else slice(0, 0, 1)


class AffineCoupling(Coupling):
    """x = u·exp(s) + t where ``keep`` is False, with s and t computed from the other elements.

    Args:
        keep: A mask in the shape of an event; a dimension of size 1 fits any size.
        conditioner: A module called as ``conditioner(kept)`` or ``conditioner(kept, context)``,
            which returns [raw log-scale, shift], chunked along dimension 1. With the default
            one, a new layer is the identity.
        context: The size or event shape of the context, or 0 for none.
        hidden: The widths of the default conditioner.
        periodic: Whether a default convolutional conditioner wraps around the edges.
        scale_map: The map from the raw log-scale to s: see `fastflow.scales`.
    """

    def __init__(
        self,
        keep: Tensor | ArrayLike,
        conditioner: nn.Module | None = None,
        *,
        context: int | Sequence[int] = 0,
        hidden: Sequence[int] = (64, 64),
        periodic: bool = False,
        scale_map: Callable[[Tensor], Tensor] | None = scales.Tanh(),  # noqa: B008 (frozen)
    ) -> None:
        super().__init__(Affine(scale_map), keep, conditioner, context, hidden, periodic)
        self.scale_map = scale_map  # a module's parameters are then trained, moved and saved

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "scale_map":
            transform = Affine(value)
            super().__setattr__(name, value)
            name, value = "transform", transform
        super().__setattr__(name, value)


class SplineCoupling(Coupling):
    """A rational-quadratic spline where ``keep`` is False, shaped by the other elements.

    Args:
        keep: A mask in the shape of an event; a dimension of size 1 fits any size.
        conditioner: A module called as ``conditioner(kept)`` or ``conditioner(kept, context)``,
            which returns ``bins`` widths, ``bins`` heights and ``bins − 1`` slopes, each a chunk
            along dimension 1. With the default one, a new layer is the identity.
        context: The size or event shape of the context, or 0 for none.
        hidden: The widths of the default conditioner.
        periodic: Whether a default convolutional conditioner wraps around the edges.
        bins: The number of bins, from 2 to 64.
        bound: The layer is the identity outside ±bound.
    """

    def __init__(
        self,
        keep: Tensor | ArrayLike,
        conditioner: nn.Module | None = None,
        *,
        context: int | Sequence[int] = 0,
        hidden: Sequence[int] = (64, 64),
        periodic: bool = False,
        bins: int = 8,
        bound: float = 5.0,
    ) -> None:
        bins = shapes.as_size(bins, "bins")
        spline = Spline(bins, -float(bound), float(bound))
        super().__init__(spline, keep, conditioner, context, hidden, periodic)
