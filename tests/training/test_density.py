import math

import pytest
import torch
from torch.distributions import Cauchy, Gamma, HalfCauchy, LogNormal, Normal, StudentT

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
    history = unmoved(lambda x: -2 * x[:, 0] ** 2)
    ess = 0.5 * math.sqrt(1.75)
    assert history.ess == pytest.approx(ess, abs=0.01)
    assert_log_z(history, math.log(math.pi / 2) / 2, ess=0.6)

    # The variance of Σ p/m over Σ q/m is ∫ (p − q)²/m over the number of samples.
    x = torch.linspace(-9, 9, 1801)
    p, q, tail = (d.log_prob(x).exp() for d in (Normal(0, 0.5), Normal(0, 1), StudentT(2, 0, 3)))
    variance = torch.trapezoid((p - q) ** 2 / (0.7 * q + 0.3 * tail), x)
    assert history.log_z_error == pytest.approx(math.sqrt(variance / 20_000), rel=0.05)


def unmoved(log_density, base=None):
    """The estimates from a flow that stays at its base."""
    flow = ff.Flow(ff.AffineCoupling([False]), 1, base)
    return fit(flow, log_density, steps=1, lr=1e-9)


@pytest.mark.parametrize(
    "density",
    [
        lambda x: Cauchy(0.0, 1.0).log_prob(x),
        lambda x: Normal(x.new_tensor([0, 8]), 1.0).log_prob(x).logsumexp(1, True) - math.log(2),
    ],
    ids=["tails", "mode"],
)
def test_log_z_counts_mass_that_the_flow_does_not_sample(density):
    history = unmoved(lambda x: density(x).sum(1))
    assert abs(history.log_z) < 3 * history.log_z_error < 0.1


@pytest.mark.parametrize(
    "far",
    [
        lambda x: (20 - x.abs()).sqrt() * 0,
        lambda x: Normal(0.0, 20 - x.abs(), validate_args=True).mean * 0,
    ],
    ids=["nan", "error"],
)
def test_log_z_survives_a_density_that_fails_far_out(far):
    history = unmoved(lambda x: (Normal(0.0, 0.8).log_prob(x) + far(x)).sum(1))
    assert_log_z(history, 0, ess=0.9)


def test_a_spike_far_out_is_reported_and_not_believed():
    with pytest.warns(UserWarning, match="few points outweigh"):
        history = unmoved(lambda x: (Normal(0.0, 0.8).log_prob(x) + (x > 30) * x**2).sum(1))
    assert_log_z(history, 0, ess=0.9)


def test_log_z_from_a_custom_base():
    history = unmoved(lambda x: Normal(0.0, 1.0).log_prob(x).sum(1), Cauchy(0.0, 1.0))
    assert_log_z(history, 0, ess=0.7)


@pytest.mark.parametrize("target", [HalfCauchy(1.0), LogNormal(10.0, 4.0)])
@pytest.mark.parametrize("side", [1, -1])
def test_annealing_copes_with_heavy_tails_from_one_bound(target, side):
    flow = small(bounds=sorted([0, side * math.inf]))
    assert_log_z(fit(flow, lambda x: target.log_prob(side * x).sum(1), lr=2e-2), 0, ess=0.5)


@pytest.mark.filterwarnings("ignore:log_z comes")
@pytest.mark.parametrize(("mean", "bounds"), [(1.7e9, None), (0.0, (-1e9, 1e9))])
def test_a_target_that_the_dtype_cannot_resolve_is_reported(mean, bounds):
    with pytest.warns(UserWarning, match="column 0 of the target.*float32 cannot resolve"):
        fit(small(bounds=bounds), lambda x: -(x - mean).square().sum(1), steps=1)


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
