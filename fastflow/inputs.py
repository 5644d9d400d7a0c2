"""Tensors from data as people have it."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Data = Tensor | ArrayLike
"""A tensor, a NumPy array, a DataFrame or nested lists."""


def as_tensor(data: Data, name: str) -> Tensor:
    """A tensor as it is; anything else as a floating-point tensor on the CPU, losing no digits."""
    if isinstance(data, Tensor):
        if data.is_complex():
            raise TypeError(f"Expected real numbers in {name}; got {data.dtype}.")
        return data
    array = np.asarray(data)
    if data is None or array.dtype.kind not in "biufO":  # NumPy would make a NaN of None
        got = None if data is None else array.dtype
        raise TypeError(f"Expected real numbers in {name}; got {got}.")
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    try:
        return torch.from_numpy(np.require(array, dtype, ["C", "W", "A"]))
    except (TypeError, ValueError) as error:
        raise TypeError(f"Expected real numbers in {name}: {error}.") from None
