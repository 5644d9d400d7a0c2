import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastflow as ff
from fastflow import backend
from fastflow.nets import MLP, products
from tests.helpers import randomize


@pytest.fixture
def onednn(monkeypatch):
    """Send every size through oneDNN, in small blocks, and list the shapes that it multiplies."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    shapes, linear = [], backend.onednn_linear

    def spy(x, weight, bias):
        shapes.append((x.shape, weight.shape))
        return linear(x, weight, bias)

    monkeypatch.setattr(backend, "onednn_linear", spy)
    monkeypatch.setattr(backend, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "BLOCK_ROWS", 32)
    for name in "MIN_WEIGHT", "MIN_WORK", "MIN_WORK_WITH_GRAD":
        monkeypatch.setattr(products, name, 1)
    return shapes


def layer_by_layer(mlp, x):
    for layer in mlp:
        x = x @ layer.weight.T + layer.bias
        x = x.relu() if layer.relu else x
    return x


def derivatives(function, x, module):
    """The value, with and without gradients, and the first and second derivatives of a loss."""
    x = x.detach().requires_grad_()
    inputs = [x, *(p for p in module.parameters() if p.requires_grad)]
    with torch.no_grad():
        quick = function(x)
    value = function(x)
    loss = value.sin().mean()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    again = torch.autograd.grad(loss, inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in again), inputs)
    return [quick, value, *first, *again, *second]


def assert_matches_float64(function, reference, x, module, tolerance=1e-5):
    double = copy.deepcopy(module).double()
    got = derivatives(lambda x: function(module, x), x, module)
    expected = derivatives(lambda x: reference(double, x), x.double(), double)
    for a, b in zip(got, expected, strict=True):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=tolerance * b.abs().max().item())


@pytest.mark.parametrize("hidden", [(), (7,), (16, 9, 5)])
def test_an_mlp_is_its_layers(hidden):
    mlp = randomize(MLP(3, 4, hidden))
    assert_matches_float64(MLP.__call__, layer_by_layer, torch.randn(20, 3), mlp)


@pytest.mark.parametrize("hidden", [(), (7,), (16, 9, 5)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 3, 2), (37, 1, 1), (131, 5, 6)])
def test_onednn_gives_the_same_derivatives(onednn, hidden, rows, inputs, outputs):
    mlp, x = randomize(MLP(inputs, outputs, hidden)), torch.randn(rows, 2 * inputs)[:, ::2]
    assert_matches_float64(MLP.__call__, layer_by_layer, x, mlp)
    assert onednn


def test_onednn_with_frozen_and_strided_parameters(onednn):
    mlp = randomize(MLP(3, 4, (8, 8)))
    mlp[0].weight.requires_grad_(False)
    mlp[1].bias.requires_grad_(False)
    mlp[1].weight = nn.Parameter(torch.randn(8, 16)[:, ::2])
    mlp[2].bias = nn.Parameter(torch.randn(8)[::2])
    assert_matches_float64(MLP.__call__, layer_by_layer, torch.randn(70, 3), mlp)


@pytest.mark.parametrize("make", [ff.RealNVP, ff.SplineFlow])
@pytest.mark.parametrize("features", [1, 2, 5])
def test_flows_through_onednn(onednn, make, features):
    def log_prob(flow, x):
        return flow.log_prob(x[:, :features], x[:, features:])

    flow = randomize(make(features, 2, layers=3, hidden=(8, 8)))
    assert_matches_float64(log_prob, log_prob, torch.randn(75, features + 2), flow, 1e-3)
    assert onednn


@pytest.mark.parametrize("grad", [False, True])
def test_nan_stays_in_its_row(onednn, grad):
    mlp, x = randomize(MLP(3, 4)), torch.randn(70, 3)
    x[5, 1] = torch.nan
    with torch.set_grad_enabled(grad):
        assert mlp(x).isnan().nonzero()[:, 0].tolist() == [5] * 4


def test_onednn_sees_few_shapes_as_the_rows_change(onednn, monkeypatch):
    monkeypatch.setattr(products, "BLOCK_ROWS", 4096)
    mlp = MLP(2, 2, ()).requires_grad_(False)
    with torch.no_grad():
        assert all(len(mlp(torch.zeros(rows, 2))) == rows for rows in range(1025, 1225))
    assert len(set(onednn)) == 4


def test_torch_machinery_with_onednn_at_hand(onednn):
    mlp, x = randomize(MLP(3, 2, (8,))), torch.randn(70, 3)
    expected = torch.func.jacrev(lambda x: layer_by_layer(mlp, x))(x)
    torch.testing.assert_close(torch.autograd.functional.jacobian(mlp, x, vectorize=True), expected)
    torch.testing.assert_close(torch.func.jacfwd(mlp)(x), expected)
    torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert mlp(x).dtype == torch.bfloat16


def test_hooks_on_a_layer_fire(onednn):
    mlp, seen = MLP(3, 2, (8, 4)), []
    mlp[1].register_forward_hook(lambda _, args, output: seen.append(output.shape))
    mlp(torch.randn(70, 3))
    assert seen == [(70, 4)]


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: prune.l1_unstructured(mlp[1], "weight", 0.5),
        lambda mlp: parametrizations.weight_norm(mlp[0]),
        lambda mlp: mlp.append(nn.Tanh()),
        lambda mlp: setattr(mlp[2], "relu", True),
        lambda mlp: setattr(mlp[0], "bias", None),
    ],
)
def test_changed_layers_are_called(change):
    mlp, x = randomize(MLP(3, 2)), torch.randn(9, 3)
    change(mlp)
    torch.testing.assert_close(mlp(x), nn.Sequential(*mlp)(x))


def test_slices_share_the_layers():
    mlp, x = randomize(MLP(3, 2)), torch.randn(9, 3)
    assert mlp[1:][0] is mlp[1]
    torch.testing.assert_close(mlp[-1](mlp[:-1](x)), mlp(x))


def test_blocks_without_onednn(monkeypatch):
    monkeypatch.setattr(backend, "prefers_onednn", lambda: False)
    monkeypatch.setattr(products, "BLOCK_ROWS", 32)
    assert_matches_float64(MLP.__call__, layer_by_layer, torch.randn(131, 3), randomize(MLP(3, 4)))


def test_a_large_output_can_be_viewed_like_a_small_one(onednn):
    assert MLP(2, 6)(torch.randn(4099, 2)).view(-1).shape == (4099 * 6,)
