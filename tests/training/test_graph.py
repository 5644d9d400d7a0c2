"""The step as a CUDA graph: on a GPU, and on the CPU against a stand-in that replays operations."""

import contextlib
import copy
import gc
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastflow as ff
from fastflow.training.graph import Replay, is_replayable
from fastflow.training.likelihood import Likelihood
from fastflow.training.step import Step
from tests.helpers import randomize

SMALL = {"layers": 2, "hidden": (8,)}
FLOWS = {
    "affine": lambda: ff.RealNVP(3, 2, **SMALL),
    "spline": lambda: ff.SplineFlow(3, 2, bounds=(-1, [17, 18, math.inf]), bins=4, **SMALL),
    "image": lambda: ff.ImageFlow((1, 4, 4), 2, levels=17, **SMALL),
}


def batch(flow, rows):
    x = torch.randint(17, (rows, *flow.shape)).float()
    return x.to(flow.anchor), torch.randn(rows, 2).to(flow.anchor)


def ready(kind, device=None):
    flow = randomize(FLOWS[kind]().to(device), 0.1)
    flow(*batch(flow, 8))  # as the loop does, for ActNorm
    return flow


class Tape(TorchDispatchMode):
    """A graph's semantics: capturing changes nothing, and a replay runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
            self.overwritten += [(t, t.clone()) for t in tensors if 0 not in t.stride()]
        result = func(*args, **kwargs)
        if not func.is_view and func.namespace == "aten":
            self.calls.append((func, args, kwargs, result))
        return result

    @contextlib.contextmanager
    def capture(self, *args, **kwargs):
        with torch.random.fork_rng([]), self:
            yield
        for tensor, value in reversed(self.overwritten):
            tensor.data.copy_(value)

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, func(*args, **kwargs))), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)

    def pool(self):
        return None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        for name in "Stream", "stream", "current_stream":
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
        monkeypatch.setattr(torch.cuda, "graph", Tape.capture)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return request.param


@pytest.mark.parametrize("kind", ["affine", "spline"])
def test_replays_follow_the_eager_steps(device, kind):
    """With a changing rate, a context, and short batches between the full ones."""
    first = ready(kind, device)
    batches = [batch(first, 5 if done % 3 == 2 else 8) for done in range(18)]
    results = []
    for graph in False, True:
        flow = copy.deepcopy(first)
        step = Step(Likelihood(flow), weight_decay=1.0, capturable=graph)
        run, losses = Replay(step) if graph else step, []
        for done, rows in enumerate(batches):
            step.schedule(done, 1e-3 * (1 + done % 4))
            losses.append(run(rows))
        results.append((torch.stack(losses), step.average, flow.state_dict()))
    assert len(run.graphs) == 2
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_ever_new_shapes_make_only_a_few_graphs(device):
    flow = ready("affine", device)
    replay = Replay(Step(Likelihood(flow), weight_decay=0.0, capturable=True))
    for rows in range(2, 8):
        assert all(replay(batch(flow, rows)).isfinite() for _ in range(5))
    assert len(replay.graphs) == 4


def test_no_garbage_is_collected_during_a_capture(device):
    flow, collecting = ready("affine", device), []
    flow.register_forward_hook(lambda *_: collecting.append(gc.isenabled()))
    replay = Replay(Step(Likelihood(flow), weight_decay=0.0, capturable=True))
    for _ in range(5):
        replay(batch(flow, 8))
    assert collecting == [True, True, True, False] and gc.isenabled()


READS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal")


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket.__name__ not in (*READS, "lift_fresh", "_linalg_check_errors")
        if func.overloadpacket is torch.ops.aten.index:
            assert not any(index is not None and index.dtype == torch.bool for index in args[1])
        return func(*args, **(kwargs or {}))


class NoCopies(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", FLOWS)
def test_a_step_reads_nothing_back(kind):
    flow = ready(kind)
    step, rows = Step(Likelihood(flow), weight_decay=1.0, capturable=True), batch(flow, 8)
    before = step.weights.clone()
    with NoReads(), NoCopies():
        step.schedule(0, 1e-2)
        step(rows)
    assert not torch.equal(step.weights, before)


@pytest.mark.parametrize("kind", ["affine", "spline"])
def test_a_step_through_the_kernels_reads_nothing_back(kernels, kind):
    flow = ready(kind)
    step, rows = Step(Likelihood(flow), weight_decay=1.0, capturable=True), batch(flow, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(rows)

    def in_optimizer(event):  # whose CPU kernel reads its own step count
        return event is not None and ("fused_adam" in event.name or in_optimizer(event.cpu_parent))

    names = {event.name for event in profile.events() if not in_optimizer(event)}
    assert "_CouplingBackward" in names
    assert not names & {f"aten::{name}" for name in READS}


def test_only_our_own_unhooked_flows_are_replayed_by_default():
    assert all(is_replayable(build()) for build in FLOWS.values())
    hooked, grad_hooked, keep = ff.RealNVP(2), ff.RealNVP(2), [True, False]
    hooked.transform[0].register_forward_hook(lambda *_: None)
    next(grad_hooked.parameters()).register_hook(lambda grad: grad)
    for flow in [
        hooked,
        grad_hooked,
        ff.RealNVP(2, 1, embedding=nn.Linear(1, 1)),
        ff.Flow(ff.AffineCoupling(keep, nn.Linear(1, 2)), 2),
        ff.Flow(ff.AffineCoupling(keep), 2, torch.distributions.Laplace(0.0, 1.0)),
        ff.Flow(ff.Chain(ff.AffineCoupling(keep), checkpoint=True), 2),
    ]:
        assert not is_replayable(flow)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FLOWS)
def test_fit_is_the_same_with_and_without_a_graph(kind):
    first = FLOWS[kind]().cuda()
    data, histories = batch(first, 101), []
    for graph in None, False:
        torch.manual_seed(1)
        flow = copy.deepcopy(first)
        alive = flow.eval()(*data)  # an earlier result must not tie the capture to its stream
        histories.append(ff.fit(flow, *data, epochs=15, batch_size=24, graph=graph, progress=False))
        del alive
    assert [history.graph for history in histories] == [True, False]
    assert histories[0].loss == pytest.approx(histories[1].loss, rel=1e-3)
    assert histories[0].validation == pytest.approx(histories[1].validation, rel=1e-3)


@pytest.mark.gpu
def test_fit_density_draws_the_same_noise_with_and_without_a_graph():
    histories = []
    for graph in True, False:
        torch.manual_seed(1)
        flow = ff.RealNVP(2, **SMALL).cuda()
        histories.append(
            ff.fit_density(flow, lambda x: -(x**4).sum(1), steps=120, graph=graph, progress=False)
        )
    assert [history.graph for history in histories] == [True, False]
    assert histories[0].loss == pytest.approx(histories[1].loss, rel=1e-2, abs=1e-2)


@pytest.mark.gpu
def test_a_replay_never_waits_and_shows_a_loss_that_is_not_finite():
    flow = ready("affine", "cuda")
    step = Step(Likelihood(flow), weight_decay=0.0, capturable=True)
    replay, (x, context) = Replay(step), batch(flow, 8)
    for _ in range(4):
        replay((x, context))
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.schedule(4, 1e-3)
        good, bad = replay((x, context)), replay((x * math.nan, context))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert good.isfinite() and bad.isnan()
