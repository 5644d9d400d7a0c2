"""Every covered layer computes what its library does."""

import pytest
import torch

from fastflow.adapters import accelerate
from tests.adapters.models import COVERED, assert_same, build, results


def train(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        y, logdet = model(*model.inputs(32))
        optimizer.zero_grad()
        (y.square().flatten(1).sum(1) / 2 - logdet).mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("name", COVERED)
def test_a_trained_model_agrees_before_and_after(name, backend):
    model = train(build(name))
    inputs = model.inputs()
    before = results(model, *inputs)
    report = accelerate(model)
    assert report.replaced and not report.skipped, report
    assert_same(results(model, *inputs), before)
