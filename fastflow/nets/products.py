"""A ReLU network from its parameters, by the fastest route to its matrix products.

On a CPU, many rows go through in blocks that stay in cache, and through oneDNN where that is faster
than ``F.linear``. Its backward pass computes a block's activations again, which is quicker than
fetching them from memory, so only the first block's are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastflow import backend

BLOCK_ROWS = 2**13
# oneDNN is slower to start. It pays from this size of the largest weight, and from this many
# multiplications in the product with it.
MIN_WEIGHT = 2**11
MIN_WORK = 10**7
MIN_WORK_WITH_GRAD = 2**24

Linear = Callable[[Tensor, Tensor, Tensor], Tensor]
Network = Callable[[Tensor, Sequence[Tensor]], Tensor]


def route(like: Tensor, parameters: Sequence[Tensor]) -> Network:
    """The quickest way to apply a network to an input with the rows and the device of ``like``.

    A network is linear layers, given as weight, bias, weight, bias, ..., with ReLUs between them.
    """
    if not like.is_cpu or torch.compiler.is_compiling() or like.ndim != 2:
        return _run
    recorded, rows = torch.is_grad_enabled(), like.shape[0]
    largest = max(map(Tensor.numel, parameters[::2]))
    least = MIN_WORK_WITH_GRAD if recorded else MIN_WORK
    if largest >= MIN_WEIGHT and rows * largest >= least and _takes_onednn(like, parameters):
        return _run_with_onednn
    return _run if recorded or rows < BLOCK_ROWS or not backend.is_plain(like) else _run_in_blocks


def _takes_onednn(like: Tensor, parameters: Sequence[Tensor]) -> bool:
    return (
        backend.prefers_onednn()
        and backend.is_plain(like, *parameters)
        and not torch.is_autocast_enabled("cpu")
        and all(t.dtype is torch.float32 and t.is_cpu and t.numel() for t in parameters)
    )


def _run(x: Tensor, parameters: Sequence[Tensor], linear: Linear = F.linear) -> Tensor:
    for i in range(0, len(parameters) - 2, 2):
        x = linear(x, parameters[i], parameters[i + 1]).relu_()  # oneDNN's ReLU turns NaN into 0
    return linear(x, parameters[-2], parameters[-1])


def _run_in_blocks(x: Tensor, parameters: Sequence[Tensor], linear: Linear = F.linear) -> Tensor:
    return _join([_run(block, parameters, linear) for block in _blocks(x, 0)], 0)


def _run_with_onednn(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    # oneDNN generates code for each new shape. Rounding up to five binary digits leaves few.
    rows = x.shape[0]
    extra = -rows % 2 ** max(rows.bit_length() - 5, 0)
    if extra:
        x = F.pad(x, (0, 0, 0, extra))
    if torch.is_grad_enabled():
        output = _Network.apply(x, *parameters)
        return (output[:, :rows] if extra else output).T
    output = (_run if rows < BLOCK_ROWS else _run_in_blocks)(x, parameters, backend.onednn_linear)
    return output[:rows] if extra else output


class _Network(torch.autograd.Function):
    """From (rows, inputs) to (outputs, rows).

    oneDNN reads its second factor in either order, but copies its first unless that is contiguous.
    With the rows innermost in activations and gradients, no large factor needs a copy.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        first, *others = _blocks(x, 0)
        hidden = _hidden(first, parameters)
        outputs = [_transposed(hidden[-1], *parameters[-2:])]
        outputs += [_transposed(_hidden(b, parameters)[-1], *parameters[-2:]) for b in others]
        ctx.save_for_backward(x, *parameters, *hidden[1:])
        return _join(outputs, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, *needed = ctx.needs_input_grad
        x, *saved = ctx.saved_tensors
        parameters, kept = saved[: len(needed)], saved[len(needed) :]
        grads: list[Tensor | None] = [None] * len(needed)
        grads_x = []
        for n, (block, grad) in enumerate(zip(_blocks(x, 0), _blocks(grad_output, 1), strict=True)):
            # A second derivative needs the history of the activations, which the kept ones lack.
            inputs = _hidden(block, parameters) if n or torch.is_grad_enabled() else [block, *kept]
            grad = grad.contiguous()
            for i in reversed(range(0, len(parameters), 2)):
                h = inputs.pop().T
                if needed[i]:
                    grads[i] = _add(grads[i], _product(grad, h))
                if needed[i + 1]:
                    grads[i + 1] = _add(grads[i + 1], grad.sum(1))
                if i:
                    grad = _product(parameters[i].T, grad.T)
                    grad = backend.where_positive(h, grad, overwrite=True)
            if needs_x:
                grads_x.append(_product(parameters[0].T, grad.T))
        return _join(grads_x, 1).T if needs_x else None, *grads


def _hidden(x: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The input of each layer. All but the first have their rows innermost."""
    inputs = [x]
    for i in range(0, len(parameters) - 2, 2):
        inputs.append(_transposed(inputs[-1], parameters[i], parameters[i + 1]).relu_().T)
    return inputs


def _transposed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer's output, of shape (outputs, rows)."""
    return _product(weight, x).add_(bias.unsqueeze(1))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ, by ``F.linear`` where it has to be differentiated or batched."""
    if torch.is_grad_enabled() or not backend.is_plain(a, b):
        return F.linear(a, b)
    return backend.onednn_linear(a, b, None)


def _blocks(x: Tensor, dim: int) -> Sequence[Tensor]:
    count = x.shape[dim] // BLOCK_ROWS
    return x.chunk(count, dim) if count > 1 else [x]


def _join(blocks: list[Tensor], dim: int) -> Tensor:
    return torch.cat(blocks, dim) if len(blocks) > 1 else blocks[0]


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total + term
