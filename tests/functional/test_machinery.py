"""torch's compilers and function transforms give the formula's result on either backend."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import fastflow as ff
from tests.helpers import randomize

pytestmark = pytest.mark.usefixtures("backend")


def score_matching(flow, x):
    x = x.clone().requires_grad_()
    (score,) = torch.autograd.grad(flow(x).sum(), x, create_graph=True)
    return torch.autograd.grad(score.square().sum(), [x, *flow.parameters()])


def dual(flow, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(flow(forward_ad.make_dual(x, x.cos()))))


def inference(flow, x):
    with torch.inference_mode():
        return flow(x)


def compiled(flow, x):
    torch.compiler.reset()
    log_prob = torch.compile(flow, fullgraph=True, backend="aot_eager")(x)
    return log_prob, torch.autograd.grad(log_prob.sum(), list(flow.parameters()))


def exported(flow, x):
    rows = {"x": {0: torch.export.Dim("rows")}}
    return torch.export.export(flow, (x[:2],), dynamic_shapes=rows).module()(x)


def jacobian(flow, x):
    return torch.autograd.functional.jacobian(flow, x)


def eager(flow, x):
    return flow(x)


def eager_with_gradients(flow, x):
    return flow(x), torch.autograd.grad(flow(x).sum(), list(flow.parameters()))


def eager_jvp(flow, x):
    return flow(x), (jacobian(flow, x) * x.cos()).sum((1, 2))


USES = {
    "second derivatives": (score_matching, score_matching),
    "jvp": (lambda flow, x: torch.func.jvp(flow, (x,), (x.cos(),)), eager_jvp),
    "dual tensors": (dual, eager_jvp),
    "vmap": (lambda flow, x: torch.vmap(flow)(x), eager),
    "jacrev": (lambda flow, x: torch.func.jacrev(flow)(x), jacobian),
    "batched backward": (
        lambda flow, x: torch.autograd.functional.jacobian(flow, x, vectorize=True),
        jacobian,
    ),
    "inference mode": (inference, eager),
    "compile": (compiled, eager_with_gradients),
    "export": (exported, eager),
}


@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
@pytest.mark.parametrize(("use", "plain"), USES.values(), ids=USES)
def test_machinery(kind, use, plain):
    flow = randomize(kind(3, layers=2, hidden=(5,))).double()
    x = torch.randn(4, 3, dtype=torch.float64)
    actual = use(flow, x)
    with ff.use_backend("torch"):
        assert_close(actual, plain(flow, x))


@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
def test_meta_tensors(kind):
    log_prob = kind(3, layers=2).to("meta")(torch.empty(5, 3, device="meta"))
    assert log_prob.is_meta and log_prob.shape == (5,)
