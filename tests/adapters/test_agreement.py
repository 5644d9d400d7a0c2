"""Every covered layer computes what its library does."""

import pytest
import torch

import fastflow as ff
from fastflow.adapters import accelerate
from fastflow.elementwise import LARGE
from fastflow.functional.affine import Affine
from tests.adapters.models import COVERED, assert_same, build, library, results
from tests.helpers import randomize


def train(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        y, logdet = model(*model.inputs(32))
        optimizer.zero_grad()
        (y.square().flatten(1).sum(1) / 2 - logdet).mean().backward()
        optimizer.step()
    return model


# The fork's splines run the same code as nflows' own, and the interpreter is slow.
REPEATS = ("glasflow-spline", "glasflow-nsf")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow) if n.startswith(REPEATS) else n for n in COVERED],
)
def test_a_trained_model_agrees_before_and_after(name, backend):
    model = train(build(name))
    inputs = model.inputs()
    before = results(model, *inputs)
    report = accelerate(model)
    assert report.replaced and not report.skipped, report
    assert_same(results(model, *inputs), before)


def agree_on(model, run):
    before = run()
    assert accelerate(model).replaced
    assert_same(run(), before)


@pytest.mark.parametrize("name", [name for name in COVERED if "image" in name])
def test_channels_last_images(name):
    model = build(name).to(memory_format=torch.channels_last)
    x, context = model.inputs()
    x = x.contiguous(memory_format=torch.channels_last)
    channels_last = model(x, context)[0].stride(1) == 1
    agree_on(model, lambda: results(model, x, context))
    assert model(x, context)[0].stride(1) == 1 or not channels_last


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("name", ["nflows-affine", "normflows-affine", "freia-glow"])
def test_tiny_batches(name, rows, backend):
    model = build(name)
    inputs = model.inputs(rows)
    agree_on(model, lambda: results(model, *inputs))


@pytest.mark.parametrize("mask", [(1,), (1, 1), (1, 0)])
def test_few_features_or_none_kept(mask, backend):
    model = build("nflows-spline", mask=mask)
    inputs = model.inputs()
    agree_on(model, lambda: results(model, *inputs))


@pytest.mark.parametrize("name", ["zuko-affine", "zuko-additive", "zuko-maf"])
@pytest.mark.parametrize("batch", [(), (2,), (2, 1)])
def test_zukos_distributions_broadcast(name, batch, backend):
    def run():
        torch.manual_seed(1)
        distribution = model.flow(context)
        x, log_prob = distribution.rsample_and_log_prob((3,))
        return x, log_prob, distribution.log_prob(x), distribution.sample()

    model = build(name)
    context = torch.randn(*batch, 2, dtype=torch.float64)
    agree_on(model, run)


def test_one_point_under_many_contexts(backend):
    model = build("zuko-nsf")
    x, context = model.inputs()
    agree_on(model, lambda: model.flow(context).log_prob(x[0]))


@pytest.mark.parametrize(
    ("name", "path", "shape"),
    [
        ("nflows-affine-image", "flow.transform_net", (1, 1)),
        ("normflows-sigmoid", "flow.flows.1.param_map", (1, 1)),
        ("normflows-masked-image", "flow.s", (2, 1)),
        ("freia-glow-image", "flow.module_list.0.subnet1", (1, 1)),
        ("freia-rnvp-image", "flow.module_list.0.subnet_s2", (1, 3)),
        ("freia-all-in-one-image", "flow.module_list.0.subnet", (1, 1)),
    ],
)
def test_a_conditioner_that_broadcasts_keeps_the_librarys_logdet(name, path, shape):
    model = build(name)
    pool = torch.nn.AdaptiveAvgPool2d(shape)
    model.get_submodule(path).register_forward_hook(lambda _, __, output: pool(output))
    inputs = model.inputs()
    agree_on(model, lambda: results(model, *inputs))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("nflows-affine", "flow.transform_net"),
        ("nflows-spline-image", "flow.transform_net"),
        ("normflows-masked", "flow.s"),
    ],
)
def test_a_conditioner_that_changes_its_input_in_place(name, path):
    model = build(name)
    model.get_submodule(path).register_forward_pre_hook(lambda _, xs: (xs[0].mul_(2), *xs[1:]))
    inputs = model.inputs()
    agree_on(model, lambda: results(model, *inputs))


def test_a_learnt_mask_keeps_its_gradient(backend):
    model = build("normflows-masked", mask=(1.0, 0.0, 0.0))
    model.flow.b = torch.nn.Parameter(model.flow.b)
    inputs = model.inputs()
    agree_on(model, lambda: results(model, *inputs))


@pytest.mark.parametrize("rows", [6, LARGE])
@pytest.mark.parametrize("name", ["nflows-maf", "freia-glow", "freia-rnvp", "freia-all-in-one"])
def test_only_a_small_cpu_call_is_left_to_the_library(name, rows, monkeypatch):
    model = build(name)
    inputs = model.inputs(rows)
    before = results(model, *inputs)
    assert accelerate(model).replaced
    calls, formula = [], Affine.formula
    monkeypatch.setattr(Affine, "formula", lambda *a: calls.append(a) or formula(*a))
    with ff.use_backend("auto"):
        assert_same(results(model, *inputs), before)
    assert bool(calls) == (rows == LARGE)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", [name for name in COVERED if name.endswith("unit")])
def test_a_spline_without_tails_keeps_its_domain(name, inverse):
    model = build(name)
    x, context = model.inputs()
    x[0], x[1] = 0, 1
    agree_on(model, lambda: model(x, context, inverse))
    x[2, 0] = 1.001
    with pytest.raises(Exception, match=r"^$") as error:
        model(x, context, inverse)
    assert error.typename == "InputOutsideDomain"


def test_wrong_inputs_get_the_librarys_error():
    model = build("nflows-affine")
    x, context = model.inputs()
    accelerate(model)
    with pytest.raises(ValueError, match="Expected features = 5, got 4"):
        model(x[:, :4].contiguous(), context)


@pytest.mark.parametrize("name", ["RealNVP", "CouplingNSF", "MaskedAffineAutoregressiveFlow"])
def test_glasflows_ready_made_flows(name):
    kind = getattr(library("glasflow.flows"), name)
    flow = randomize(kind(4, 2, n_conditional_inputs=2, batch_norm_within_blocks=True).double())
    x, context = torch.randn(8, 4, dtype=torch.float64), torch.randn(8, 2, dtype=torch.float64)
    agree_on(flow, lambda: (flow.log_prob(x, context), flow.inverse(x, context)))


def test_a_logdet_of_long_rows_can_be_added_to_in_place(backend):
    model = build("freia-all-in-one-image")
    x, context = (torch.randn(1, channels, 50, 50, dtype=torch.float64) for channels in (5, 2))
    agree_on(model, lambda: results(model, x, context))
