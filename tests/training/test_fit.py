import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import fastflow as ff
from fastflow.layers.standardize import Standardize
from fastflow.training import step, table
from tests.helpers import randomize


def small(kind=ff.RealNVP, features=2, *args, **kwargs):
    return kind(features, *args, layers=2, hidden=(16,), **kwargs)


def fit(flow, *args, epochs=1, **kwargs):
    return ff.fit(flow, *args, epochs=epochs, progress=False, **kwargs)


def curved(rows):
    a, b = torch.randn(2, rows)
    return torch.stack([a, a + a.square() / 2 + b / 4], 1)


def scaling(flow):
    return next(layer for layer in flow.transform if isinstance(layer, Standardize))


def assert_same_state(flow, other):
    torch.testing.assert_close(flow.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
def test_raw_columns_give_the_density_of_standard_ones(kind):
    x, scale = curved(500).double(), torch.tensor([1e-3, 1e6], dtype=torch.float64)
    scores = []
    for data in x, (x * scale + 5 * scale).numpy():
        torch.manual_seed(1)
        flow = small(kind)
        fit(flow, data, epochs=15, lr=1e-2)
        scores.append(flow.log_prob(data).mean().item())
    assert scores[0] > -2.4  # a standard normal of these columns has −3.06
    assert scores[1] + math.log(1e3) == pytest.approx(scores[0], abs=0.02)


def test_context_is_standardised_and_used():
    context = torch.randn(600, 1).double()
    x = context + torch.randn(600, 1) / 10
    raw = torch.cat([context * 1e5 + 1e6, torch.full_like(context, 1.7e9)], 1)
    flow = small(ff.RealNVP, 1, 2)
    fit(flow, x[:, 0], raw, epochs=30, lr=1e-2)
    assert flow.log_prob(x, raw).mean().item() == pytest.approx(0.88, abs=0.2)
    torch.testing.assert_close(flow.transform.context_scaling.loc, raw.mean(0).float())


@pytest.mark.parametrize("form", ["numpy", "frame", "fortran", "list", "grad"])
def test_every_form_of_a_table_gives_the_same_fit(form):
    x = curved(60)
    data = {
        "numpy": lambda: x.double().numpy(),
        "frame": lambda: pytest.importorskip("pandas").DataFrame(x.numpy(), index=range(60, 0, -1)),
        "fortran": lambda: np.asfortranarray(x.numpy()),
        "list": x.tolist,
        "grad": lambda: x.clone().requires_grad_(),
    }[form]()
    flows = []
    for rows in x, data:
        torch.manual_seed(1)
        flows.append(small())
        fit(flows[-1], rows, epochs=3, validation=0)
    assert_same_state(*flows)


def test_standardisation_comes_after_the_bounds():
    x = torch.stack([(torch.randn(300) * 2 + 7).exp(), torch.rand(300)], 1)
    x[0, 1] = 1.0
    flow = small(bounds=(0, [math.inf, 1]))
    history = fit(flow, x)
    torch.testing.assert_close(scaling(flow).loc[0], x[:, 0].log().mean())
    torch.testing.assert_close(scaling(flow).scale[0], x[:, 0].log().std(correction=0))
    assert math.isfinite(sum(history.loss))


@pytest.mark.parametrize("past", ["trained", "loaded", "randomised", "rescaled"])
@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
def test_a_flow_with_a_past_starts_from_its_density(kind, past):
    flow = small(kind, 2, 1)
    if past == "randomised":
        randomize(flow, 0.01)
    elif past == "rescaled":
        scaling(flow).scale.mul_(2)
    else:
        fit(flow, curved(50), torch.randn(50, 1))
    if past == "loaded":
        state, flow = flow.state_dict(), small(kind, 2, 1)
        flow.load_state_dict(state)
    x, context = curved(50) * 3 + 2, torch.randn(50, 1) + 9
    before = flow.log_prob(x, context).mean().item()
    history = fit(flow, x, context, validation=0, batch_size=50)
    assert history.loss[0] == pytest.approx(-before, rel=1e-5)


def test_it_stops_early_and_keeps_the_best_weights():
    flow, x = ff.RealNVP(6, layers=2), torch.randn(40, 6)
    history = fit(flow, x, epochs=5000, validation=0.5, weight_decay=0)
    assert len(history.loss) < 1000
    assert history.best_step == min(history.validation, key=history.validation.get)
    score = flow.log_prob(torch.randn(2000, 6)).mean()
    assert score > -9.5 and history.validation[len(history.loss)] > 12  # the truth is −8.5


@pytest.mark.parametrize("bounded", [False, True])
def test_a_small_table_is_blurred_at_first_and_keeps_its_moments(bounded):
    u = curved(300)
    x, bounds = (u.exp(), (0, math.inf)) if bounded else (u, None)
    source = table.from_table(small(bounds=bounds), x, None, None, 0.001, 2000, 300, seed=0)
    batches = torch.stack([next(source.batches)[0] for _ in range(source.blurred + 1)])
    assert torch.isin(batches[-1], x).all() and not torch.isin(batches[0], x).all()
    for start in 0, 150, 300:
        blurred = batches[start : start + 100].flatten(0, 1)
        blurred = blurred.log() if bounded else blurred
        torch.testing.assert_close(blurred.mean(0), u.mean(0), rtol=0, atol=0.05)
        torch.testing.assert_close(blurred.T.cov(), u.T.cov(), rtol=0.05, atol=0)


def test_without_validation_every_epoch_runs():
    history = fit(small(), curved(100), epochs=3, batch_size=30, validation=0)
    assert (len(history.loss), history.best_step, history.validation) == (12, 12, {})
    assert not history.graph


def test_weights_shape_the_fit_the_validation_and_the_standardisation():
    x = torch.randn(4000, 1) * 2
    weights = (-((x - 1) ** 2) * 2 + x**2 / 8).exp()[:, 0]  # towards N(1, 0.5²)
    flow = small(features=1)
    history = fit(flow, x, weights=weights * 1e30, epochs=3)
    mean = (weights @ x) / weights.sum()
    torch.testing.assert_close(scaling(flow).loc, mean)
    torch.testing.assert_close(scaling(flow).scale ** 2, weights @ (x - mean) ** 2 / weights.sum())
    entropy = 0.5 * math.log(2 * math.pi * math.e / 4)
    assert history.validation[0] == pytest.approx(entropy, abs=0.15)
    assert np.mean(history.loss) == pytest.approx(entropy, abs=0.06)


def test_rows_of_weight_zero_leave_no_trace():
    x, weights = curved(100), torch.rand(100)
    flows = []
    for junk in 0, 20:
        torch.manual_seed(1)
        flows.append(small())
        data = torch.cat([x, torch.full((junk, 2), 1e30)])
        fit(flows[-1], data, weights=torch.cat([weights, torch.zeros(junk)]), epochs=3)
    assert_same_state(*flows)


class Sabotage(nn.Module):
    """An embedding that goes wrong in a given training step."""

    def __init__(self, at, fault):
        super().__init__()
        self.linear, self.left, self.fault = nn.Linear(1, 1), at + 1, fault

    def forward(self, context):
        self.left -= self.training
        output = self.linear(context)
        return self.fault(output) if self.training and self.left == 0 else output


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda y: y * math.nan, FloatingPointError, "at step 31. .* from step 25"),
        (lambda y: y + (y * 0).sqrt(), FloatingPointError, "at step 31"),
        (interrupt, KeyboardInterrupt, None),
    ],
    ids=["loss", "gradient", "ctrl-c"],
)
def test_a_failure_leaves_the_best_finite_weights(fault, error, message):
    x, context = curved(200), torch.randn(200, 1)
    flow = small(ff.RealNVP, 2, 1, embedding=Sabotage(31, fault))
    with pytest.raises(error, match=message):
        fit(flow, x, context, epochs=50, lr=1e-2)
    assert flow.log_prob(x, context).mean() > -2.9
    assert not flow.training and all(p.grad is None for p in flow.parameters())


