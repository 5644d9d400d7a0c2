import math

import pytest
import torch
from torch.distributions import Gamma, Normal, StudentT

import fastflow as ff


def fit(flow, log_density, steps=150, **kwargs):
    return ff.fit_density(flow, log_density, steps=steps, progress=False, **kwargs)


def small(kind=ff.RealNVP, **kwargs):
    return kind(2, layers=2, hidden=(16,), **kwargs)


def curved(x):
    return -(x[:, 0] ** 2) / 2 - 2 * (x[:, 1] - x[:, 0] ** 2) ** 2


def two_modes(x):
    centres = x.new_tensor([[-4.0, 0.0], [4.0, 0.0]])
    return (x.new_tensor([0.3, 0.7]).log() - (x[:, None] - centres).square().sum(2) / 2).logsumexp(
        1
    )


def assert_log_z(history, exact, ess):
    assert history.ess > ess
    assert abs(history.log_z - exact) < 3 * history.log_z_error < 0.05


@pytest.mark.parametrize("anneal", [True, False])
@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
def test_a_target_far_from_the_standard_normal(kind, anneal):
    target = Normal(torch.tensor([1000.0, 0.0]), torch.tensor([10.0, 1e-3]))
    history = fit(small(kind), lambda x: target.log_prob(x).sum(1) + 7, lr=2e-2, anneal=anneal)
    assert_log_z(history, 7, ess=0.7)


def test_annealing_copes_with_heavy_tails():
    history = fit(small(ff.SplineFlow), lambda x: StudentT(5.0).log_prob(x).sum(1), lr=2e-2)
    assert_log_z(history, 0, ess=0.7)


def test_a_bounded_target():
    flow = small(ff.SplineFlow, bounds=(0, math.inf))
    assert_log_z(fit(flow, lambda x: Gamma(3.0, 0.01).log_prob(x).sum(1), lr=2e-2), 0, ess=0.7)


def test_the_estimates_are_those_of_the_weights():
    """A flow that stays N(0, 1), against N(0, s²), has an effective share of s·√(2 − s²)."""
    flow = ff.Flow(ff.AffineCoupling([False]), 1)
    history = fit(flow, lambda x: -2 * x[:, 0] ** 2, steps=1, lr=1e-9)
    ess = 0.5 * math.sqrt(1.75)
    assert history.ess == pytest.approx(ess, abs=0.01)
    assert history.log_z_error == pytest.approx(math.sqrt((1 / ess - 1) / 20_000), rel=0.05)
    assert_log_z(history, math.log(math.pi / 2) / 2, ess=0.6)


def test_a_fitted_flow_is_not_standardised_again_or_made_worse():
    flow = small()
    first = fit(flow, curved, steps=60, lr=1e-2)
    scale = flow.transform[-1].scale.clone()
    again = fit(flow, lambda x: curved(x / 1.01), steps=4, lr=1.0)
    assert torch.equal(flow.transform[-1].scale, scale)
    assert again.validation[again.best_step] < first.validation[first.best_step] + 0.1


def test_a_targets_own_weights_are_left_alone():
    class Energy(torch.nn.Linear):
        def forward(self, x):
            return -super().forward(x).square().sum(1) - x.square().sum(1)

    energy = Energy(2, 2)
    weight = energy.weight.clone()
    fit(small(), energy, steps=3)
    assert energy.weight.grad is None and torch.equal(energy.weight, weight)


def test_a_density_that_is_zero_somewhere_points_to_bounds():
    flow = small()
    with pytest.raises(FloatingPointError, match=r"at step 1\..*bounds="):
        fit(flow, lambda x: torch.where(x > 0, -x, -math.inf).sum(1), steps=5)
    assert flow.sample(10).isfinite().all()


@pytest.mark.slow
def test_the_defaults_recover_a_curved_density():
    history = ff.fit_density(ff.RealNVP(2), curved, progress=False)
    assert_log_z(history, math.log(math.pi), ess=0.95)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
def test_the_defaults_find_both_modes(kind):
    flow = kind(2)
    assert_log_z(ff.fit_density(flow, two_modes, progress=False), math.log(2 * math.pi), ess=0.8)
    assert (flow.sample(10_000)[:, 0] > 0).float().mean() == pytest.approx(0.7, abs=0.08)
