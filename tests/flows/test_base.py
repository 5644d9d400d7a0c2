import copy
import math
import pickle

import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.testing import assert_close

import fastflow as ff
from tests.helpers import randomize

BASES = {
    "scalar": lambda: D.StudentT(3 + torch.rand(())),
    "per feature": lambda: D.Laplace(torch.randn(2), torch.rand(2) + 1),
    "joint": lambda: D.MultivariateNormal(torch.randn(2), torch.eye(2) + torch.rand(())),
    "independent": lambda: D.Independent(D.Uniform(-torch.rand(2) - 1, torch.ones(2)), 1),
    "transformed": lambda: D.LogNormal(torch.randn(2), 0.5),
    "half": lambda: D.HalfNormal(torch.rand(2) + 1),
    "inverse transform": lambda: D.Gumbel(torch.randn(2), 1.0),
    "mixture": lambda: D.MixtureSameFamily(
        D.Categorical(logits=torch.randn(3)), D.Independent(D.Normal(torch.randn(3, 2), 1), 1)
    ),
}


def flow_on(base):
    return ff.Flow(randomize(ff.AffineCoupling([1, 0], hidden=(4,))), 2, base)


@pytest.mark.parametrize("make", BASES.values(), ids=BASES)
def test_a_base_is_used_converted_and_saved(make):
    base = make()
    flow = flow_on(base)
    x = flow.sample(6)
    u, logdet = flow.transform.inverse(x)
    wanted = base.log_prob(u).view(6, -1).sum(-1) + logdet
    assert_close(flow(x), wanted)

    used = make()
    used.log_prob(used.sample())  # which caches derived tensors
    loaded = flow_on(used)
    loaded.load_state_dict(flow.state_dict())
    for twin in loaded, copy.deepcopy(flow), pickle.loads(pickle.dumps(flow)):
        assert_close(twin(x), wanted)
    assert flow.double().sample(3).dtype == torch.float64
    assert_close(flow(x).float(), wanted)


@pytest.mark.parametrize("name", ["independent", "transformed", "half"])
def test_the_density_is_zero_outside_the_support(name):
    flow = flow_on(BASES[name]())
    x = torch.cat([flow.sample(1), torch.tensor([[-9.0, 0.5], [math.nan, 0.5]])])
    state = torch.get_rng_state()
    log_prob = flow(x)
    assert log_prob[0].isfinite() and log_prob[1] == -math.inf and log_prob[2].isnan()
    assert torch.equal(torch.get_rng_state(), state)
    flow(x[:2])[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in flow.parameters())


def test_building_a_flow_on_the_cpu_leaves_every_generator_alone(monkeypatch):
    layer, base = ff.AffineCoupling([1, 0]), BASES["joint"]()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.delattr(torch.cuda, "get_rng_state")  # which would start CUDA
    state = torch.get_rng_state()
    ff.Flow(layer, 2, base)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_bad_row_leaves_the_others_alone():
    flow, x = flow_on(BASES["joint"]()), torch.randn(3, 2)
    wanted = flow(x)[1:]
    x[0] = math.nan
    assert_close(flow(x)[1:], wanted)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(2))

    def forward(self):
        return D.Normal(self.loc, 1.0)


def test_a_module_as_the_base_is_trained():
    base = Learned()
    flow_on(base).rsample_and_log_prob(5)[0][:, 0].mean().backward()
    assert_close(base.loc.grad, torch.tensor([1.0, 0.0]))


def test_bad_bases_are_refused():
    with pytest.raises(ValueError, match=r"samples of shape \(2,\); got \(3,\)"):
        flow_on(D.Normal(torch.zeros(3), 1))
    with pytest.raises(ValueError, match="pass a module"):
        flow_on(Learned()())
    with pytest.raises(TypeError, match="Expected a Distribution"):
        flow_on("normal")


@pytest.mark.parametrize("name", ["scalar", "independent"])
def test_a_base_under_torchs_machinery(name):
    flow, x = flow_on(BASES[name]()), torch.randn(6, 2)
    assert_close(torch.vmap(flow)(x), flow(x))
    assert_close(torch.export.export(flow, (x,)).module()(x), flow(x))
    assert_close(torch.compile(flow, fullgraph=True, backend="eager")(x), flow(x))
