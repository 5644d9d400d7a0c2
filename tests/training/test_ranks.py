"""Two gloo processes on loopback, against one process."""

import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training import ranks_worker


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The results of the lone process, of rank 0 and of rank 1."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", ranks_worker.__file__, folder]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run(launch, env=os.environ | settings, check=True, timeout=600)
    return ranks_worker.run(0, 1), *(torch.load(folder / f"{rank}.pt") for rank in (0, 1))


@pytest.mark.parametrize("case", ["table", "actnorm", "image", "density", "shards", "sampler"])
def test_every_rank_ends_the_same(runs, case):
    _, first, second = runs
    torch.testing.assert_close(first[case], second[case], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["table", "blurred", "actnorm"])
def test_two_ranks_fit_a_table_as_one_does(runs, case):
    alone, first, _ = runs
    torch.testing.assert_close(first[case], alone[case], rtol=1e-6, atol=1e-6)
    assert 0 < first[case]["best_step"] <= len(first[case]["loss"]) < 3000


@pytest.mark.parametrize("case", ["shards", "sampler"])
def test_loaders_are_standardised_on_the_rows_of_all_ranks(runs, case):
    alone, first, _ = runs
    for name in "transform.layers.2.loc", "transform.layers.2.scale":
        torch.testing.assert_close(first[case]["state"][name], alone[case]["state"][name])
    assert len(first[case]["loss"]) < 0.6 * len(alone[case]["loss"])


def test_ranks_draw_different_noise_and_pool_it(runs):
    _, first, second = runs
    assert not set(first["noise"][-100:]) & set(second["noise"][-100:])
    density = first["density"]
    assert abs(density["log_z"] - math.log(math.pi)) < 3 * density["log_z_error"] < 0.03


def test_different_tables_are_refused(runs):
    assert all("same table on every rank" in run["different"] for run in runs[1:])
