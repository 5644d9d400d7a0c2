import pytest
import torch
import torch.nn.functional as F

import fastflow as ff
from fastflow import elementwise
from tests.helpers import randomize


def with_derivatives(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y, first, *torch.autograd.grad(first.sum(), x)


@pytest.fixture(params=[100, elementwise.LARGE], ids=["small", "large"])
def points(request):
    return torch.cat(
        [torch.randn(request.param) * 12, torch.tensor([0, 20, -80, 1e9, 1e30, -1e30])]
    )


def test_zero_under_removes_junk_from_values_and_gradients(points):
    mask = torch.tensor([[True], [False], [True]])
    x = torch.stack([points * torch.nan, points, points * torch.inf]).requires_grad_()
    y = elementwise.zero_under(mask, x)
    (grad,) = torch.autograd.grad(y, x, x)
    assert torch.equal(y, grad) and torch.equal(y, ~mask * points)


def test_softplus_keeps_its_relative_precision(points):
    got = with_derivatives(elementwise.softplus, points)
    expected = with_derivatives(F.softplus, points.double())
    for a, b, atol in zip(got, expected, [1e-37, 1e-37, 3e-7], strict=True):
        torch.testing.assert_close(a.double(), b, rtol=1e-6, atol=atol)


@pytest.mark.parametrize("height", [3.0, 1000.0])
def test_tanh(points, height):
    got = with_derivatives(lambda x: elementwise.tanh(x, 1 / height, height), points)
    expected = with_derivatives(lambda x: height * (x / height).tanh(), points.double())
    torch.testing.assert_close([a.double() for a in got], list(expected), rtol=5e-7, atol=5e-7)
    assert not got[0][points == 0].any()


@pytest.mark.parametrize("size", [10, elementwise.LARGE])
def test_cumulative_softmax(size):
    x = torch.randn(2, 9, size) * 10 + 300
    x[:, 0] = -torch.inf
    expected = x.double().softmax(1).cumsum(1)
    got = elementwise.cumulative_softmax(x)
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=5e-7)
    assert (got.diff(dim=1) >= 0).all() and not got[:, 0].any()


@pytest.mark.parametrize(
    "layer",
    [
        lambda keep: ff.AffineCoupling(keep, scale_map=ff.scales.Tanh(2.71)),
        lambda keep: ff.SplineCoupling(keep, bound=2.71),
    ],
)
def test_constants_made_in_inference_mode_serve_training(layer):
    layer, x = randomize(layer([True, False])), torch.randn(5, 2)
    with torch.inference_mode():
        expected = layer(x)
    y, logdet = layer(x)
    (y.sum() + logdet.sum()).backward()
    torch.testing.assert_close((y, logdet), expected)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(
    "scale_map",
    [
        ff.scales.Softsign(2.0, 0.5),
        ff.scales.LogSigmoid(2.0),
        ff.scales.LogSigmoid(2.0, 1e-3),
        ff.scales.LogSigmoid(2.0, 1e-3, -1.0),
        ff.scales.LogSoftplus(ceiling=3.0),
    ],
)
def test_large_affine_couplings_match_float64(scale_map, inverse):
    x, raw, shift = torch.randn(3, elementwise.LARGE, 2) * 4
    got = ff.functional.affine_coupling(x, raw, shift, inverse=inverse, scale_map=scale_map)
    log_scale = scale_map(raw.double())
    expected = ff.functional.affine_coupling(x.double(), log_scale, shift.double(), inverse=inverse)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
