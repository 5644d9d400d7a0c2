import gc
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastflow as ff
from tests.helpers import randomize

INF = math.inf


@pytest.fixture(params=[ff.RealNVP, ff.SplineFlow])
def make(request):
    def make(*args, **options):
        return randomize(request.param(*args, layers=3, hidden=(8,), **options))

    return make


def integral(flow, low, high, points, context=None):
    """The midpoint rule over a box."""
    middles = (torch.arange(points, dtype=torch.float64) + 0.5) / points
    axes = [a + (b - a) * middles for a, b in zip(low, high, strict=True)]
    grid = torch.stack(torch.meshgrid(axes, indexing="ij"), -1)
    with torch.no_grad():
        return flow.log_prob(grid, context).exp().mean().item() * math.prod(np.subtract(high, low))


@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
def test_a_new_flow_is_a_standard_normal(kind):
    x = torch.randn(5, 3)
    assert_close(kind(3).log_prob(x), torch.distributions.Normal(0, 1).log_prob(x).sum(-1))


@pytest.mark.parametrize("context", [0, 2])
def test_one_feature_is_a_density(make, context):
    flow = make(1, context).double()
    given = torch.randn(2) if context else None
    assert integral(flow, [-30], [30], 20_000, given) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("bounds", "box"),
    [
        (None, ([-20, -20], [20, 20])),
        (([-1, 2], [1, 5]), ([-1, 2], [1, 5])),
        (([0, -INF], [1, INF]), ([0, -20], [1, 20])),
    ],
)
def test_two_features_are_a_density(make, bounds, box):
    assert integral(make(2, bounds=bounds).double(), *box, 500) == pytest.approx(1, abs=2e-3)


def test_a_half_line_is_a_density(make):
    flow = make(1, bounds=(-INF, 2)).double()
    assert integral(flow, [-400], [2], 400_000) == pytest.approx(1, abs=2e-3)


@pytest.mark.usefixtures("backend")
def test_samples_stay_inside_and_outside_is_impossible(make):
    low, high = torch.tensor([1000.0, 0, -INF]), torch.tensor([1001.0, INF, 1])
    flow = make(3, bounds=(low, high))
    x, _ = flow.transform(40 * torch.randn(50, 3))
    assert ((x > low) & (x < high)).all() and flow.log_prob(x).isfinite().all()

    x = torch.tensor([[999, 1, 0], [1000.5, -1e-9, 0], [1000.5, 1, INF], [1000, 0, 1]])
    log_prob = flow.log_prob(x)
    assert (log_prob[:3] == -INF).all() and log_prob[3].isfinite()
    log_prob[3].backward()
    assert all(parameter.grad.isfinite().all() for parameter in flow.parameters())


@pytest.mark.usefixtures("backend")
def test_samples_come_with_their_density(make):
    flow, context = make(3, 2).double(), torch.randn(4, 2)
    x, log_prob = flow.rsample_and_log_prob((2, 3), context)
    assert (x.shape, x.dtype) == ((2, 3, 4, 3), torch.float64)
    assert_close(log_prob, flow.log_prob(x, context))
    assert x.requires_grad and not flow.sample(2, context).requires_grad


@pytest.mark.usefixtures("backend")
def test_contexts_broadcast(make):
    flow, x, context = make(3, 2), torch.randn(5, 1, 3), torch.randn(4, 2)
    table = flow(x, context)
    assert_close(table[:, 2], flow(x[:, 0], context[2]))
    assert_close(table[3], flow(x[3, 0], context))
    assert flow.sample(0, context).shape == (0, 4, 3)
    assert flow.sample((), context[0]).shape == (3,)


def test_an_embedding_runs_once_a_call_and_is_trained(make):
    embedding = nn.Sequential(nn.Flatten(), nn.Linear(6, 2))
    flow, rows = make(3, (2, 3), embedding=embedding), []
    embedding.register_forward_hook(lambda module, args, output: rows.append(len(output)))
    context = torch.randn(4, 2, 3)
    flow.log_prob(flow.sample(5, context), context).sum().backward()
    assert rows == [4, 4]
    assert all(
        p.grad.any() and any(p is q for q in flow.parameters()) for p in embedding.parameters()
    )


def test_as_a_distribution(make):
    flow, context = make(3, 2), torch.randn(4, 2)
    distribution = flow.distribution(context)
    assert (distribution.batch_shape, distribution.event_shape) == ((4,), (3,))
    x = distribution.rsample((5,))
    assert_close(distribution.log_prob(x), flow.log_prob(x, context))
    assert distribution.expand((2, 4)).sample((5,)).shape == (5, 2, 4, 3)
    assert make(3).distribution().expand((2,)).sample((5,)).shape == (5, 2, 3)


def test_data_as_people_have_it(make):
    pandas = pytest.importorskip("pandas")
    flow, x, context = make(3, 2), torch.randn(5, 3), torch.randn(5, 2)
    for convert in (
        torch.Tensor.double,
        torch.Tensor.tolist,
        lambda t: np.asfortranarray(t.numpy()),
        lambda t: t.flip(0).numpy()[::-1],
        lambda t: t.numpy().astype(">f8"),
        lambda t: pandas.DataFrame(t.numpy()).astype("Float64"),
    ):
        assert_close(flow(convert(x), convert(context)), flow(x, context))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_results_follow_the_dtype(make, dtype):
    flow = make(3).to(dtype)
    x = flow.sample(4)
    assert (x.dtype, flow(x).dtype) == (dtype, torch.promote_types(dtype, torch.float32))


