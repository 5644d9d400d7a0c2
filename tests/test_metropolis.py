import importlib
import math

import pytest
import torch
from torch import nn

import fastflow as ff
from fastflow.layers.standardize import Standardize
from fastflow.metropolis import metropolis
from tests.helpers import randomize


def normal(features=1):
    return ff.Flow(Standardize((features,)), features)


def shifted(x):
    return -0.5 * ((x - 0.5) / 0.6).square().sum(-1) + 1000


@pytest.mark.parametrize("rows", [7, 2**18])
def test_corrects_a_wrong_flow(monkeypatch, rows):
    monkeypatch.setattr(importlib.import_module("fastflow.metropolis"), "BATCH_ELEMENTS", 2 * rows)
    flow = randomize(ff.RealNVP(2, layers=2, hidden=(4,)), 0.1)
    samples, rate = metropolis(flow, shifted, 20_000)
    assert samples.shape == (20_000, 2) and not samples.requires_grad
    torch.testing.assert_close(samples.mean(0), torch.full((2,), 0.5), atol=0.03, rtol=0)
    torch.testing.assert_close(samples.std(0), torch.full((2,), 0.6), atol=0.03, rtol=0)
    assert round(rate * 20_000) - samples.diff(dim=0).any(1).sum() in (0, 1)


def test_a_perfect_flow_is_always_accepted():
    flow = randomize(ff.RealNVP(2, 3, layers=2)).double()
    context = [1.0, 2.0, 3.0]
    samples, rate = metropolis(flow, lambda x: flow.log_prob(x, context), 500, context=context)
    assert rate == 1 and samples.dtype == torch.float64


def test_stays_within_the_support():
    def tail(x):
        return torch.where(x[:, 0] > 2, -0.5 * x[:, 0].square(), -math.inf).numpy()

    samples, rate = metropolis(normal(), tail, 200_000)
    assert samples.min() > 2
    assert rate == pytest.approx(0.02275, abs=0.002)  # P(x > 2)
    assert samples.mean() == pytest.approx(2.3732, abs=0.03)


def test_the_first_sample_is_already_from_the_target():
    first = [metropolis(normal(), shifted, 1, burn_in=30)[0] for _ in range(300)]
    assert torch.cat(first).mean() == pytest.approx(0.5, abs=0.1)


def test_a_target_may_write_into_its_argument():
    samples, _ = metropolis(normal(), lambda x: x.square_().sum(-1) * -0.5, 1000)
    assert samples.min() < -1


def test_a_target_gets_few_rows_at_a_time():
    rows = []
    metropolis(normal(), lambda x: rows.append(len(x)) or shifted(x), 10_000)
    assert max(rows) == 4096


def test_runs_in_evaluation_mode_and_restores_the_mode():
    norm = nn.BatchNorm1d(1)
    flow = ff.Flow(ff.AffineCoupling([1, 0], nn.Sequential(norm, nn.Linear(1, 2))), 2)
    metropolis(flow, shifted, 10)
    assert norm.training and norm.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("log_density", "message"),
    [
        (lambda x: x, r"shape \(1001,\).*got \(1001, 1\)"),
        (lambda x: x[:, 0].log(), "finite or -inf; got nan"),
        (lambda x: x[:, 0].abs() / 0, "finite or -inf; got inf"),
        (lambda x: -x[:, 0].abs() / 0, "covers the target"),
    ],
)
def test_refuses_a_bad_target(log_density, message):
    with pytest.raises(ValueError, match=message):
        metropolis(normal(), log_density, 10)


def test_refuses_bad_arguments():
    with pytest.raises(ValueError, match="at least 1 for n"):
        metropolis(normal(), shifted, 0)
    with pytest.raises(ValueError, match=r"single context; got a batch of shape \(5,\)"):
        metropolis(ff.RealNVP(2, 3), shifted, 10, context=torch.zeros(5, 3))
