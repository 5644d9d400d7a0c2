"""The whole-flow kernel against the layers in float64, and when it is taken."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fastflow as ff
from fastflow.flows import fused
from fastflow.layers.standardize import Standardize
from tests.helpers import randomize

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def launched(monkeypatch, kernels):
    """A list that grows with each launch of the kernel, whose log-densities start as NaN."""
    launch = ff.backend.kernels("flow_launch").Launch
    calls, call = [], launch.__call__

    def spy(self, x, log_prob, context, inverse, tf32):
        calls.append({"context": context, "tf32": tf32})
        if log_prob is not None:
            log_prob.fill_(math.nan)
        call(self, x, log_prob, context, inverse, tf32)

    monkeypatch.setattr(launch, "__call__", spy)
    return calls


def perturb(flow, scale=0.3):
    for module in randomize(flow, scale).modules():
        if isinstance(module, Standardize):
            module.loc.normal_(0, 0.5)
            module.scale.uniform_(0.7, 1.5)
    return flow


def small(features=3, context=0, **options):
    return perturb(ff.RealNVP(features, context, **{"layers": 2, "hidden": (8,), **options}))


def chained(masks, **options):
    layers = [ff.AffineCoupling(keep, hidden=(8,), **options) for keep in masks]
    return perturb(ff.Flow(ff.Chain(*layers), len(masks[0])))


def exact(flow):
    return copy.deepcopy(flow).double()


def close(got, expected, tolerance=2e-5):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), expected.double(), rtol=tolerance, atol=tolerance)


@torch.no_grad()
def check_log_prob(flow, x, context=None):
    with ff.use_backend("torch"):
        expected = exact(flow).log_prob(x, context)
    close(flow.log_prob(x, context), expected)


@torch.no_grad()
def check_samples(flow, shape, context=None):
    """Both kinds of draw give the points that the layers give for the same seed."""
    torch.manual_seed(1)
    with ff.use_backend("torch"):
        u, _ = flow._draw(shape, context)
        reference = exact(flow)
        x, logdet = reference.transform(u.double(), None if context is None else context.double())
    torch.manual_seed(1)
    close(flow.sample(shape, context), x)
    torch.manual_seed(1)
    points, log_prob = flow.rsample_and_log_prob(shape, context)
    close(points, x)
    close(log_prob, reference.base.log_prob(u.double()) - logdet)


def check(flow, launched, rows=5):
    before = len(launched)
    context = flow.context_shape and torch.randn(rows, *flow.context_shape)
    check_log_prob(flow, torch.randn(rows, *flow.shape), context)
    check_samples(flow, () if flow.context_shape else rows, context)
    assert len(launched) == before + 3


@pytest.mark.parametrize(
    ("features", "context", "layers", "hidden"),
    [
        (1, 0, 3, (8, 8)),
        (1, 2, 3, (8, 8)),
        (2, 0, 8, (64, 64)),
        (3, 1, 5, (50, 50)),
        (9, (2, 3), 4, (1, 33, 20)),
        (16, 17, 1, (32,)),
        (32, 0, 8, (64, 64)),
        (5, 2, 2, ()),
        (7, 56, 2, (40,)),
        (31, 32, 3, (64,)),
    ],
)
def test_sizes(features, context, layers, hidden, launched):
    check(perturb(ff.RealNVP(features, context, layers=layers, hidden=hidden), 0.2), launched)


@pytest.mark.parametrize("rows", [1, 63, 64, 65, 130])
def test_rows_across_blocks(rows, launched):
    check(small(context=2), launched, rows)


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (2, 3, 4)])
def test_batch_shapes(batch, launched):
    flow = small()
    check_log_prob(flow, torch.randn(*batch, 3))
    check_samples(flow, batch)
    assert len(launched) == (3 if math.prod(batch) else 0)


@pytest.mark.parametrize(
    ("points", "contexts", "stored"),
    [
        ((70,), (), 1),
        ((4, 5), (1, 1), 1),
        ((30, 3), (3,), 3),
        ((4, 5), (1, 5), 5),
        ((), (5,), 5),
        ((5,), (4, 1), 20),
        ((2, 3, 4), (3, 1), 24),
    ],
)
def test_contexts_broadcast_and_are_repeated_without_a_copy(points, contexts, stored, launched):
    flow, context = small(context=2), torch.randn(*contexts, 2)
    check_log_prob(flow, torch.randn(*points, 3), context)
    assert len(launched[0]["context"]) == stored
    check_samples(flow, 3, context)


def test_strided_inputs_are_read_in_place_and_left_alone(launched):
    flow, table = small(context=2), torch.randn(7, 20)
    before = table.clone()
    check_log_prob(flow, table[:, 1:4], table[:, 5:9:2])
    check_log_prob(flow, table[:3, :7].T, table[4:6, :7].T)
    check_log_prob(flow, table[0, :3].expand(6, 3), table[1, :1].expand(6, 2))
    assert len(launched) == 3
    assert torch.equal(table, before)


@pytest.mark.parametrize(
    "masks",
    [
        [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [0, 1, 0, 1, 1]],
        [[1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 0], [0, 1, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0]],
        [[0, 0, 0], [1, 1, 1], [1, 0, 0], [1, 1, 1]],
        [[1, 1, 1, 1, 0, 0, 0, 0], [1, 0, 1, 0, 0, 1, 0, 1]],
    ],
)
def test_any_masks(masks, launched):
    check(chained(masks), launched)


@pytest.mark.parametrize("scale_map", [None, *(kind() for kind in ff.scales.FUSED)], ids=str)
def test_scale_maps_add_nothing_for_padding(scale_map, launched):
    check(chained([[1, 0, 0], [0, 1, 1]], scale_map=scale_map), launched)


def test_embedding_runs_once_before_the_kernel(launched):
    embedding = nn.Sequential(nn.Flatten(), nn.Linear(200, 4), nn.Tanh())
    flow = small(context=(10, 20), embedding=embedding)
    check(flow, launched)
    seen = []
    embedding.register_forward_hook(lambda _, args, output: seen.append(len(output)))
    flow.sample(9, torch.randn(2, 10, 20))
    assert seen == [2]
    assert len(launched) == 4


def test_bounds(launched):
    flow = small(bounds=([-1, 0, -math.inf], [1, math.inf, math.inf]))
    x = torch.tensor([[0.5, 2.0, -1.0], [1.5, 2.0, 0.0], [0.0, -1.0, 0.0]])
    check_log_prob(flow, x)
    check_samples(flow, 5)
    with torch.no_grad():
        assert flow.log_prob(x).isneginf().tolist() == [False, True, True]
    assert len(launched) == 4


def test_bounds_keep_their_addresses_for_a_graph():
    flow = small(bounds=(0, 1))
    bounds = flow.transform[-1]
    low, high = bounds.low, bounds.high
    flow.float().load_state_dict(small(bounds=(2, 3)).state_dict())
    assert bounds.low is low and bounds.high is high
    assert (low.tolist(), high.tolist()) == ([2] * 3, [3] * 3)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("tf32", [False, True])
@torch.no_grad()
def test_bad_rows_spoil_only_themselves(tf32, launched):
    flow, x, context = small(context=2), torch.randn(6, 3), torch.randn(6, 2)
    with torch.autocast(x.device.type, enabled=tf32):
        expected = flow.log_prob(x, context)
        x[0, 0], x[1, 1], x[2, 2], context[3, 0] = math.nan, math.nan, math.inf, math.nan
        got = flow.log_prob(x, context)
    assert got[[0, 1, 3]].isnan().all()
    assert not got[2].isfinite()
    assert torch.equal(got[4:], expected[4:])
    assert len(launched) == 2


@pytest.mark.filterwarnings("ignore:overflow")
@torch.no_grad()
def test_far_points_have_no_density(launched):
    assert small().log_prob(torch.full((2, 3), 1e35)).isneginf().all()
    assert launched


@pytest.fixture
def tensor_cores(monkeypatch, kernels):
    """Make the interpreter multiply as a GPU does: it truncates operands, and sums of eight."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def truncate(values, bits):
        return (values.astype(np.float64).view(np.int64) & -(2 ** (53 - bits))).view(np.float64)

    def dot(self, a, b, start, *precision):
        a, b, total = truncate(a.data, 11), truncate(b.data, 11), start.data
        for k in range(0, len(b), 8):
            total = truncate(total + a[:, k : k + 8] @ b[k : k + 8], 24)
        return TensorHandle(total.astype(np.float32), start.dtype)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


