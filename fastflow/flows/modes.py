"""State that changes for the length of a ``with`` block, and then comes back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and then give each part the mode that it had."""
    modes = {inner: inner.training for inner in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for inner, training in modes.items():
            inner.training = training


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the CPU's generator and this device's. Forking all would start CUDA on each GPU."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