def test_bad_arguments_are_refused(make):
    flow, x, context = make(3, 2), torch.randn(5, 3), torch.randn(5, 2)
    for call, message in [
        (lambda: flow(x[:, :2], context), r"x of shape \(\.\.\., 3\); got \(5, 2\)"),
        (lambda: flow(x), "Expected a context"),
        (lambda: flow.sample(1), "Expected a context"),
        (lambda: flow(x, context[:3]), "broadcasts with"),
        (lambda: flow(x.to("meta"), context), "on the flow's device"),
        (lambda: flow.sample(-1, context), "at least 0"),
        (lambda: make(3)(x, context), "Expected no context"),
        (lambda: make(0), "at least 1 for features"),
        (lambda: make(2, bounds=(1, 1)), "low < high"),
        (lambda: make(2, bounds=([0, 0, 0], 1)), "one low bound, or 2"),
        (lambda: make(2, embedding=nn.Linear(2, 2)), "context="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for wrong in (x.long(), x + 0j, [["a", "b", "c"]]):
        with pytest.raises(TypeError, match="Expected"):
            flow(wrong, context)


def test_bounds_are_exact_in_float64_whatever_came_before(make):
    flow = make(1, bounds=(0, 1)).half()
    flow.load_state_dict(make(1, bounds=(0.1, 0.7)).state_dict())
    log_prob = flow.double().log_prob([[0.1], [0.7], [0.1 - 1e-15], [0.7 + 1e-15]])
    assert log_prob.isfinite().tolist() == [True, True, False, False]


def test_the_support_is_the_bounds(make):
    support = make(4, bounds=([0, 0, -INF, -INF], [1, INF, 1, INF])).distribution().support
    x = torch.cat([torch.full((1, 4), 0.5), torch.diag(torch.tensor([2.0, -1, 2, -9]))])
    assert support.check(x).tolist() == [True, False, False, False, True]
    assert support.check(torch.distributions.biject_to(support)(torch.randn(9, 4))).all()


def test_a_slice_prepares_its_context_as_the_whole_does(make):
    transform = make(3, 4, embedding=nn.Linear(4, 2)).transform
    transform.context_scaling.scale.fill_(3)
    u, context = torch.randn(5, 3), torch.randn(5, 4)
    assert_close(transform[2:](transform[:2](u, context)[0], context)[0], transform(u, context)[0])


def test_a_logdet_of_the_wrong_shape_is_refused():
    class Column(nn.Module):
        def inverse(self, x, context):
            return x, x.new_zeros(len(x), 1)

    with pytest.raises(ValueError, match="Column to return one logdet for each sample"):
        ff.Flow(Column(), 2)(torch.randn(5, 2))


@pytest.mark.usefixtures("kernels")
def test_moving_a_flow_frees_its_old_weights():
    flow = ff.RealNVP(2, layers=1, hidden=(4,))
    flow.sample(1)
    memory = weakref.ref(next(flow.parameters()).untyped_storage())
    flow.double()
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ff.RealNVP((2, 3)), r"one whole number for features; got \(2, 3\)"),
        (lambda: ff.SplineFlow(2, bins=[8, 8]), "one whole number for bins"),
        (lambda: ff.ImageFlow((1, 4, 4), layers=(2, 4)), "one whole number for layers"),
        (lambda: ff.masks.checkerboard(4), r"a shape \(channels, \*space\); got \(4,\)"),
        (lambda: ff.masks.channels(()), r"a shape \(channels, \*space\)"),
        (lambda: ff.RealNVP(2, bounds=(0, None)), "real numbers in bounds; got None"),
        (lambda: ff.RealNVP(2, bounds=5), "bounds as .low, high.; got 5"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_embeddings_and_conditioners_may_be_lazy():
    assert ff.RealNVP(2, 3, embedding=nn.LazyLinear(4)).sample(5, torch.ones(3)).shape == (5, 2)
    assert ff.Flow(ff.AffineCoupling([1, 0], nn.LazyLinear(2)), 2).sample(5).shape == (5, 2)


@pytest.mark.parametrize("embedding", [nn.GRU(3, 4), nn.Flatten(0)])
def test_an_embedding_must_return_a_row_for_each_context(embedding):
    flow = ff.Flow(ff.AffineCoupling([1, 0], context=4), 2, context=3, embedding=embedding)
    for call in lambda: ff.RealNVP(2, 3, embedding=embedding), lambda: flow.sample(1, [0, 0, 0]):
        with pytest.raises(ValueError, match="embedding to return a tensor with a row for each"):
            call()


@pytest.mark.parametrize("place", [torch.float32, "meta"], ids=str)
def test_a_flow_takes_the_dtype_and_device_of_assigned_weights(make, place):
    saved, flow, x = make(3).double(), make(3).to(place), torch.randn(4, 3, dtype=torch.float64)
    flow.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(flow.log_prob(x), saved.log_prob(x))
