"""The training step, replayed as a CUDA graph."""

import gc
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fastflow import backend
from fastflow.flows.base import StandardNormal
from fastflow.flows.flow import Flow
from fastflow.flows.own import is_own
from fastflow.training.step import Batch, Step

WARM_UP = 3
MAX_GRAPHS = 4


def is_replayable(flow: Flow) -> bool:
    """Whether a replay is sure to do all that calling this flow would."""
    # torch's distributions check values on the host, and checkpoints read the generator there.
    checkpointed = any(getattr(module, "checkpoint", False) for module in flow.modules())
    hooked = any(map(backend.has_grad_hooks, flow.parameters()))
    return is_own(flow) and type(flow.base) is StandardNormal and not (checkpointed or hooked)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a capture, which fails if a graph left in some dead cycle is destroyed meanwhile."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Replay:
    """A `Step` that becomes one graph for each shape of batch that keeps coming.

    The warm-up for a shape is its first real steps, and a capture computes nothing, so there is
    nothing to undo: the weights, the optimiser and the noise are those of the eager loop.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        self.seen: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Batch, Tensor]] = {}

    def __call__(self, batch: Batch) -> Tensor:
        key = tuple(item.shape if isinstance(item, Tensor) else item for item in batch)
        if key not in self.graphs:
            self.seen[key] += 1
            if self.seen[key] <= WARM_UP or len(self.graphs) == MAX_GRAPHS:
                return self._run_aside(batch)
            self.graphs[key] = self._capture(batch)
        graph, inputs, loss = self.graphs[key]
        for target, item in zip(inputs, batch, strict=True):
            if isinstance(item, Tensor):
                target.copy_(item)
        graph.replay()
        return loss.clone()

    def _run_aside(self, batch: Batch) -> Tensor:
        """An eager step on the stream of the captures, where libraries must set themselves up."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.step(_copy(batch))
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss

    def _capture(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch, Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), _copy(batch)
        # Graphs run one at a time and keep nothing between replays, so they can share memory.
        pool = next((earlier.pool() for earlier, *_ in self.graphs.values()), None)
        self._mark_capturable(True)
        # "thread_local" lets a DataLoader's thread go on pinning memory meanwhile.
        capture = torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local")
        with collector_paused(), capture:
            loss = self.step(inputs)
        self._mark_capturable(False)
        return graph, inputs, loss

    def _mark_capturable(self, capturable: bool) -> None:
        """Fused AdamW runs the same either way, but it objects to a mark that is not the truth."""
        for group in self.step.optimizer.param_groups:
            group["capturable"] = capturable


def _copy(batch: Batch) -> Batch:
    """Fresh tensors, so that warm-up and capture see one alignment and compile the same kernels."""
    return tuple(item.clone() if isinstance(item, Tensor) else item for item in batch)
