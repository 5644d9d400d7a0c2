"""A real client: sbi's posterior estimators."""

import copy
import pickle

import pytest
import torch

from fastflow.adapters import accelerate
from tests.adapters.models import library


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "features"), [("maf", 2), ("nsf", 2), ("nsf", 1), ("zuko_nsf", 2)]
)
def test_a_posterior_trains_samples_and_pickles(name, features, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # sbi writes logs
    build = library("sbi.neural_nets").posterior_nn(name, hidden_features=16, num_transforms=2)

    def build_accelerated(theta, x):
        estimator = build(theta, x)
        assert len(accelerate(estimator).replaced) == 2
        return estimator

    prior = torch.distributions.MultivariateNormal(torch.zeros(features), torch.eye(features))
    theta = prior.sample((1000,))
    x = theta + 0.3 * torch.randn_like(theta)
    trainer = library("sbi.inference").NPE(prior, build_accelerated, show_progress_bars=False)
    trainer.append_simulations(theta, x).train(learning_rate=0.01, max_num_epochs=40)
    posterior = pickle.loads(pickle.dumps(trainer.build_posterior()))
    estimator = posterior.posterior_estimator
    assert sum(type(m).__module__.startswith("fastflow") for m in estimator.modules()) == 2

    observed = torch.ones(features)
    samples = posterior.sample((2000,), observed, show_progress_bars=False)
    assert (samples.mean(0) - 1 / 1.09).abs().max() < 0.15
    assert (samples.std(0) - 0.3 / 1.09**0.5).abs().max() < 0.1

    plain = copy.deepcopy(posterior)
    accelerate(plain.posterior_estimator).undo()
    expected = plain.log_prob(samples, observed)
    torch.testing.assert_close(posterior.log_prob(samples, observed), expected, atol=1e-3, rtol=0)
    with pytest.raises(TypeError, match="posterior_estimator"):
        accelerate(posterior)
