"""Random shapes and strides against the formula, with tiles so small that every edge is crossed."""

import math
import random

import pytest
import torch

import fastflow as ff
from tests.functional.operations import AFFINE, assert_matches_formula, both_operations, spline
from tests.helpers import randomize

pytestmark = pytest.mark.usefixtures("kernels")
layout = pytest.importorskip("fastflow.kernels.layout")
launch = pytest.importorskip("fastflow.kernels.launch")


@pytest.fixture
def small_tiles(tile_threads, monkeypatch):
    """Also fill new outputs with NaN, so that an element which is never written shows."""
    tile_threads(4, 8)
    for owner, name in (torch, "empty_like"), (torch.Tensor, "new_empty"):
        make = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, make=make, **k: make(*a, **k).fill_(math.nan))


def scatter(tensor, rng):
    """The same values in another order, with gaps and an offset."""
    if rng.random() < 0.4:
        return tensor
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    steps = [rng.choice([1, 1, 1, 2]) for _ in order]
    starts = [rng.choice([0, 0, 1, 4]) for _ in order]
    sizes = [
        tensor.shape[d] * step + start for d, step, start in zip(order, steps, starts, strict=True)
    ]
    view = tensor.new_zeros(sizes)[tuple(map(slice, starts, sizes, steps))]
    return view.permute([order.index(d) for d in range(tensor.ndim)]).copy_(tensor)


def shrink(tensor, ndim, rng):
    """Cut some of the first dimensions to size 1, so that they broadcast."""
    return tensor[tuple(slice(1 if rng.random() < 0.15 else None) for _ in range(ndim))]


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("seed", range(40))
def test_random_layouts(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 5 == 0:
        monkeypatch.setattr(layout, "INT32_LIMIT", 0)
    op = spline(rng.choice([2, 3, 9])) if seed % 4 == 0 else AFFINE
    shape = [1000]
    while math.prod(shape) > (200 if op is AFFINE else 40):
        shape = [rng.choice([1, 2, 3, 4, 5, 8, 12, 36]) for _ in range(rng.randint(1, 4))]
    single = op is AFFINE and seed % 2
    x, *parameters = op.inputs(*shape, dtype=torch.float32 if single else torch.float64)
    keep = scatter(shrink(torch.rand(shape) < 0.4, len(shape), rng), rng)
    assert_matches_formula(
        op,
        [scatter(x, rng), *(scatter(shrink(p, len(shape), rng), rng) for p in parameters)],
        tolerance=1e-4 if single else 1e-10,
        keep=rng.choice([None, keep, keep[0]]),
        inverse=rng.random() < 0.5,
        event_ndim=rng.randint(0, len(shape)),
    )


def test_offsets_widen_when_any_operand_needs_it():
    def index(shape, *strides):
        operands = [layout.Strided(*s) for s in strides]
        return str(layout.plan(shape, 1, operands, 4, layout.tl.float32).tiling.index)

    assert index((2**20, 2**10), [(2**10, 1)]) == "int32"
    assert index((2**21, 2**10), [(2**10, 1)]) == "int64"
    assert index((2**21, 2**10), [(0, 1)]) == "int64"
    assert index((2**20, 2**10), [(2**10, 1)], [(2**11, 1)]) == "int64"
    assert index((2**20, 2**8), [(2**8, 1)], [(2**8, 1), 8, 2**28]) == "int64"


@both_operations
def test_only_the_inputs_are_saved(op):
    inputs = [t.requires_grad_() for t in op.inputs(3, 4)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t):
        op(*inputs)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in inputs]


@pytest.mark.parametrize("kind", [ff.AffineCoupling, ff.SplineCoupling])
def test_a_conditioners_output_and_its_gradient_are_never_copied(kind, monkeypatch):
    layer = randomize(kind(ff.masks.alternating(6)))
    outputs, operands = [], []
    layer.conditioner.register_forward_hook(lambda module, args, output: outputs.append(output))
    run = launch._run
    monkeypatch.setattr(launch, "_run", lambda *args: (operands.append(args[2]), run(*args)))

    y, logdet = layer(torch.randn(5, 6))
    (grad,) = torch.autograd.grad(y.sum() + logdet.sum(), outputs)
    forward, backward = ({t.data_ptr() for t in each if t is not None} for each in operands)
    assert outputs[0].data_ptr() in forward & backward
    assert grad.data_ptr() in backward
