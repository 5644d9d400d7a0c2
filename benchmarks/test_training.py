"""`fit`, one step of it and from start to end, against a loop around each peer."""

import copy

import pytest
import torch

from benchmarks import device, jobs
from benchmarks.jobs import KINDS
from fastflow.training import fit, graph
from fastflow.training.likelihood import Likelihood
from fastflow.training.step import Step

BATCH = 256


def fit_step(flow, x, replay):
    """The loop's body, which also clips the gradient and averages the weights."""
    step = Step(Likelihood(flow), weight_decay=0.1, capturable=replay)
    call = graph.Replay(step) if replay else step

    def run():
        step.schedule(100, 1e-4)
        call((x, None))

    for _ in range(graph.WARM_UP):
        run()
    return run


@pytest.mark.skipif(not device.KERNELS, reason="graphs need a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_fit_step(race, plan, kind, step_size):
    def ours(replay):
        return fit_step(*jobs.table("fastflow", kind, step_size, plan.layers), replay)

    race.ours(ours(replay=device.CUDA))
    race.rival("fit, no graph", "plain", lambda: ours(replay=False))
    compile = kind == "affine" or plan.compile == "all"
    jobs.enter_rivals(race, jobs.step, kind, step_size, plan.layers, compile=compile)
    targets = {"peer": 5, "compiled": 1} if 256 <= step_size.rows <= 4096 else {"peer": 1}
    race.time(f"{KINDS[kind]} fit step", step_size, samples=step_size.rows, targets=targets)


def plain_fit(model, x, epochs):
    """What a peer's user writes: a held-out tenth, clipping, AdamW and the best weights."""
    held, rows = x[torch.randperm(len(x), device=x.device)].tensor_split([len(x) // 10])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    best, state = torch.inf, model.state_dict()
    for _ in range(epochs):
        for batch in rows[torch.randperm(len(rows), device=x.device)].split(BATCH):
            optimizer.zero_grad()
            (-model.log_prob(batch).mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5, foreach=True)
            optimizer.step()
        with torch.no_grad():
            loss = -model.log_prob(held).mean().item()
        if loss < best:
            best, state = loss, copy.deepcopy(model.state_dict())
    model.load_state_dict(state)


@pytest.mark.parametrize("kind", KINDS)
def test_whole_fit(race, plan, kind, side_size):
    if side_size.rows < 10:
        pytest.skip("too few rows to hold out a tenth")
    epochs = 8 if device.CUDA else 2  # too few for fit to stop early

    def ours(graph=None):
        flow, x = jobs.table("fastflow", kind, side_size, plan.layers)
        options = {"epochs": epochs, "batch_size": BATCH, "lr": 1e-3, "progress": False}
        return lambda: fit(copy.deepcopy(flow), x, graph=graph, **options)

    def theirs(model, x, wrap):
        return wrap(lambda: plain_fit(copy.deepcopy(model), x, epochs))

    race.ours(ours())
    if device.KERNELS:
        race.rival("fit, no graph", "plain", lambda: ours(graph=False))
    jobs.enter_rivals(race, theirs, kind, side_size, plan.layers, compile=False, graph=False)
    samples = epochs * (side_size.rows - side_size.rows // 10)
    race.time(f"{KINDS[kind]} fit", side_size, samples=samples, targets={"peer": 1})
