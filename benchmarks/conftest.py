"""The options, the `race` fixture and the closing report."""

import functools
import gc
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fastflow as ff
from benchmarks import device, report
from benchmarks.plans import PLANS, Shape, Size
from benchmarks.race import Race

PLAN, RESULTS = pytest.StashKey(), pytest.StashKey()


def size(text):
    features, width, rows = numbers = [int(number) for number in text.split(",")]
    if min(numbers) < 1 or features < 2:
        raise ValueError(text)
    return Size(features, width, rows)


def shape(text):
    numbers = Shape(map(int, text.split("x")))
    if min(numbers) < 1 or len(numbers) < 2:
        raise ValueError(text)
    return numbers


def pytest_addoption(parser):
    add = parser.getgroup("fastflow", "fastflow's benchmarks").addoption
    add("--plan", choices=PLANS, default="default", help="which sizes, and how patiently")
    own = functools.partial(add, action="append", default=[])
    own("--size", type=size, metavar="FEATURES,WIDTH,ROWS", help="race flows at your size")
    own("--shape", type=shape, metavar="ROWSxEVENT...", help="race the operations at your shape")
    own("--image", type=shape, metavar="NxCxHxW", help="race the image flow at your shape")
    add("--compile", choices=["none", "formula", "all"], help="which rivals torch.compile takes")
    add("--out", type=Path, default=Path("results"), help="the folder for the tables and the plot")


def pytest_configure(config):
    option = config.option
    plan = PLANS[option.plan]
    plan = replace(plan, compile=option.compile or plan.compile)
    if option.size or option.shape or option.image:
        sizes = dict.fromkeys(["size", "step_size", "side_size"], option.size)
        shapes = dict.fromkeys(["affine_shape", "spline_shape"], option.shape)
        plan = replace(plan, **sizes, **shapes, image_shape=option.image)
    config.stash[PLAN], config.stash[RESULTS] = plan, []


def pytest_generate_tests(metafunc):
    for name, values in vars(metafunc.config.stash[PLAN]).items():
        if isinstance(values, list) and name in metafunc.fixturenames:
            metafunc.parametrize(name, values, ids=lambda value: "x".join(map(str, value)))


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=device.clock))
        item.add_marker(pytest.mark.filterwarnings("ignore"))  # the peers' and the compiler's


def pytest_report_teststatus(report):
    if report.when == "call" and report.passed:
        return "passed", "", "PASSED"  # no dots between the tables


@pytest.fixture
def plan(pytestconfig):
    return pytestconfig.stash[PLAN]


@pytest.fixture
def publish(pytestconfig):
    def record(result):
        pytestconfig.stash[RESULTS].append(result)
        print(f"\n{report.details(result)}", end="", flush=True)

    return record


@pytest.fixture
def race(benchmark, plan, publish):
    torch.manual_seed(0)
    # A rehearsal traces as torch.compile does, and leaves out the slow generation of code.
    backend = "inductor" if plan.seconds else "aot_eager"
    compiler = functools.partial(torch.compile, dynamic=False, backend=backend)
    race = Race(benchmark, plan, compiler, publish)
    rehearsal = device.KERNELS and not device.CUDA
    # At its default limit, the compiler gives up on a peer whose layers each break the graph.
    with (
        torch._dynamo.config.patch(recompile_limit=256),
        ff.use_backend("triton" if rehearsal else "auto"),
    ):
        yield race
    race.runs.clear()  # pytest keeps its fixtures' values, and these hold the tensors
    torch.compiler.reset()
    if device.CUDA:
        gc.collect()
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter, config):
    results, out = config.stash[RESULTS], config.option.out
    if not results:
        return
    summary = report.summary(results)
    terminalreporter.section("the best rival's time or memory ÷ fastflow's, worst first")
    terminalreporter.write(summary)
    out.mkdir(parents=True, exist_ok=True)
    (out / "benchmarks.md").write_text(summary, "utf-8")
    (out / "races.md").write_text("\n".join(map(report.details, results)), "utf-8")
    report.plot(results, out / "benchmarks.png")
    terminalreporter.line(f"\nWrote benchmarks.md, races.md and benchmarks.png in {out}.")
