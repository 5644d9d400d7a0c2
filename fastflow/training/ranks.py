"""The processes that share a fit under torchrun. One process alone is rank 0 of 1."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastflow.flows.modes import forked_rng

T = TypeVar("T")


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def gather(value: T) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def from_first(value: T) -> T:
    """Rank 0's value."""
    values = [value]
    if size() > 1:
        dist.broadcast_object_list(values, src=0)
    return values[0]


def share_state(module: nn.Module) -> None:
    """Give every rank the weights, masks and statistics of rank 0."""
    if size() > 1:
        state: dict[str, Any] = {
            name: value.cpu() if isinstance(value, Tensor) else value
            for name, value in module.state_dict().items()
        }
        module.load_state_dict(from_first(state))


@contextmanager
def joined(device: torch.device) -> Iterator[int]:
    """Join the other ranks, give each its own noise, and yield a seed that all of them share."""
    with torch.accelerator.device_index(None if device.type == "cpu" else device.index):
        if dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(_leave)
        seed = from_first(int(torch.randint(2**31, (), device="cpu")))
        with seeded(seed + 1 + rank(), device):
            yield seed


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from this seed on the CPU and the device, and then go on with the earlier streams."""
    with forked_rng(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
