import pytest
import torch
from torch import nn

import fastflow as ff
from fastflow.flows import blocks, direct
from tests.helpers import peak_bytes, randomize


def image_flow(context=0):
    shape = (2, 3, 4)
    layers = [
        ff.AffineCoupling(ff.masks.checkerboard(shape), context=context, hidden=(8,)),
        ff.SplineCoupling(ff.masks.channels(shape), context=context, hidden=(8,)),
    ]
    return ff.Flow(ff.Chain(*layers), shape, context=context)


def embedded_flow():
    embedding = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(6), nn.Linear(6, 4))
    return ff.RealNVP(3, (2, 3), layers=2, embedding=embedding)


FLOWS = {
    "affine": lambda: ff.RealNVP(3, layers=2),
    "spline": lambda: ff.SplineFlow(4, 2, layers=2, bounds=(-9.0, 9.0)),
    "embedding": embedded_flow,
    "image": image_flow,
    "image with context": lambda: image_flow(context=2),
}


def set_block(monkeypatch, sites):
    monkeypatch.setattr(blocks, "CPU_BLOCK", (sites, 0))


@pytest.fixture
def batches(monkeypatch):
    """The rows of each call of a chain, seen without a hook."""
    seen, run = [], ff.Chain.run

    def spy(self, x, *args, **kwargs):
        y, logdet = run(self, x, *args, **kwargs)
        seen.append(logdet.numel())
        return y, logdet

    monkeypatch.setattr(ff.Chain, "run", spy)
    monkeypatch.setattr(direct, "find", lambda *call: None)  # which would skip the chain
    return seen


@pytest.mark.parametrize("name", FLOWS)
@pytest.mark.parametrize(
    ("draws", "context_batch"), [((), (53,)), ((3,), (2, 29)), ((17,), (3,)), ((2, 13), (1, 2))]
)
@torch.no_grad()
def test_blocks_give_the_results_of_one_pass(monkeypatch, batches, name, draws, context_batch):
    flow = randomize(FLOWS[name]())
    context = None
    if flow.context_shape is None:
        draws = (*draws, *context_batch)
    else:
        context = torch.randn(*context_batch, *flow.context_shape)

    def results():
        torch.manual_seed(1)
        x = flow.sample(draws, context)
        return x, flow.log_prob(x, context), *flow.rsample_and_log_prob(draws, context)

    expected = results()
    rows = batches.pop()
    batches.clear()
    set_block(monkeypatch, 24)
    torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert max(batches) <= 24 and sum(batches) == 3 * rows


@torch.no_grad()
def test_points_and_contexts_broadcast_against_each_other(monkeypatch):
    flow = randomize(ff.RealNVP(3, 2, layers=2))
    x, context = torch.randn(9, 1, 3), torch.randn(20, 2)
    expected, before = flow.log_prob(x, context), x.clone()
    set_block(monkeypatch, 8)
    torch.testing.assert_close(flow.log_prob(x, context), expected)
    assert torch.equal(x, before)


def test_an_embedding_runs_once(monkeypatch, batches):
    set_block(monkeypatch, 8)
    flow, calls = embedded_flow(), []
    flow.transform.embedding.register_forward_hook(lambda _, args, out: calls.append(len(out)))
    flow.sample(4, torch.randn(16, 2, 3))
    assert calls == [16] and batches == [8] * 8


def hook(module):
    module.register_forward_hook(lambda *_: None)


def use_batch_norm(chain):
    chain[0].conditioner = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2))


@pytest.mark.parametrize(
    "change",
    [
        hook,
        lambda chain: hook(chain[1].conditioner[0]),
        use_batch_norm,
    ],
)
def test_code_that_may_mix_rows_sees_them_all(monkeypatch, batches, change):
    set_block(monkeypatch, 8)
    flow = ff.RealNVP(2, layers=2)
    change(flow.transform)
    flow.sample(40)
    assert batches == [40]


@torch.no_grad()
def test_torch_machinery_takes_large_batches(monkeypatch):
    flow, x = randomize(ff.RealNVP(2, layers=2)), torch.randn(3, 40, 2)
    expected = flow.log_prob(x)
    set_block(monkeypatch, 8)
    torch.testing.assert_close(torch.vmap(flow)(x), expected)
    torch.testing.assert_close(torch.compile(flow, fullgraph=True, backend="eager")(x), expected)
    exported = torch.export.export(flow, (x,), dynamic_shapes=[{1: torch.export.Dim("rows")}])
    torch.testing.assert_close(exported.module()(x[:, :5]), expected[:, :5])
    with torch.inference_mode():
        torch.testing.assert_close(flow(x), expected)


@pytest.mark.parametrize("name", ["affine", "spline", "image with context"])
@torch.no_grad()
def test_working_memory_does_not_grow_with_the_rows(monkeypatch, name):
    set_block(monkeypatch, 240)
    flow = FLOWS[name]()
    context = flow.context_shape and torch.randn(2, *flow.context_shape)

    def working_bytes(draws):
        x = flow.sample(draws, context)
        return (
            peak_bytes(lambda: flow.sample(draws, context)) - x.nbytes,
            peak_bytes(lambda: flow.log_prob(x, context)) - flow.log_prob(x, context).nbytes,
        )

    draws = 40 if "image" in name else 480
    assert working_bytes(4 * draws) == working_bytes(draws)
