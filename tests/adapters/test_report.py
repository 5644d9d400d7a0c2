"""What is found, what is left alone, and what the report says."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastflow import scales
from fastflow.adapters import accelerate
from tests.adapters import models
from tests.adapters.models import assert_same, build, library, results


def assert_skipped(model, reason):
    kinds = [type(module) for module in model.modules()]
    report = accelerate(model)
    assert report.skipped and not report.replaced, report
    assert all(reason in text for text in report.skipped.values()), report
    assert [type(module) for module in model.modules()] == kinds


def test_the_report_names_every_layer():
    shared = build("nflows-affine").flow
    gin = build("freia-all-in-one", gin_block=True).flow.module_list[0]
    model = nn.ModuleDict({"a": nn.Sequential(shared, shared), "b": build("zuko-maf"), "c": gin})
    assert str(accelerate(model)).splitlines() == [
        "Replaced 3 layers:",
        "  AffineCouplingTransform",
        "    a.0",
        "  MaskedAutoregressiveTransform",
        "    b.flow.transform.transforms.0",
        "    b.flow.transform.transforms.1",
        "Skipped 1 layer:",
        "  gin_block=True is not covered",
        "    c",
    ]
    assert "(the model itself)" in str(accelerate(shared))


def test_finding_nothing_says_so():
    report = accelerate(nn.Linear(2, 2))
    assert not report.replaced and not report.skipped
    assert str(report).startswith("Found no coupling layer")


@pytest.mark.parametrize("argument", [None, "flow", [nn.Linear(1, 1)], nn.Linear])
def test_only_modules_are_taken(argument):
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module"):
        accelerate(argument)


def test_no_library_is_imported():
    code = (
        "import sys, torch; from fastflow.adapters import accelerate, search;"
        "accelerate(torch.nn.Linear(1, 1)); assert not set(search.LIBRARIES) & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build("nflows-spline", num_bins=65), "2 to 64 bins"),
        (lambda: build("nflows-spline", min_bin_width=0.5), "Minimal bin width too large"),
        (lambda: models.nflows_coupling("nflows", "PiecewiseLinearCouplingTransform"), "Linear"),
        (lambda: build("freia-glow", clamp_activation=nn.PReLU()), "has parameters"),
        (lambda: build("normflows-spline", tails="circular"), "'circular' tails"),
        (lambda: build("normflows-spline", tails=["linear"] * 3), "per-feature tails"),
        (lambda: build("normflows-spline", tail_bound=torch.ones(3)), "tail_bound is a Tensor"),
        (lambda: build("normflows-affine", scale_map="tanh").flow.flows[1], "scale_map 'tanh'"),
        (lambda: build("nflows-spline", min_bin_width=torch.tensor(0.01)), "is a Tensor"),
        (lambda: models.zuko("NCSF"), "CircularRQSTransform"),
        (lambda: models.zuko("BPF"), "is not covered"),
        (lambda: library("zuko.flows").NSF(1, 2), "ElementWiseTransform"),
        (lambda: models.freia("GINCouplingBlock"), "GINCouplingBlock"),
        (lambda: build("freia-glow", clamp=torch.tensor(2.0)), "clamp"),
    ],
)
def test_other_maths_is_skipped(make, reason):
    assert_skipped(make(), reason)


def test_a_checkerboard_split_which_waits_for_the_device_is_not_called_replaced():
    report = accelerate(
        library("normflows.flows").AffineCouplingBlock(None, split_mode="checkerboard")
    )
    assert list(report.replaced) == ["flows.1"] and "checkerboard" in report.skipped[""]


@pytest.mark.parametrize("name", ["nflows-spline-both", "normflows-masked", "freia-all-in-one"])
def test_the_check_mixes_no_tensor_of_the_models_device_with_its_own(name):
    model = build(name)
    x, context = (t if t is None else t.to("meta") for t in model.inputs())
    report = accelerate(model.to("meta"))
    assert report.replaced and not report.skipped, report
    assert all(result.is_meta for result in results(model, x, context))


def test_a_subclass_is_skipped():
    layer = build("nflows-affine").flow
    layer.__class__ = type("Mine", (type(layer),), {})
    assert_skipped(layer, "Mine is a subclass of AffineCouplingTransform")


def test_a_patched_instance_is_skipped():
    layer = build("nflows-affine").flow
    layer.inverse = layer.forward
    assert_skipped(layer, "inverse is overridden")


FAULTS = {
    "output": lambda y, logdet: (y + 1e-6, logdet),
    "logdet": lambda y, logdet: (y, logdet * (1 + 1e-6)),
    "gradient": lambda y, logdet: (y, logdet.detach()),
    "nan": lambda y, logdet: (y * torch.nan, logdet),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("nflows-affine", "_coupling_transform_forward"),
        ("nflows-spline", "_coupling_transform_inverse"),
        ("nflows-maf", "_elementwise_inverse"),
        ("normflows-masked", "inverse"),
        ("freia-rnvp", "_coupling2"),
    ],
)
def test_a_library_that_computes_something_else_is_skipped(name, method, fault, monkeypatch):
    model = build(name)
    (kind,) = [type(module) for module in model.modules() if hasattr(module, method)]
    usual = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *a, **k: FAULTS[fault](*usual(*a, **k)))
    assert_skipped(model, "differ")


def test_a_zuko_with_another_spline_is_skipped(monkeypatch):
    model = build("zuko-nsf")
    kind = library("zuko.transforms").MonotonicRQSTransform
    usual = kind._inverse
    monkeypatch.setattr(kind, "_inverse", lambda self, y: usual(self, y) + 1e-6)
    assert_skipped(model, "differ")


def test_the_other_all_in_one_block_of_the_same_version(monkeypatch):
    model = build("freia-all-in-one", affine_clamping=1.5)
    kind = type(model.flow.module_list[0])
    usual = kind._affine

    def affine(self, x, a, rev=False):
        raw, shift = a.chunk(2, 1)
        return usual(self, x, torch.cat([raw / self.clamp, shift], 1), rev)

    monkeypatch.setattr(kind, "_affine", affine)
    inputs = model.inputs()
    before = results(model, *inputs)
    assert accelerate(model).replaced
    assert_same(results(model, *inputs), before)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("nflows", scales.LogSigmoid),
        ("wide", scales.LogSoftplus),
        ("log3", scales.Tanh),
        (lambda raw: F.softplus(raw).add(0.001).clamp(max=3), scales.LogSoftplus),
        (lambda raw: torch.sigmoid(raw.clamp(min=-20) + 2) + 0.001, type(None)),
        (functools.partial(F.softplus, beta=2), type(None)),
    ],
)
def test_scale_functions_are_known_by_their_values(activation, expected):
    layer = build("glasflow-general", scale_activation=activation).flow
    assert accelerate(layer).replaced
    assert type(layer._plan.scale_map) is expected


@pytest.mark.parametrize("name", ["freia-glow", "freia-glow-image", "freia-rnvp"])
def test_freias_own_clamps_run_in_the_kernel(name):
    block = build(name).flow.module_list[0]
    accelerate(block)
    assert type(block._plan.scale_map) in scales.FUSED


def test_a_scale_function_that_reads_a_variable_is_still_called():
    temperature = 1.0
    model = build("freia-glow", clamp_activation=lambda raw: torch.tanh(raw / temperature))
    report = accelerate(model)
    temperature = 3.0
    inputs = model.inputs()
    ours = results(model, *inputs)
    report.undo()
    assert report.replaced
    assert_same(ours, results(model, *inputs))


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_it_works_in_any_mode(mode):
    model = nn.ModuleList([build("nflows-spline-both"), build("zuko-affine"), build("freia-glow")])
    with mode():
        report = accelerate(model.half())
    assert len(report.replaced) == 5, report
