import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fastflow import backend
from fastflow.__main__ import main
from fastflow.commands import check

CPU = torch.device("cpu")


@pytest.fixture
def quick(monkeypatch, kernels):
    """One dtype, and the default device that a user has."""
    monkeypatch.setattr(check, "TOLERANCES", {torch.float32: check.TOLERANCES[torch.float32]})
    with CPU:
        yield


def spoil(monkeypatch, owner, name, damage):
    launch = getattr(owner, name)

    def spoiled(*args, **kwargs):
        result = launch(*args, **kwargs)
        damage(result, *args)
        return result

    monkeypatch.setattr(owner, name, spoiled)


def test_right_kernels_pass(quick, capsys):
    assert main(["check"]) == 0
    out = capsys.readouterr().out
    for name in "affine forward", "affine inverse", "spline forward", "spline inverse":
        assert any(line.startswith(name) and line.endswith("ok") for line in out.splitlines())
    assert "flow kernel" in out


@pytest.mark.parametrize(
    ("launcher", "damage"),
    [
        ("forward", lambda logdet, *_: logdet.add_(0.01)),
        ("forward", lambda _, kernel, operands, *rest: operands[1].view(-1)[-1].fill_(torch.nan)),
        ("backward", lambda _, kernel, operands, *rest: operands[-1].mul_(1.01)),
        ("backward", lambda *_: 1 / 0),
    ],
    ids=["logdet", "one NaN", "gradient", "crash"],
)
def test_a_wrong_kernel_fails(quick, monkeypatch, capsys, launcher, damage):
    spoil(monkeypatch, backend.kernels("launch"), launcher, damage)
    assert main(["check", "affine"]) == 1
    assert "2 FAILED" in capsys.readouterr().out


def test_a_wrong_flow_kernel_fails(quick, monkeypatch, capsys):
    launch = backend.kernels("flow_launch").Launch
    spoil(
        monkeypatch, launch, "__call__", lambda _, self, rows, log_prob, *rest: log_prob.add_(0.1)
    )
    status = main(["check", "flow"])
    if "skipped" in capsys.readouterr().out:
        pytest.skip("this device has no flow kernel")
    assert status == 1


def test_the_comparison_of_fits_sees_a_difference(monkeypatch):
    """Without a GPU both fits are eager, which exercises all but the graph."""
    flow = check.RealNVP(3, 2, layers=2)
    assert all(torch.equal(*pair) for pair in check._compare_fits(flow, CPU))
    fit = check.fit
    monkeypatch.setattr(check, "fit", lambda *a, **k: fit(*a, **k, lr=2e-3 if k["graph"] else 3e-3))
    assert not check._report("", lambda: check._compare_fits(flow, CPU))


def test_without_triton_it_says_why():
    script = "import sys; sys.modules['triton'] = None; from fastflow.__main__ import main; main()"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    out = subprocess.check_output([sys.executable, "-c", script, "check"], env=env, text=True)
    assert "the pure-torch formula, because Triton cannot be imported" in out


@pytest.mark.parametrize("argv", [[], ["chek"], ["check", "afine"]])
def test_a_wrong_command_lists_the_right_ones(argv, capsys):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    assert stop.value.code == 2
    assert ("affine" if "check" in argv else "demo") in capsys.readouterr().err
