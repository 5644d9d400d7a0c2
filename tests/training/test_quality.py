"""What the defaults reach."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastflow as ff
from fastflow.commands.demo import digits, gaussian_log_likelihood
from tests.helpers import randomize


def held_out(flow, train, test):
    ff.fit(flow, *train, progress=False)
    return flow.log_prob(*test).mean().item()


@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
@pytest.mark.parametrize("features", [2, 3, 9])
def test_every_feature_can_depend_on_every_other(kind, features):
    flow = randomize(kind(features)).double()
    u = torch.randn(features, dtype=torch.float64)
    assert torch.autograd.functional.jacobian(lambda u: flow.transform(u)[0], u).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "target", "splits"), [(ff.RealNVP, 14, 5), (ff.SplineFlow, 29, 3)]
)
def test_digits(kind, target, splits):
    pytest.importorskip("sklearn")
    gains = []
    for seed in range(splits):
        torch.manual_seed(seed)
        train, test = digits()
        gains.append(held_out(kind(64), [train], [test]) - gaussian_log_likelihood(train, test))
    print(f"{kind.__name__}: {sum(gains) / splits:.1f} nats, from {[round(g, 1) for g in gains]}")
    assert sum(gains) / splits >= target


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "gap"), [(100, 1.5), (2000, 0.25), (50_000, 0.03)])
def test_two_features_that_no_coupling_separates(rows, gap):
    """Columns 0 and 2 are always on the same side of the mask, and all else is noise."""
    x = torch.randn(rows + 20_000, 4)
    exact = (-x[rows:].square() / 2 - math.log(2 * math.pi) / 2).sum(1).mean() - math.log(0.3)
    x[:, 2] = x[:, 0].sin() * 2 + 0.3 * x[:, 2]
    score = held_out(ff.RealNVP(4), [x[:rows]], [x[rows:]])
    print(f"{rows} rows: {exact - score:.3f} nats short")
    assert score > exact - gap


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ff.RealNVP, ff.SplineFlow])
@pytest.mark.parametrize("name", ["iris", "wine"])
def test_small_tables(kind, name):
    x = torch.from_numpy(getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")().data)
    gains = []
    for seed in range(3):
        torch.manual_seed(seed)
        rows = x[torch.randperm(len(x))]
        if name == "iris":  # measured to a millimetre
            rows = rows + (torch.rand_like(rows) - 0.5) / 10
        train, test = rows.tensor_split([len(x) * 3 // 4])
        score = held_out(kind(x.shape[1]), [train], [test])
        gains.append(score - gaussian_log_likelihood(train, test))
    print(f"{kind.__name__} on {name}: {sum(gains) / 3:.2f} nats")
    assert sum(gains) > 0


@pytest.mark.slow
def test_the_posterior_example(tmp_path):
    pytest.importorskip("matplotlib")
    script, picture = Path(__file__).parents[2] / "examples/posterior.py", tmp_path / "plot.png"
    output = subprocess.check_output([sys.executable, script, "--output", picture], text=True)
    prior, flow = map(float, re.findall(r": (\S+) ±", output))
    assert prior > 1 and abs(flow) < 0.02 and picture.exists()
