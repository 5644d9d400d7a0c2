"""Views between whole inputs, their kept and moved parts, and a conditioner's output."""

import torch
from torch import Tensor

Index = slice | Tensor
"""Positions along dimension 1. A slice makes a view; a tensor of indices makes a copy."""


def take(x: Tensor, index: Index) -> Tensor:
    """One part of ``x``."""
    return x[:, index] if isinstance(index, slice) else x.index_select(1, index)


def merge(kept: Tensor, moved: Tensor, kept_at: Index, moved_at: Index, like: Tensor) -> Tensor:
    """Put two parts back together, in the memory format of the tensor they were taken from."""
    dtype = torch.promote_types(kept.dtype, moved.dtype)
    if like.is_contiguous() and isinstance(kept_at, slice) and isinstance(moved_at, slice):
        if kept_at.step == moved_at.step == 1:
            return torch.cat([kept, moved] if kept_at.start == 0 else [moved, kept], 1)
        if kept.shape == moved.shape:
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
    """View (rows, count·n, ...), all of one parameter and then the next, as (count, rows, n, ...)."""
    return output.unflatten(1, (count, output.shape[1] // count)).transpose(0, 1)


def interleaved(output: Tensor, count: int) -> Tensor:
    """View (rows, n·count, ...), one element's parameters and then the next's, likewise."""
    return output.unflatten(1, (output.shape[1] // count, count)).movedim(2, 0)
