import subprocess
import sys
import threading

import pytest
import torch

import fastflow as ff
from fastflow import backend


def test_the_choice_nests_and_stays_in_its_thread():
    seen = []
    with ff.use_backend("torch"):
        with ff.use_backend("triton"):
            thread = threading.Thread(target=lambda: seen.append(backend.requested()))
            thread.start()
            thread.join()
        seen.append(backend.requested())
    assert seen == ["auto", "torch"]


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="got 'cuda'"), ff.use_backend("cuda"):
        pass


def test_auto_takes_the_formula_on_a_cpu():
    assert not backend.takes_kernels(torch.zeros(1))


@pytest.mark.usefixtures("kernels")
def test_triton_takes_the_kernels():
    assert backend.takes_kernels(torch.zeros(1))


def test_an_obstacle_warns_once_or_raises(monkeypatch):
    monkeypatch.setattr(backend, "obstacle", lambda device: "a reason of this test's")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    x = torch.zeros(2)
    with pytest.warns(RuntimeWarning, match="a reason of this test's") as warnings:
        assert not backend.takes_kernels(x) and not backend.takes_kernels(x)
    assert len(warnings) == 1
    with ff.use_backend("triton"), pytest.raises(RuntimeError, match="a reason of this test's"):
        ff.functional.affine_coupling(x, x, x)


def test_the_formula_needs_no_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, fastflow as ff
print(ff.SplineFlow(2).sample(3).shape, ff.backend.obstacle(torch.device("cpu")))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "[3, 2]" in output and "Triton cannot be imported" in output
