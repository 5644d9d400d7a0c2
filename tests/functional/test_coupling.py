"""What both operations promise, on both backends."""

import math

import pytest
import torch
from torch.testing import assert_close

import fastflow as ff
from tests.functional.operations import (
    AFFINE,
    assert_matches_formula,
    both_directions,
    both_operations,
    expected,
    results,
)

pytestmark = [pytest.mark.usefixtures("backend"), both_operations]


@both_directions
def test_logdet_is_the_jacobians(op, inverse):
    x, *parameters = op.inputs(5)
    options = {"keep": torch.tensor([True, False, False, True, False]), "inverse": inverse}
    jacobian = torch.autograd.functional.jacobian(lambda x: op(x, *parameters, **options)[0], x)
    assert_close(op(x, *parameters, **options)[1], jacobian.slogdet().logabsdet)


def test_inverse_undoes_forward(op):
    x, *parameters = op.inputs(20, 7)
    y, logdet = op(x, *parameters)
    assert (y - x).abs().mean() > 0.1
    assert_close(op(y, *parameters, inverse=True), (x, -logdet), rtol=1e-9, atol=1e-9)


@both_directions
def test_gradients_are_the_finite_differences(op, inverse):
    inputs = [t.requires_grad_() for t in op.inputs(2, 3)]
    keep = torch.tensor([False, True, False])

    def call(*inputs):
        return op(*inputs, keep=keep, inverse=inverse)

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "shape",
    [(3, 1), (3, 2), (3, 3), (3, 63), (3, 64), (3, 65), (1, 5), (5,), (2, 3, 2, 4)],
    ids=str,
)
@both_directions
def test_sizes(op, shape, inverse):
    keep = torch.arange(shape[-1]) % 3 == 1
    y, logdet, *_ = assert_matches_formula(op, op.inputs(*shape), keep=keep, inverse=inverse)
    assert (y.shape, logdet.shape) == (shape, shape[:-1])


@pytest.mark.usefixtures("long_tiles")
def test_a_very_long_row(op):
    assert_matches_formula(op, op.inputs(1, 100_003), tolerance=1e-9)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
def test_empty_inputs(op, shape):
    y, logdet, grad_x, *_ = results(op, op.inputs(*shape))
    assert y.shape == grad_x.shape == shape
    assert torch.equal(logdet, torch.zeros(shape[0], dtype=torch.float64))


@pytest.mark.parametrize("event_ndim", [0, 1, 2, 3])
def test_event_dimensions(op, event_ndim):
    inputs = op.inputs(2, 3, 4)
    each = op(*inputs, event_ndim=0)[1]
    logdet = assert_matches_formula(op, inputs, event_ndim=event_ndim)[1]
    assert_close(logdet, each.view(*each.shape[: 3 - event_ndim], -1).sum(-1))


def test_all_kept_and_none_kept(op):
    inputs = op.inputs(3, 4)
    y, logdet = op(*inputs, keep=torch.ones(4, dtype=torch.bool))
    assert torch.equal(y, inputs[0]) and not logdet.any()
    assert_close(op(*inputs, keep=torch.zeros(4, dtype=torch.bool)), op(*inputs))


STRIDES = {
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda t: t.repeat_interleave(2, 3)[:, :, :, 1::2],
    "expanded": lambda t: t[:1, :, :1].expand(t.shape),
    "channels last": lambda t: t.movedim(1, 3).contiguous().movedim(3, 1),
    "chunk": lambda t: torch.cat([t, t], 1).chunk(2, 1)[1],
    "negated": lambda t: torch.complex(t, t).conj().imag,
}


@pytest.mark.parametrize("view", STRIDES.values(), ids=STRIDES)
def test_strides(op, view):
    x, *parameters = op.inputs(2, 3, 2, 4)
    options = {"keep": ff.masks.checkerboard((3, 2, 4)), "event_ndim": 3}
    assert_matches_formula(op, [view(x), *parameters], **options)
    assert_matches_formula(op, [x, *map(view, parameters)], **options)


def test_parameters_broadcast(op):
    x, first, second, *rest = op.inputs(3, 4)
    inputs = [x, first[0], second[:, :1], *rest]
    whole = [x, first[0].expand_as(first), second[:, :1].expand_as(second), *rest]
    actual, wanted = results(op, inputs), expected(op, whole)
    assert_close(actual[:3], wanted[:3])
    assert_close(actual[3], wanted[3].sum(0))
    assert_close(actual[4], wanted[4].sum(1, keepdim=True))


