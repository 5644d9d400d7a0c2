"""One training step: loss, gradient, clipping, AdamW and the average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastflow import backend, shapes
from fastflow.training import ranks

Batch = tuple[Any, ...]
"""The arguments of an objective: tensors on its device, numbers and None."""

AVERAGING = 8
"""The average of the weights reaches back over about one in this many of the steps so far."""


class Step:
    """Lowers ``objective(*batch)``, without reading anything back from the device.

    The optimiser works on one vector of all the weights, in at least float32, so its cost in
    Python and in launches does not grow with the number of layers. Matrices and convolution
    kernels come first in it, and only they decay.
    """

    def __init__(
        self, objective: nn.Module, weight_decay: float, capturable: bool, max_norm: float = 5.0
    ) -> None:
        trained = [(name, p) for name, p in objective.named_parameters() if p.requires_grad]
        trained.sort(key=lambda item: item[1].ndim < 2)
        self.names = [name for name, _ in trained]
        self.parameters: list[Tensor] = [p for _, p in trained]
        self.objective = DistributedDataParallel(objective) if ranks.size() > 1 else objective
        self.capturable, self.max_norm = capturable, max_norm
        objective.zero_grad()

        weights = torch.cat([p.detach().flatten() for p in self.parameters])
        self.weights = weights.to(shapes.wide(weights.dtype))
        self.gradient = torch.zeros_like(self.weights)
        self.average = self.weights.clone()
        self.views = self._split(self.weights)
        # What changes from step to step is held in tensors, which a CUDA graph reads anew.
        self.rate = self.weights.new_zeros((), dtype=torch.float32)
        self.blend = self.weights.new_zeros(())

        decayed = sum(p.numel() for p in self.parameters if p.ndim >= 2)
        groups = []
        for part, decay in (slice(decayed), weight_decay), (slice(decayed, None), 0.0):
            vector = self.weights[part]
            vector.grad = self.gradient[part]
            if len(vector):
                groups.append({"params": [vector], "weight_decay": decay})
        self.optimizer = torch.optim.AdamW(groups, self.rate, betas=(0.9, 0.99), fused=True)

    def schedule(self, done: int, rate: float) -> None:
        """Set the learning rate of the next step, which follows ``done`` others."""
        self.rate.fill_(rate)
        self.blend.fill_(AVERAGING / (done + AVERAGING))

    def __call__(self, batch: Batch) -> Tensor:
        """Take a step. Returns the loss before it, or NaN if its gradient is not finite."""
        if self.capturable:
            # Autograd ties a leaf to the stream of its first use for as long as any result of
            # that use is alive. A capture must not touch another stream, so it gets new leaves.
            leaves = [p.detach().requires_grad_() for p in self.parameters]
            stand_ins = dict(zip(self.names, leaves, strict=True))
            loss = torch.func.functional_call(self.objective, stand_ins, batch)
        else:
            leaves, loss = self.parameters, self.objective(*batch)
        loss.backward(inputs=leaves)

        with torch.no_grad():
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in leaves]
            torch.cat([gradient.flatten() for gradient in gradients], out=self.gradient)
            for leaf in leaves:
                leaf.grad = None
            norm = torch.linalg.vector_norm(self.gradient)
            self.gradient.div_((norm / self.max_norm).clamp_(min=1))
            self.optimizer.step()
            self.average.lerp_(self.weights, self.blend)
            self._load(self.views)
            return loss + 0 * norm

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the objective the averaged weights for the length of a ``with`` block."""
        self._load(self._split(self.average))
        yield
        self._load(self.views)

    def _split(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([p.numel() for p in self.parameters])
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]

    @torch.no_grad()
    def _load(self, values: list[Tensor]) -> None:
        backend.copy_all(self.parameters, values)