@pytest.fixture
def precision():
    before = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def test_trained_flow_is_as_accurate_as_float32(launched, tensor_cores, precision):
    context, noise = torch.randn(1000, 2), torch.randn(1000, 5)
    data = 100 + 3 * (noise.cumsum(1).sin() + 0.3 * noise * context[:, :1]) + context[:, 1:]
    flow = ff.RealNVP(5, 2)
    with ff.use_backend("torch"):
        ff.fit(flow, data, context, epochs=15, batch_size=128, progress=False)
    x, context = data[:128], context[:128]

    @torch.no_grad()
    def error(backend):
        with ff.use_backend(backend):
            difference = flow.log_prob(x, context) - exact(flow).log_prob(x, context)
        return difference.square().mean().sqrt()

    layers = error("torch")
    assert error("triton") < 4 * layers
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert 30 * layers < error("triton") < 0.02
    assert len(launched) == 2


@torch.no_grad()
def test_tf32_only_when_allowed(launched, precision):
    flow, x = small(context=2, embedding=nn.Linear(2, 2)), torch.randn(2, 3)
    expected = flow.log_prob(x, x[:, :2])
    with torch.autocast(x.device.type):
        close(flow.log_prob(x, x[:, :2]), expected, 0.02)
    for setting in "tf32", "ieee":
        torch.backends.cuda.matmul.fp32_precision = setting
        flow.log_prob(x, x[:, :2])
    assert [call["tf32"] for call in launched] == [False, True, True, False]


