"""The one decision "kernel or formula", and every use of a private torch name."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Backend = Literal["auto", "torch", "triton"]

UNCHECKED_DISTRIBUTION = {"_validate_args": False}
"""The attribute that stops a distribution from checking values, and so from waiting for a GPU."""

_requested: ContextVar[Backend] = ContextVar("fastflow_backend", default="auto")


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Choose how couplings are computed inside a ``with`` block, in this thread.

    Args:
        name: "auto" takes the kernels for CUDA tensors and the formula elsewhere; where the
            kernels cannot run on a CUDA device, it warns once and takes the formula. "torch"
            always takes the formula. "triton" raises wherever the kernels cannot run.
    """
    if name not in get_args(Backend):
        raise ValueError(f"Expected a backend among {get_args(Backend)}; got {name!r}.")
    token = _requested.set(name)
    try:
        yield
    finally:
        _requested.reset(token)


def requested() -> Backend:
    """The argument of the innermost `use_backend`."""
    return _requested.get()


def takes_kernels(*tensors: Tensor) -> bool:
    """Whether an operation on these tensors, all on one device, runs as a kernel."""
    if torch.compiler.is_compiling():
        return False
    name = _requested.get()
    if name == "torch" or (name == "auto" and not tensors[0].is_cuda) or not is_plain(*tensors):
        return False
    reason = obstacle(tensors[0].device)
    if reason is None:
        return True
    if name == "triton":
        raise RuntimeError(f"The Triton backend cannot run: {reason}.")
    _warn_once(f"fastflow uses its slower pure-torch formula: {reason}.")
    return False


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"Triton {triton.__version__} is older than 3.6"
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return f"the kernels need a CUDA device, and this is {device}"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (7, 5):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 7.5"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # starting it builds a C module
        return f"Triton's driver needs a C compiler and Python's headers, and failed with {error!r}"
    return None


@functools.cache
def kernels(name: str) -> ModuleType:
    """A module of `fastflow.kernels`, which imports Triton and so waits for its first use."""
    return importlib.import_module(f"fastflow.kernels.{name}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def is_plain(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors in eager mode, whose memory holds their values.

    Compilers, tracers, `torch.func`, forward-mode AD and dispatch modes all need to see torch
    operations, so they get the formula.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if (
            type(tensor) not in (Tensor, nn.Parameter)
            or not torch._C._has_storage(tensor)  # the batched gradients of a vectorised Jacobian
            or tensor.is_meta
            or tensor.is_neg()
        ):
            return False
    return True


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling this module would do nothing but run its class's methods."""
    everywhere = nn.modules.module
    attributes = module.__dict__  # quicker than attributes, as modules define __getattr__
    return not (
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or "forward" in attributes
        or "inverse" in attributes
        or attributes.get("_compiled_call_impl") is not None
    )


def modules(root: nn.Module) -> list[nn.Module]:
    """A module and all inside it, like ``root.modules()`` but without making their names."""
    found = [root]
    for module in found:
        found.extend(child for child in module._modules.values() if child is not None)
    return found


def child(module: nn.Module, name: str) -> Any:
    """A submodule, in a tenth of the time that reading it as an attribute takes."""
    return module._modules[name]


def weight_and_bias(layer: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """A linear layer's parameters, likewise."""
    found: dict[str, Any] = layer._parameters
    return (found["weight"], found["bias"]) if len(found) == 2 else (layer.weight, layer.bias)


def has_grad_hooks(parameter: Tensor) -> bool:
    """Whether a user's code runs when this parameter gets its gradient."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in one call."""
    torch._foreach_copy_(targets, sources)


def prefers_onednn() -> bool:
    """Whether oneDNN multiplies large float32 matrices much faster than `torch.matmul` does.

    That calls MKL, which leaves the AVX-512 units of AMD's processors unused.
    """
    return _is_amd_avx512() and torch._C._get_mkldnn_enabled()


@functools.cache
def _is_amd_avx512() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    processor = torch.cpu.get_capabilities()
    return bool(processor.get("avx512_f") and processor.get("sse4a"))  # only AMD has SSE4a


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` through oneDNN, without gradients. It copies an ``x`` that is not contiguous."""
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # or it would take a reference loop, which is far slower
    bias = None if bias is None else bias.contiguous()  # it would ignore the stride
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def where_positive(gate: Tensor, x: Tensor, overwrite: bool = False) -> Tensor:
    """``torch.where(gate <= 0, 0, x)``, but vectorised on a CPU: it is a ReLU's backward pass.

    With ``overwrite``, the result takes the memory of ``x`` unless a derivative needs that.
    """
    select = torch.ops.aten.threshold_backward
    if overwrite and not (x.requires_grad or gate.requires_grad) and is_plain(x):
        return select.grad_input(x, gate, 0, grad_input=x)
    return select.default(x, gate, 0)
