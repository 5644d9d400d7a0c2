"""Training through the kernels follows the formula's losses."""

import pytest
import torch

import fastflow as ff
from fastflow.commands.demo import digits, gaussian_log_likelihood


def both_ways(run):
    results = []
    for name in "triton", "torch":
        torch.manual_seed(1)
        with ff.use_backend(name):
            results.append(run())
    return results


@pytest.mark.parametrize("kind", [ff.RealNVP, pytest.param(ff.SplineFlow, marks=pytest.mark.slow)])
def test_some_steps_on_the_digits(kernels, kind):
    pytest.importorskip("sklearn")
    data = digits()[0][:16]
    settings = {"bins": 3} if kind is ff.SplineFlow else {}  # the interpreter is slow

    def run():
        flow = kind(64, layers=2, hidden=(16,), **settings)
        return ff.fit(flow, data, epochs=4, lr=1e-2, validation=0, progress=False).loss

    ours, formula = both_ways(run)
    assert formula[-1] < formula[0] - 1
    assert ours == pytest.approx(formula, abs=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "gain"), [(ff.RealNVP, 12), (ff.SplineFlow, 27)])
def test_the_whole_fit_on_the_digits(kind, gain):
    """Rounding differences grow, so late losses agree only on average."""
    pytest.importorskip("sklearn")
    train, test = digits()

    def run():
        flow = kind(64).cuda()
        history = ff.fit(flow, train, progress=False)
        return history.loss, flow.log_prob(test.cuda()).mean().item()

    (ours, our_score), (formula, formula_score) = both_ways(run)
    assert ours[:10] == pytest.approx(formula[:10], abs=0.05)
    assert sum(ours[:200]) / 200 == pytest.approx(sum(formula[:200]) / 200, abs=0.5)
    assert our_score == pytest.approx(formula_score, abs=2)
    assert our_score > gaussian_log_likelihood(train, test) + gain