def test_frozen_parts_stay_as_they_are():
    embedding = nn.Sequential(nn.Linear(1, 3), nn.BatchNorm1d(3)).requires_grad_(False)
    before = copy.deepcopy(embedding)
    fit(small(ff.RealNVP, 2, 1, embedding=embedding), curved(50), torch.randn(50, 1), validation=0)
    assert_same_state(embedding, before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_flow_keeps_its_dtype_and_learns(dtype):
    flow = small().to(dtype)
    history = fit(flow, curved(300), epochs=8, lr=1e-2)
    assert {p.dtype for p in flow.parameters()} == {dtype}
    assert history.validation[history.best_step] < history.validation[0] - 0.3


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu"), torch.no_grad, torch.inference_mode]
)
def test_the_callers_mode_does_not_stop_learning(mode):
    flow, x = small(), curved(300)
    with mode():
        history = fit(flow, x, epochs=8, lr=1e-2)
    assert history.validation[history.best_step] < history.validation[0] - 0.3


def test_images_may_be_bytes_with_constant_pixels_and_a_raw_context():
    images = np.random.default_rng(0).integers(0, 4, (40, 4, 4), dtype=np.uint8)
    images[:, 0, 0] = 0
    context = torch.randn(40, 1) * 1e4
    flow = ff.ImageFlow((1, 4, 4), 1, levels=17, layers=1, hidden=(4,))
    history = fit(flow, images, context, epochs=5, validation=0)
    assert history.loss[-1] < 16 * math.log(6)
    torch.testing.assert_close(flow.transform.context_scaling.loc, context.mean(0))


def test_the_step_is_clipped_adamw():
    flow, x = randomize(small()).double(), curved(50).double() * 3
    twin = copy.deepcopy(flow)
    groups = [[p for p in twin.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}],
        2**-7,
        (0.9, 0.99),
        1e-8,
        2,
    )
    ours = step.Step(ff.training.likelihood.Likelihood(flow), 2.0, capturable=False, max_norm=0.5)
    for done in range(5):
        ours.schedule(done, 2**-7)
        ours((x, None))
        optimizer.zero_grad()
        (-twin.log_prob(x).mean()).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), 0.5) > 0.5
        optimizer.step()
    torch.testing.assert_close(flow.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-6)


def test_progress_and_plot(capsys):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    history = ff.fit(small(), curved(50), epochs=3)
    assert "best validation" in capsys.readouterr().err
    training, validation, _ = history.plot(figure.subplots()).lines
    assert list(training.get_ydata()) == history.loss
    assert dict(validation.get_xydata()) == history.validation