def dense(flow):
    return flow.transform[1].conditioner[1]


def optimiser_step(flow):
    with ff.use_backend("torch"), torch.enable_grad():
        flow.log_prob(torch.randn(9, 4), torch.randn(9, 2)).mean().backward()
    torch.optim.Adam(flow.parameters(), lr=0.01, fused=True).step()


def other_state():
    return small(4, 2, hidden=(8, 8)).state_dict()


def load_other_masks(flow):
    flow.load_state_dict({"transform.layers.0.keep": torch.tensor([1, 0, 0, 1]) == 1}, strict=False)


def move_and_come_back(flow):
    perturb(flow.double()).float()


def flatten_parameters(flow):
    vector = nn.utils.parameters_to_vector(flow.parameters())
    unaligned = torch.cat([vector[:1], vector * 1.1])[1:]
    nn.utils.vector_to_parameters(unaligned, flow.parameters())


def replace_layer(flow):
    options = {"context": 2, "hidden": (8, 8), "scale_map": flow.transform[1].scale_map}
    flow.transform[1] = perturb(ff.AffineCoupling([1, 0, 0, 0], **options))


STILL_FUSED = {
    "optimiser step": optimiser_step,
    "write through data": lambda flow: dense(flow).weight.data.mul_(2),
    "new data": lambda flow: setattr(dense(flow).weight, "data", torch.randn(8, 8) / 4),
    "new parameter": lambda flow: setattr(dense(flow), "bias", nn.Parameter(torch.randn(8))),
    "new buffer": lambda flow: setattr(flow.transform.context_scaling, "loc", torch.ones(2)),
    "load": lambda flow: flow.load_state_dict(other_state()),
    "load by assignment": lambda flow: flow.load_state_dict(other_state(), assign=True),
    "load other masks": load_other_masks,
    "to": move_and_come_back,
    "flat parameters": flatten_parameters,
    "new layer": replace_layer,
    "removed layer": lambda flow: flow.transform.layers.pop(0),
    "new transform": lambda flow: setattr(flow, "transform", small(4, 2).transform),
    "new note": lambda flow: setattr(dense(flow), "note", torch.ones(3)),
}


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Halved(ff.AffineCoupling):
    def inverse(self, x, context=None):
        return super().inverse(x / 2, context)


def transpose(flow):
    dense(flow).weight.data = dense(flow).weight.data.T


def double_output(module, args, output):
    return 2 * output


def other_scale_map(flow):
    layer = flow.transform[1]
    layer.transform = type(layer.transform)(ff.scales.Atan(0.1))


def other_width(flow):
    options = {"context": 2, "hidden": (8, 9), "scale_map": flow.transform[1].scale_map}
    flow.transform[1] = perturb(ff.AffineCoupling([0, 1, 0, 1], **options))


NO_LONGER_FUSED = {
    "hook": lambda flow: dense(flow).register_forward_hook(double_output),
    "hook on the chain": lambda flow: flow.transform.register_forward_hook(lambda *_: None),
    "forward": lambda flow: setattr(dense(flow), "forward", torch.tanh),
    "subclass": lambda flow: setattr(flow.transform[1], "__class__", Halved),
    "activation": lambda flow: flow.transform[1].conditioner.insert(1, nn.Tanh()),
    "no relu": lambda flow: setattr(dense(flow), "relu", False),
    "no bias": lambda flow: setattr(dense(flow), "bias", None),
    "transposed weight": transpose,
    "pruning": lambda flow: prune.l1_unstructured(dense(flow), "weight", 0.5),
    "parametrisation": lambda flow: parametrize.register_parametrization(
        dense(flow), "weight", Doubled()
    ),
    "scale map": other_scale_map,
    "width": other_width,
    "spline": lambda flow: flow.transform.layers.insert(
        0, perturb(ff.SplineCoupling([0, 1, 0, 1], context=2, hidden=(8, 8)))
    ),
}


@pytest.mark.parametrize("name", [*STILL_FUSED, *NO_LONGER_FUSED])
@torch.no_grad()
def test_a_change_after_the_first_call_is_seen(name, launched):
    flow, x, context = small(4, 2, hidden=(8, 8)), torch.randn(5, 4), torch.randn(5, 2)
    dense(flow).note = torch.zeros(3)
    flow.log_prob(x, context)
    (STILL_FUSED | NO_LONGER_FUSED)[name](flow)
    with ff.use_backend("torch"):
        expected = flow.log_prob(x, context)
    close(flow.log_prob(x, context), expected)
    assert len(launched) == 1 + (name in STILL_FUSED)


