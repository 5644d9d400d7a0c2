"""Each peer's flow after `accelerate`, against the same flow untouched."""

import copy

import pytest

import fastflow as ff
from benchmarks import device, jobs, peers
from benchmarks.jobs import JOBS, KINDS

MODELS = [(library, kind) for kind in KINDS for library in peers.installed(kind)]
TARGETS = {"affine": 1.5, "spline": 5} if device.KERNELS else {"affine": 1, "spline": 1.5}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(("library", "kind"), MODELS)
def test_accelerate(race, plan, library, kind, job, side_size):
    layers = max(plan.layers, 2)  # one of FrEIA's GLOW blocks
    untouched, x = jobs.table(library, kind, side_size, layers)
    model = copy.deepcopy(untouched)
    report = ff.accelerate(model)
    assert report.replaced and not report.skipped, report
    race.ours(JOBS[job](model, x))
    race.rival(library, "peer", lambda: JOBS[job](untouched, x))
    race.time(
        f"accelerate {kind} {job}", side_size, samples=len(x), targets={"peer": TARGETS[kind]}
    )
