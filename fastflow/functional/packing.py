"""Views between whole inputs, their kept and moved parts, and a conditioner's output."""

from collections.abc import Sequence

import torch
from torch import Tensor

Index = slice | Tensor
"""Positions along dimension 1. A slice makes a view; a tensor of indices makes a copy."""


def take(x: Tensor, index: Index) -> Tensor:
    """One part of ``x``."""
    return x[:, index] if isinstance(index, slice) else x.index_select(1, index)


def split(x: Tensor, kept_at: Index, moved_at: Index) -> Sequence[Tensor]:
    """Both parts of ``x``. Two runs come from one operation, whose backward pass is one ``cat``."""
    if isinstance(kept_at, slice) and isinstance(moved_at, slice):
        for order in 1, -1:
            first, second = (kept_at, moved_at)[::order]
            if first.step == second.step == 1 and first.stop == second.start > 0:
                return x.split_with_sizes([first.stop, second.stop - first.stop], 1)[::order]
    return take(x, kept_at), take(x, moved_at)


def merge(kept: Tensor, moved: Tensor, kept_at: Index, moved_at: Index, like: Tensor) -> Tensor:
    """Put two parts back together, in the memory format of the tensor they were taken from."""
    dtype = torch.promote_types(kept.dtype, moved.dtype)
    if like.is_contiguous() and isinstance(kept_at, slice) and isinstance(moved_at, slice):
        if kept_at.step == moved_at.step == 1:
            return torch.cat([kept, moved] if kept_at.start == 0 else [moved, kept], 1)
        if kept_at.step == moved_at.step == 2 and kept.shape == moved.shape:
            pair = [kept, moved] if kept_at.start == 0 else [moved, kept]
            return torch.stack(pair, 2).flatten(1, 2)
    # Made from `moved`, so that it is batched under vmap whenever either part is.
    if like.ndim > 2 and like.stride(1) == 1:
        whole = moved.new_empty(like.movedim(1, -1).shape, dtype=dtype).movedim(-1, 1)
    else:
        whole = moved.new_empty(like.shape, dtype=dtype)
    whole[:, kept_at] = kept.to(dtype)
    whole[:, moved_at] = moved.to(dtype)
    return whole


def chunked(output: Tensor, count: int) -> Tensor:
    """View (rows, count·n, ...), one parameter after another, as (count, rows, n, ...)."""
    return torch.unflatten(output, 1, (count, output.shape[1] // count)).transpose(0, 1)


def interleaved(output: Tensor, count: int) -> Tensor:
    """View (rows, n·count, ...), one element's parameters and then the next's, likewise."""
    return torch.unflatten(output, 1, (output.shape[1] // count, count)).movedim(2, 0)