@torch.no_grad()
def test_the_kernel_returns_once_a_hook_is_gone(launched):
    flow, x, counts = small(), torch.randn(2, 3), []
    for register in (
        dense(flow).register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda *_: None):
            flow.log_prob(x)
            counts.append(len(launched))
        flow.log_prob(x)
    assert [*counts, len(launched)] == [0, 1, 2]


@torch.no_grad()
def test_an_unchanged_flow_is_described_once(monkeypatch):
    flow = small()
    flow.sample(1)
    monkeypatch.delattr(fused, "_describe")
    dense(flow).weight.mul_(2)
    check_log_prob(flow, torch.randn(2, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: small(65),
        lambda: small(100_003, hidden=(2,)),
        lambda: small(hidden=(65,)),
        lambda: small(context=57),
        lambda: small(32, 33),
        lambda: small(33),
        lambda: small(63),
        lambda: small(64),
        lambda: small(layers=161, hidden=()),
        lambda: small().double(),
        lambda: small().bfloat16(),
        lambda: ff.SplineFlow(3, layers=2),
        lambda: chained([[1, 0]], scale_map=torch.sin),
        lambda: ff.Flow(small().transform, 3, torch.distributions.Laplace(0.0, 1.0)),
        lambda: ff.Flow(ff.Chain(ff.AffineCoupling([0], nn.ZeroPad1d(3))), 3),
    ],
)
@torch.no_grad()
def test_other_flows_go_layer_by_layer(make):
    flow = make()
    x = flow.anchor.new_zeros(2, *flow.shape)
    context = flow.context_shape and torch.zeros(flow.context_shape)
    assert flow._find_kernel(flow, x, context) is None


def test_taken_exactly_when_no_gradient_is_wanted(launched):
    flow, x = small(), torch.randn(2, 3)
    assert flow.log_prob(x).requires_grad
    assert flow.rsample_and_log_prob(2)[0].requires_grad
    flow.requires_grad_(False)
    assert flow.log_prob(x.clone().requires_grad_()).requires_grad
    assert not launched
    flow.log_prob(x)
    dense(flow).bias.requires_grad_()
    assert flow.log_prob(x).requires_grad
    with torch.inference_mode():
        check_log_prob(flow, x)
    assert len(launched) == 2


@torch.no_grad()
def test_torchs_transforms_get_the_layers(launched):
    flow, x = small(), torch.randn(2, 3)
    expected = flow(x)
    close(torch.vmap(flow)(x), expected)
    close(torch.compile(flow, fullgraph=True, backend="eager")(x), expected)
    close(torch.export.export(flow, (x,)).module()(x), expected)
    assert len(launched) == 1
    other = small()
    close(torch.func.functional_call(flow, other.state_dict(), (x,)), other(x))
    assert torch.equal(flow(x), expected)


@torch.no_grad()
def test_copies_and_saved_states_know_nothing_of_the_kernel(launched):
    flow, x = small(), torch.randn(2, 3)
    names = list(flow.state_dict())
    expected = flow.log_prob(x)
    assert list(flow.state_dict()) == names
    torch.save(flow, io.BytesIO())
    for twin in copy.deepcopy(flow), pickle.loads(pickle.dumps(flow)):
        check_log_prob(perturb(twin), x)
    assert torch.equal(flow.log_prob(x), expected)
    assert len(launched) == 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("features", "context"), [(1, 5), (2, 0), (3, 50), (16, 0), (31, 5), (32, 32)]
)
def test_later_launches_match_the_first(features, context, launched):
    flow = perturb(ff.RealNVP(features, context), 0.1)
    for rows in 1, 100_003, 256:
        check(flow, launched, rows)


@pytest.mark.gpu
@torch.no_grad()
def test_side_stream_and_graph_replay_without_a_sync(launched):
    flow, x = small(8, layers=8, hidden=(64, 64)), torch.randn(1000, 8)
    expected, stream = flow.log_prob(x), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            again = flow.log_prob(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert torch.equal(again, expected)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = flow.log_prob(x)
    perturb(flow, 0.1)
    graph.replay()
    assert torch.equal(replayed, flow.log_prob(x))
    assert not torch.equal(replayed, expected)
    assert len(launched) == 4


@pytest.mark.gpu
@torch.no_grad()
def test_over_two_billion_elements(launched):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB")
    flow = small(32)
    x, log_prob = flow.rsample_and_log_prob(2**26 + 3)
    close(flow.log_prob(x)[-5:], exact(flow).log_prob(x[-5:]))
    close(log_prob[-5:], exact(flow).log_prob(x[-5:]))
    assert len(launched) == 2
