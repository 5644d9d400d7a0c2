"""The contract of every layer, on both backends."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import fastflow as ff
from fastflow import masks
from fastflow.layers.bounds import Bounds
from fastflow.layers.standardize import Standardize
from tests.helpers import randomize

INF = float("inf")


def affine(keep, **options):
    return ff.AffineCoupling(keep, hidden=(5,), **options)


def spline(keep, **options):
    return ff.SplineCoupling(keep, hidden=(5,), bins=3, **options)


def shuffled(features):
    """A mask that depends on the seed."""
    return masks.halves(features)[torch.randperm(features)]


def standardize():
    layer = Standardize((3,))
    layer.loc.normal_()
    layer.scale.log_normal_(0, 1)
    return layer


# name: (how to build it, its event, its context's event)
LAYERS = {
    "affine": (lambda: affine(masks.alternating(5)), (5,), None),
    "affine, any mask": (lambda: affine(shuffled(7), context=2), (7,), (2,)),
    "affine, one feature": (lambda: affine([False], context=2), (1,), (2,)),
    "affine, checkerboard": (lambda: affine(masks.checkerboard((1, 2, 3))), (1, 2, 3), None),
    "affine, channels": (lambda: affine(masks.channels((3, 2)), context=2), (3, 2), (2,)),
    "affine, own network": (
        lambda: affine(masks.halves(4), conditioner=nn.Linear(2, 4)),
        (4,),
        None,
    ),
    "spline": (lambda: spline(masks.halves(4)), (4,), None),
    "spline, any mask": (lambda: spline(shuffled(7), context=(2, 2)), (7,), (2, 2)),
    "spline, lattice": (lambda: spline(masks.checkerboard((1, 4)), periodic=True), (1, 4), None),
    "chain": (lambda: ff.Chain(affine(m := shuffled(5)), spline(~m), affine(m)), (5,), None),
    "chain, checkpointed": (
        lambda: ff.Chain(affine([1, 0, 0]), ff.Permute(3), affine([0, 1, 1]), checkpoint=True),
        (3,),
        None,
    ),
    "actnorm": (lambda: ff.ActNorm((3, 2)), (3, 2), None),
    "linear": (lambda: ff.LULinear(4), (4,), None),
    "1x1 convolution": (lambda: ff.LULinear((3, 1, 2)), (3, 1, 2), None),
    "permute": (lambda: ff.Permute(6), (6,), None),
    "squeeze": (lambda: ff.Squeeze((1, 2, 4), affine(masks.channels((4, 1, 2)))), (1, 2, 4), None),
    "split": (lambda: ff.Split((4, 2), affine(masks.channels((2, 2)))), (4, 2), None),
    "dequantize": (lambda: ff.Dequantize((1, 2, 2), levels=17), (1, 2, 2), None),
    "standardize": (standardize, (3,), None),
    "bounds": (lambda: Bounds(([-1, 0, -INF, -INF], [2, INF, 3, INF]), 4), (4,), None),
    "RealNVP": (lambda: ff.RealNVP(3, 2, layers=3, hidden=(5,)).transform, (3,), (2,)),
    "ImageFlow": (
        lambda: ff.ImageFlow((1, 4, 4), layers=1, hidden=(3,), scales=2, levels=17).transform,
        (1, 4, 4),
        None,
    ),
}


class Case:
    def __init__(self, make, event, context):
        self.make, self.event, self.context_event = make, event, context
        self.layer = randomize(make()).double()

    def inputs(self, *batch):
        u = torch.randn(*batch, *self.event, dtype=torch.float64)
        if self.context_event is None:
            return u, None
        return u, torch.randn(*batch, *self.context_event, dtype=torch.float64)


@pytest.fixture(params=LAYERS.values(), ids=LAYERS)
def case(request, backend):
    return Case(*request.param)


class RoundTrip(nn.Module):
    """Both directions, as one function of the parameters."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, u, x, context):
        return *self.layer(u, context), *self.layer.inverse(x, context)


def test_inverse_undoes_forward(case):
    u, context = case.inputs(6)
    x, logdet = case.layer(u, context)
    assert (x.shape, logdet.shape) == (u.shape, (6,))
    assert not torch.allclose(x, u)
    assert_close(case.layer.inverse(x, context), (u, -logdet), rtol=1e-9, atol=1e-9)


def test_logdet_is_the_jacobians(case):
    u, context = case.inputs()
    jacobian = torch.autograd.functional.jacobian(lambda u: case.layer(u, context)[0], u)
    assert_close(case.layer(u, context)[1], jacobian.view(u.numel(), -1).slogdet().logabsdet)


def test_gradients(case):
    u, context = case.inputs(2)
    x = case.layer(u, context)[0].detach()
    both = RoundTrip(case.layer)
    weights = dict(both.named_parameters())

    def call(u, x, context, *values):
        outputs = functional_call(both, dict(zip(weights, values, strict=True)), (u, x, context))
        return torch.cat([t.flatten() for t in outputs])

    inputs = [t if t is None else t.detach().requires_grad_() for t in (u, x, context)]
    inputs += weights.values()
    # One direction in all inputs at once, which keeps the number of launches small.
    directions = [t if t is None else torch.randn_like(t) for t in inputs]

    def along(step):
        return call(
            *(t if t is None else t + step * d for t, d in zip(inputs, directions, strict=True))
        )

    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(along, step, fast_mode=True)


def test_batch_dimensions(case):
    u, context = case.inputs(2, 1, 3)
    x, logdet = case.layer(u, context)
    assert (x.shape, logdet.shape) == (u.shape, (2, 1, 3))
    one = None if context is None else context[1, 0, 2]
    assert_close(case.layer(u[1, 0, 2], one), (x[1, 0, 2], logdet[1, 0, 2]))
    for direction in case.layer, case.layer.inverse:
        x, logdet = direction(*case.inputs(0))
        assert (x.shape, logdet.shape) == ((0, *case.event), (0,))


def test_the_input_is_left_alone(case):
    u, context = case.inputs(2)
    with torch.no_grad():
        before = u.clone()
        x = case.layer(u, context)[0]
        after = x.clone()
        case.layer.inverse(x, context)
    assert torch.equal(u, before) and torch.equal(x, after)


def test_saving_round_trips(case):
    inputs = case.inputs(3)
    case.layer(*inputs)  # the first call initialises an ActNorm
    wanted = case.layer(*inputs)
    file = io.BytesIO()
    torch.save(case.layer.state_dict(), file)
    file.seek(0)
    torch.manual_seed(1)
    loaded = case.make().double()
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for twin in loaded, pickle.loads(pickle.dumps(case.layer)), copy.deepcopy(case.layer):
        assert_close(twin(*inputs), wanted, rtol=0, atol=0)
        randomize(twin)
    assert_close(case.layer(*inputs), wanted, rtol=0, atol=0)


def test_events_of_the_wrong_size_are_refused(case):
    if case.event == (1,):
        pytest.skip("a mask of size 1 fits any size")
    u, context = case.inputs(2)
    for direction in case.layer, case.layer.inverse:
        with pytest.raises(ValueError, match="Expected"):
            direction(torch.cat([u, u], 1), context)
