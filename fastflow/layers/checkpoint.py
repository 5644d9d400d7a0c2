"""Running a layer again in the backward pass, instead of keeping its activations."""

from collections.abc import Callable

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from fastflow import backend
from fastflow.layers.actnorm import ActNorm
from fastflow.layers.interface import apply

Apply = Callable[[nn.Module, Tensor, Tensor | None, bool], tuple[Tensor, Tensor]]


class _Step(nn.Module):
    """One way to run a layer, as the ``forward`` that `functional_call` needs."""

    def __init__(self, layer: nn.Module, inverse: bool, how: Apply) -> None:
        super().__init__()
        self.layer, self.backwards, self.how = layer, inverse, how

    def forward(self, x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.how(self.layer, x, context, self.backwards)


def can_checkpoint() -> bool:
    """Whether a backward pass may follow, and not under `torch.func`, which cannot recompute."""
    return torch.is_grad_enabled() and (torch.compiler.is_compiling() or backend.is_plain())


def checkpointed(
    layer: nn.Module, x: Tensor, context: Tensor | None, inverse: bool, how: Apply = apply
) -> tuple[Tensor, Tensor]:
    """Run a layer, keeping only its inputs. The second run has the first's backend and state."""
    checkpoint = torch.utils.checkpoint.checkpoint
    if torch.compiler.is_compiling():  # the compiler traces once, and replays without side effects
        return checkpoint(how, layer, x, context, inverse, use_reentrant=False)

    step, name = _Step(layer, inverse, how), backend.requested()
    # Under `functional_call`, the layer will hold other tensors by the time of the backward pass.
    state = dict(step.named_parameters()) | dict(step.named_buffers())
    before = {
        key: buffer.clone()
        for prefix, module in step.named_modules()
        if module.training and not isinstance(module, ActNorm)  # which is set before it is used
        for key, buffer in module.named_buffers(prefix, recurse=False)
        if key in state and not nn.parameter.is_lazy(buffer)
    }
    first = True

    def run(x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        nonlocal first
        if first:
            first = False
            return step(x, context)
        # Running statistics are updated in copies, which are then dropped.
        copies = {key: buffer.clone() for key, buffer in before.items()}
        with backend.use_backend(name):
            return torch.func.functional_call(step, state | copies, (x, context))

    return checkpoint(run, x, context, use_reentrant=False)
