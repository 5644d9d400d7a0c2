import re

import pytest
import torch

from fastflow.commands import demo

image = pytest.importorskip("matplotlib.image")
pytest.importorskip("sklearn")


def test_the_demo_reports_and_draws(tmp_path, capsys, monkeypatch):
    for name, value in ("EPOCHS", 10), ("STEPS", 10), ("TIMED_ROWS", 100):
        monkeypatch.setattr(demo, name, value)
    assert demo.main(["--output", str(tmp_path / "picture.png")]) == 0
    report = capsys.readouterr().out
    assert all(word in report for word in ("Device:", "Backend:", "samples/s", "log Z"))
    flow, gaussian = map(float, re.findall(r"(-[\d.]+) nats", report))
    assert -135 < gaussian < -120 and flow > gaussian
    assert image.imread(tmp_path / "picture.png").std() > 0.1


def test_the_stated_log_z_is_the_integral():
    axis = torch.linspace(-16, 16, 641, dtype=torch.float64)
    log_z = (demo.arcs(torch.cartesian_prod(axis, axis)).exp().sum() * 0.05**2).log()
    assert log_z == pytest.approx(demo.ARCS_LOG_Z, abs=1e-6)


@pytest.mark.parametrize("name", ["missing/picture.png", "picture.txt"])
def test_a_bad_output_is_refused_before_any_training(tmp_path, capsys, name):
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--output", str(tmp_path / name)])
    assert name in capsys.readouterr().err
