import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastflow as ff
from fastflow.flows import direct
from tests.helpers import randomize


def results(flow, x, context):
    torch.manual_seed(1)
    log_prob = flow.log_prob(x, context)
    one = None if context is None else context[0]
    return (
        log_prob,
        torch.autograd.grad(log_prob.sum(), list(flow.parameters())),
        flow.sample(5, one),
    )


@pytest.mark.parametrize("make", [ff.RealNVP, ff.SplineFlow])
@pytest.mark.parametrize(("features", "layers"), [(2, 2), (3, 2), (3, 3), (6, 5)])
@pytest.mark.parametrize("contexts", [0, 1, 7])
def test_it_gives_what_the_layers_give(monkeypatch, make, features, layers, contexts):
    embedding = nn.Linear(2, 3) if contexts == 7 else None
    flow = make(features, 2 if contexts else 0, layers=layers, hidden=(8,), embedding=embedding)
    flow = randomize(flow).double()
    flow.transform[-1].set(torch.randn(features), torch.rand(features) + 0.5)
    x, context = torch.randn(7, features).double(), torch.randn(contexts, 2) if contexts else None
    assert direct.find(flow, x)
    actual = results(flow, x, context)
    monkeypatch.setattr(direct, "find", lambda *call: None)
    assert_close(actual, results(flow, x, context), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ["", ".layers.0", ".layers.1.conditioner.0", ".layers.2"])
def test_hooks_fire(name):
    flow, calls = ff.RealNVP(2, layers=2), []
    flow.get_submodule(f"transform{name}").register_forward_hook(lambda *call: calls.append(call))
    flow.sample(3)
    assert len(calls) == 1


def test_an_infinite_point_has_no_finite_density():
    flow = randomize(ff.SplineFlow(2, layers=2))
    assert not flow.log_prob([[torch.inf, 0], [0, torch.nan]]).isfinite().any()


def test_one_feature_in_a_flow_of_two_is_refused():
    flow = ff.RealNVP(2, layers=2)
    flow.transform[-1] = ff.RealNVP(1).transform[-1]
    with pytest.raises(ValueError, match=r"Expected x of shape \(..., 1\)"):
        flow.log_prob(torch.zeros(3, 2))
