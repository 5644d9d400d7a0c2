"""`RealNVP`, `SplineFlow` and their layers against the peers, the formula and the floor."""

import copy

import pytest
import torch

from benchmarks import device, floor, jobs
from benchmarks.jobs import JOBS, KINDS
from benchmarks.race import eager


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def whole_flow(race, job, kind, size, gpu_targets):
    layers = race.plan.layers
    race.ours(JOBS[job](*jobs.table("fastflow", kind, size, layers)))
    # Compiling takes minutes. By default it is done for the targets, and once more on a CPU.
    first = size == (race.plan.step_size if job == "step" else race.plan.size)[0]
    showcase = first and (kind, job) == ("affine", "log_prob")
    usual = "compiled" in gpu_targets if device.CUDA else showcase
    compile = usual or (first and race.plan.compile == "all")
    jobs.enter_rivals(race, JOBS[job], kind, size, layers, compile=compile)
    floor.enter(race, kind, size, layers, backward=job == "step")
    ahead = 1.5 if (job, kind) == ("step", "affine") else 2
    cpu_targets = {"peer": ahead if 256 <= size.rows <= 65536 else 1}
    race.time(
        f"{KINDS[kind]} {job}",
        size,
        samples=size.rows,
        targets=gpu_targets if device.KERNELS else cpu_targets,
        or_floor=not device.KERNELS,
    )


@pytest.mark.parametrize("job", ["log_prob", "sample"])
def test_flow_inference(race, job, kind, size):
    fused = kind == "affine" and size.features <= 32 and size.width <= 64 and size.rows >= 256
    targets = {"peer": 10, "compiled": 3} if fused else {"peer": 1}
    whole_flow(race, job, kind, size, targets)


def test_flow_step(race, kind, step_size):
    whole_flow(race, "step", kind, step_size, {"peer": 1})


@pytest.mark.skipif(not device.KERNELS, reason="the flow kernel needs a GPU")
@pytest.mark.parametrize("job", ["log_prob", "sample"])
def test_flow_kernel(race, plan, job, size):
    """Wherever a flow takes the kernel, that must beat its layers."""
    flow, x = jobs.table("fastflow", "affine", size, plan.layers)
    with torch.no_grad():
        if flow._find_kernel(flow, x, None) is None:
            pytest.skip("this flow goes layer by layer")
    layered = copy.deepcopy(flow)
    layered._find_kernel = lambda *call: None
    race.ours(JOBS[job](flow, x))
    race.rival("layer by layer", "plain", lambda: JOBS[job](layered, x))
    race.time(f"flow kernel {job}", size, samples=size.rows, targets={"plain": 1})


def layer(model, x, wrap=eager):
    call = model.to_base if hasattr(model, "to_base") else model.transform[0].inverse
    call = torch.no_grad()(wrap(call))
    return lambda: call(x)


def test_layer(race, plan, kind, side_size):
    flow, x = jobs.table("fastflow", kind, side_size, 1)
    # Two halves, as the quickest peers have.
    flow.transform[0].keep = flow.transform[0].keep.sort(descending=True).values
    race.ours(layer(flow, x))
    jobs.enter_rivals(race, layer, kind, side_size, 1, compile=plan.compile == "all")
    floor.enter(race, kind, side_size, 1, backward=False)
    race.time(f"{kind.title()}Coupling", side_size, samples=side_size.rows, targets={"peer": 1})


@pytest.mark.parametrize("job", ["log_prob", "step"])
def test_growth(race, plan, job, kind, side_size):
    """Ten times the rows in one call, against ten calls."""
    larger = side_size._replace(rows=10 * side_size.rows)
    race.ours(JOBS[job](*jobs.table("fastflow", kind, larger, plan.layers)))
    tenth = JOBS[job](*jobs.table("fastflow", kind, side_size, plan.layers))
    race.rival("ten calls of a tenth", "plain", lambda: lambda: [tenth() for _ in range(10)])
    race.time(f"{KINDS[kind]} {job}, rows × 10", larger, samples=larger.rows)


@pytest.mark.parametrize("times", [1, 30])
@pytest.mark.parametrize("job", JOBS)
def test_memory(race, plan, job, kind, side_size, times):
    size = side_size._replace(rows=times * side_size.rows)
    if times > 1 and size.rows > 2**17:
        pytest.skip("the peers might not fit")
    race.ours(JOBS[job](*jobs.table("fastflow", kind, size, plan.layers)))
    jobs.enter_rivals(race, JOBS[job], kind, size, plan.layers, compile=False, graph=False)
    race.weigh(f"{KINDS[kind]} {job} memory", size, targets={"peer": 1})
