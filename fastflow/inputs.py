"""Tensors from data as people have it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Data = Tensor | ArrayLike
"""A tensor, a NumPy array, a DataFrame or nested lists."""


def as_tensor(data: Data, name: str) -> Tensor:
    """A tensor as it is; anything else as a floating-point tensor on the CPU, losing no digits.

    The masked entries of a masked array become NaN.
    """
    if isinstance(data, Tensor):
        if data.is_complex():
            raise TypeError(f"Expected real numbers in {name}; got {data.dtype}.")
        return data
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"Expected {name} as one array, with equal rows: {error}") from None
    if data is None or array.dtype.kind not in "biufO":  # NumPy would make a NaN of None
        got = None if data is None else array.dtype
        raise TypeError(f"Expected real numbers in {name}; got {got}.")
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    try:
        array = np.require(array, dtype, ["C", "W", "A"])
    except (TypeError, ValueError):
        index, value = next(item for item in np.ndenumerate(array) if not _is_number(item[1]))
        raise TypeError(f"Expected real numbers in {name}; got {value!r} at {index}.") from None
    if isinstance(data, np.ma.MaskedArray):
        array = np.where(data.mask, np.nan, array)
    return torch.from_numpy(array)


def _is_number(value: Any) -> bool:
    try:
        return np.ndim(np.float64(value)) == 0
    except (TypeError, ValueError):
        return False