LOSSES = {
    "stride 0": lambda y, logdet: y.sum() + logdet.sum(),
    "non-contiguous": lambda y, logdet: (y.T.contiguous().sin() * logdet).sum(),
    "output alone": lambda y, logdet: y.square().sum(),
    "logdet alone": lambda y, logdet: logdet.square().sum(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@both_directions
def test_incoming_gradients(op, loss, inverse):
    inputs = [t.requires_grad_() for t in op.inputs(3, 4)]

    def gradients():
        value = loss(*op(*inputs, keep=ff.masks.halves(4), inverse=inverse))
        return torch.autograd.grad(value, inputs, materialize_grads=True)

    actual = gradients()
    with ff.use_backend("torch"):
        assert_close(actual, gradients())


def test_backward_twice_overwrites_nothing(op):
    inputs = [t.requires_grad_() for t in op.inputs(3, 4)]
    outputs = op(*inputs)
    incoming = [torch.randn_like(t) for t in outputs]
    everything = [*inputs, *outputs, *incoming]
    before = [t.detach().clone() for t in everything]
    first = torch.autograd.grad(outputs, inputs, incoming, retain_graph=True)
    assert_close(torch.autograd.grad(outputs, inputs, incoming), first, rtol=0, atol=0)
    assert_close(everything, before, rtol=0, atol=0)


def test_each_gradient_alone(op):
    inputs = op.inputs(3, 4)
    everything = [t.clone().requires_grad_() for t in inputs]
    wanted = torch.autograd.grad(sum(t.sum() for t in op(*everything)), everything)
    for i, tensor in enumerate(everything):
        outputs = op(*inputs[:i], tensor, *inputs[i + 1 :])
        assert_close(torch.autograd.grad(sum(t.sum() for t in outputs), tensor)[0], wanted[i])


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
@both_directions
def test_junk_under_the_mask(op, junk, inverse):
    x, *parameters = op.inputs(3, 4, dtype=torch.float32)
    x[0, 0] = -0.0
    keep = ff.masks.alternating(4)
    wanted = results(op, [x, *parameters], keep=keep, inverse=inverse)
    for parameter in parameters:
        parameter[:, keep] = junk
    actual = results(op, [x, *parameters], keep=keep, inverse=inverse)
    assert_close(actual, wanted, rtol=0, atol=0)
    assert torch.equal(actual[0][:, keep].view(torch.int32), x[:, keep].view(torch.int32))


@both_directions
def test_one_bad_row(op, inverse):
    inputs = op.inputs(4, 5)
    wanted = results(op, inputs, inverse=inverse)
    for tensor in inputs:
        tensor[2] = math.nan
    actual = results(op, inputs, inverse=inverse)
    assert actual[0][2].isnan().all()
    assert_close([t[[0, 1, 3]] for t in actual], [t[[0, 1, 3]] for t in wanted], rtol=0, atol=0)


def test_bad_parameters_show_in_the_output(op):
    x, first, *rest = op.inputs(2, 3)
    first[0] = math.nan
    y, logdet = op(x.clamp(-4, 4), first, *rest)
    assert y[0].isnan().all() and logdet[0].isnan() and logdet[1].isfinite()


def test_length_masks(op):
    inputs = op.inputs(3, 2, 8)
    lengths = [8, 5, 0]
    padding = torch.arange(8) >= torch.tensor(lengths).view(3, 1, 1)
    y, logdet, *_ = assert_matches_formula(op, inputs, keep=padding, event_ndim=2)
    for row, length in enumerate(lengths):
        alone = op(*(t[row, :, :length] for t in inputs), event_ndim=2)
        assert_close((y[row, :, :length], logdet[row]), alone)
        assert torch.equal(y[row, :, length:], inputs[0][row, :, length:])


@pytest.mark.usefixtures("long_tiles")
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mixed", [False, True], ids=["alone", "mixed"])
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_half_precision_keeps_the_logdet(op, half, mixed, autocast):
    inputs = op.inputs(1, 3072, dtype=half)
    if mixed:
        inputs[0] = inputs[0].float()
    with torch.autocast(inputs[0].device.type, half, enabled=autocast):
        y, logdet, *grads = results(op, inputs)
    wanted = expected(op, inputs)
    assert (y.dtype, logdet.dtype) == (inputs[0].dtype, torch.float32)
    assert [g.dtype for g in grads] == [t.dtype for t in inputs]
    assert_close(logdet.double(), wanted[1], rtol=0, atol=2e-3)
    ulp = torch.finfo(half).eps
    assert_close([y, *grads], [wanted[0], *wanted[2:]], rtol=2 * ulp, atol=ulp, check_dtype=False)


@both_directions
def test_float32(op, inverse):
    inputs = op.inputs(16, 24, dtype=torch.float32)
    tolerance = 1e-5 if op is AFFINE else 2e-4  # a narrow bin's width is a difference of knots
    assert_matches_formula(op, inputs, tolerance, inverse=inverse)
