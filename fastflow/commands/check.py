"""Say which backend this machine gets, and compare its kernels with the float64 formula.

Without a GPU, TRITON_INTERPRET=1 runs the kernels in Triton's interpreter.
"""

import argparse
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastflow import backend, functional, masks, scales
from fastflow.flows import fused
from fastflow.flows.tabular import RealNVP, SplineFlow, TabularFlow
from fastflow.training import fit

Pairs = list[tuple[Tensor, Tensor]]
"""Results, each with its right value."""
Cases = Iterator[tuple[str, Callable[[], Pairs] | str]]
"""Names, each with a comparison or the reason why there is none."""

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
"""Of |result − right| / (1 + |right|). 16-bit results are float32 ones, rounded once."""
DIRECTIONS = {"forward": False, "inverse": True}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastflow check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"among {', '.join(PARTS)}; all by default")
    parts = parser.parse_args(argv).parts or list(PARTS)
    if not set(parts) <= set(PARTS):
        parser.error(f"Expected parts among {list(PARTS)}; got {parts}.")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not _describe(device):
        return 0
    print(f"\n{'':38}{'error':>8}{'allowed':>9}")
    failures = sum(not _report(*case) for part in parts for case in PARTS[part](device))
    print(f"\n{failures} FAILED." if failures else "\nAll agree.")
    return 1 if failures else 0


