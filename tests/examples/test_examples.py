import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.layers.jacobian import assert_bijection

imread = pytest.importorskip("matplotlib.image").imread


def load(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_phi4_action_site_by_site():
    phi, action = torch.randn(8, 8).double(), 0
    for (i, j), value in np.ndenumerate(phi):
        neighbours = phi[i - 1, j] + phi[(i + 1) % 8, j] + phi[i, j - 1] + phi[i, (j + 1) % 8]
        action += -4 * value**2 + 8 * value**4 + value * (4 * value - neighbours)
    torch.testing.assert_close(load("phi4")["log_density"](phi[None]), -action)


def test_free_field_is_a_bijection():
    assert_bijection(load("phi4")["FreeField"](), torch.randn(2, 1, 8, 8))


def test_errors_allow_for_autocorrelation():
    sticky = torch.randn(5000).repeat_interleave(16).cpu().numpy()
    assert load("phi4")["mean_and_error"](sticky)[1] == pytest.approx(5000**-0.5, rel=0.2)


def test_phi4_runs(tmp_path):
    results = load("phi4")["main"](tmp_path / "phi4.png", steps=2)
    assert np.isfinite(list(results.values())).all() and imread(tmp_path / "phi4.png").std() > 0


@pytest.mark.slow
def test_phi4_meets_its_reference(tmp_path):
    results = load("phi4")["main"](tmp_path / "phi4.png")
    for name, value, error, most in ("⟨φ²⟩", 0.14350, 3e-5, 1e-4), ("χ", 0.746, 0.002, 0.004):
        mean, own_error = results[name]
        assert own_error < most and abs(mean - value) < 3 * math.hypot(error, own_error)


def test_digits_beat_a_uniform_code(tmp_path):
    pytest.importorskip("sklearn")
    bits = load("digit_images")["main"](tmp_path / "digits.png", epochs=2)
    assert 0 < bits < math.log2(17) and imread(tmp_path / "digits.png").std() > 0
