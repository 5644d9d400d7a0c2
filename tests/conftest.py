"""Without a GPU, the kernels run on CPU tensors in Triton's interpreter."""

import importlib.util
import os

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import

import fastflow as ff


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run_on(name):
    if name == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # The interpreter computes in NumPy, which warns about lanes that the kernels then discard.
    with ff.use_backend(name), device, np.errstate(all="ignore"):
        yield name


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """Run a test through the formula and the kernels, with new tensors on the GPU if any."""
    yield from run_on(request.param)


@pytest.fixture
def kernels():
    """Run a test through the kernels, with new tensors on the GPU if any."""
    yield from run_on("triton")


@pytest.fixture
def tile_threads(monkeypatch):
    """A function that sets the least and the most threads of the coupling kernels' tiles."""
    layout, launch = (pytest.importorskip(f"fastflow.kernels.{m}") for m in ("layout", "launch"))

    def resize(least, most):
        monkeypatch.setattr(layout, "MIN_THREADS", least)
        monkeypatch.setattr(layout, "MAX_THREADS", most)
        monkeypatch.setattr(layout, "SHARED_BYTES", 2**30)
        launch._plan.cache_clear()

    yield resize
    launch._plan.cache_clear()


@pytest.fixture
def long_tiles(request, backend):
    """Few programs for a long row, since the interpreter's time goes by programs."""
    if backend == "triton" and not torch.cuda.is_available():
        request.getfixturevalue("tile_threads")(128, 2**14)