def _describe(device: torch.device) -> bool:
    """Print the device and its backend, and return whether there are kernels to compare."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"Device:  {name}, with torch {torch.__version__}")
    if (obstacle := backend.obstacle(device)) is not None:
        print(f"Backend: the pure-torch formula, because {obstacle}.")
        print("No kernel runs here, so there is nothing to compare.")
        return False
    import triton

    if device.type == "cuda":
        print(f"Backend: the kernels, because Triton {triton.__version__} serves this CUDA device.")
    else:
        print("Backend: the pure-torch formula, because there is no CUDA device.")
    if triton.knobs.runtime.interpret:
        print(f"The kernels below run in the interpreter of Triton {triton.__version__}.")
    return True


def _report(name: str, compare: Callable[[], Pairs] | str) -> bool:
    """Print the result that is furthest beyond its tolerance, and return whether all are within."""
    print(f"{name:38}", end="", flush=True)
    if isinstance(compare, str):
        print(f"skipped: {compare}")
        return True
    torch.manual_seed(0)
    try:
        with np.errstate(all="ignore"):  # the interpreter also computes the lanes past an end
            errors = [(_error(got, right), TOLERANCES[got.dtype]) for got, right in compare()]
    except Exception as problem:  # a kernel that cannot compile here must not hide the others
        print(f"FAILED: {type(problem).__name__}: {problem}")
        return False
    error, allowed = max(errors, key=lambda pair: pair[0] / pair[1])
    print(f"{error:8.0e}{allowed:9.0e}  {'ok' if error <= allowed else 'FAILED'}")
    return error <= allowed


def _error(got: Tensor, right: Tensor) -> float:
    if got.shape != right.shape:
        raise ValueError(
            f"Expected a result of shape {tuple(right.shape)}; got {tuple(got.shape)}."
        )
    relative = (got.double() - right).abs() / (1 + right.abs())
    return relative.nan_to_num(torch.inf).max().item()


def _operation(kind: str, device: torch.device) -> Cases:
    for dtype, (direction, inverse) in itertools.product(TOLERANCES, DIRECTIONS.items()):
        name = f"{kind} {direction}, {str(dtype).removeprefix('torch.')}"
        yield name, functools.partial(_compare_operation, kind, inverse, dtype, device)


def _compare_operation(kind: str, inverse: bool, dtype: torch.dtype, device: torch.device) -> Pairs:
    """Outputs, logdets and all gradients: for short odd rows, and for rows that are split."""
    pairs: Pairs = []
    operation: Any = functional.spline_coupling
    ends: Sequence[tuple[int, ...]] = [(), (8,), (8,), (7,)]
    layouts = [((67, 5), masks.alternating(5)), ((2, 2, 8, 24), None)]
    if kind == "affine":
        operation = functools.partial(functional.affine_coupling, scale_map=scales.Tanh())
        ends = [(), (), ()]
        layouts = [layouts[0], ((2, 2, 48, 64), masks.checkerboard((2, 48, 64)))]
    for shape, keep in layouts:
        inputs = [(0.5 * torch.randn(*shape, *end)).to(device, dtype) for end in ends]
        inputs[0] *= 4  # some points fall outside a spline's bound
        incoming = [torch.randn(size).to(device, dtype) for size in (shape, shape[:1])]
        call = functools.partial(
            operation,
            keep=None if keep is None else keep.to(device),
            inverse=inverse,
            event_ndim=len(shape) - 1,
        )
        with backend.use_backend("triton"):
            got = _with_gradients(call, inputs, incoming)
        with backend.use_backend("torch"):
            right = _with_gradients(call, [tensor.double() for tensor in inputs], incoming)
        pairs += zip(got, right, strict=True)
    return pairs


def _with_gradients(
    call: Callable[..., Sequence[Tensor]], inputs: list[Tensor], incoming: list[Tensor]
) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = call(*inputs)
    incoming = [grad.to(output.dtype) for grad, output in zip(incoming, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, inputs, incoming)]


def _flow(device: torch.device) -> Cases:
    for features, context, width in (3, 2, 50), (32, 0, 64):
        flow = _perturbed(RealNVP(features, context, layers=4, hidden=(width, width)), device)
        x = torch.randn(150, features, device=device)
        given = torch.randn(150, context, device=device) if context else None
        with torch.no_grad(), backend.use_backend("triton"):
            taken = fused.Finder()(flow, x, given) is not None
        compare = functools.partial(_compare_flow, flow, x, given)
        name = f"flow kernel, {features} features{', context' * bool(context)}"
        yield name, compare if taken else "on this device, flows go layer by layer"


@torch.no_grad()
def _compare_flow(flow: TabularFlow, x: Tensor, context: Tensor | None) -> Pairs:
    """Both directions: densities, and samples with theirs."""
    exact, draws = copy.deepcopy(flow).double(), len(x) if context is None else ()
    with backend.use_backend("triton"):
        torch.manual_seed(0)
        got = flow.log_prob(x, context), *flow.rsample_and_log_prob(draws, context)
    with backend.use_backend("torch"):
        torch.manual_seed(0)
        u, context = torch.randn_like(x).double(), None if context is None else context.double()
        samples, logdet = exact.transform(u, context)
        right = exact.log_prob(x, context), samples, exact.base.log_prob(u) - logdet
    return list(zip(got, right, strict=True))


def _graph(device: torch.device) -> Cases:
    for kind in RealNVP, SplineFlow:
        compare = functools.partial(_compare_fits, kind(3, 2, layers=2), device)
        name = f"graphed training of {kind.__name__}"
        yield name, compare if device.type == "cuda" else "it needs a CUDA device"


def _compare_fits(flow: TabularFlow, device: torch.device) -> Pairs:
    """The losses and the final densities, with a context and a short last batch."""
    flow, results = _perturbed(flow, device), []
    x, context = torch.randn(100, 5, device=device).split([3, 2], 1)
    for graph in True, False:
        torch.manual_seed(0)
        trained = copy.deepcopy(flow)
        options: Any = {"validation": 0, "epochs": 8, "batch_size": 64, "progress": False}
        history = fit(trained, x, context, graph=graph, **options)
        if history.graph != (graph and device.type == "cuda"):
            raise RuntimeError(f"Expected a fit with graph={graph}; got {history.graph}.")
        results.append((torch.tensor(history.loss), trained.log_prob(x, context)))
    return list(zip(*results, strict=True))


@torch.no_grad()
def _perturbed(flow: TabularFlow, device: torch.device) -> TabularFlow:
    """A new flow is the identity, which would prove nothing."""
    generator = torch.Generator().manual_seed(0)
    for parameter in flow.parameters():
        parameter.normal_(std=0.5 / parameter.shape[-1] ** 0.5, generator=generator)
    return flow.to(device)


PARTS: dict[str, Callable[[torch.device], Cases]] = {
    "affine": functools.partial(_operation, "affine"),
    "spline": functools.partial(_operation, "spline"),
    "flow": _flow,
    "graph": _graph,
}
