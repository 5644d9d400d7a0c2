"""The import and the first call, each library in a new process that has imported torch."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import peers
from benchmarks.race import Figure, Result

SCRIPT = """
import importlib, time, torch
start = time.perf_counter()
importlib.import_module({module!r})
imported = time.perf_counter() - start

from benchmarks import device, jobs, plans
run = jobs.log_prob(*jobs.table({library!r}, "affine", plans.{size!r}, {layers}))
print([imported, device.seconds(run)])
"""
MODULES = {"nflows": "nflows.flows", "FrEIA": "FrEIA.modules"}  # their top levels hold nothing


def start(library, size, layers):
    module = MODULES.get(library, library)
    script = SCRIPT.format(module=module, library=library, size=size, layers=layers)
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    return json.loads(output.splitlines()[-1])


def test_startup(plan, publish, side_size):
    if side_size != plan.side_size[0]:
        pytest.skip("one size is enough")
    rivals = peers.installed("affine")[: None if plan.seconds else 1]
    groups = {"fastflow": "ours"} | dict.fromkeys(rivals, "peer")
    laps = {library: [] for library in groups}
    for _ in range(3 if plan.seconds else 1):
        for library, times in laps.items():
            times.append(start(library, side_size, plan.layers))
    for i, job in enumerate(["import", "first log_prob"]):
        figures = [
            Figure(library, groups[library], statistics.median(lap[i] for lap in times))
            for library, times in laps.items()
        ]
        publish(Result(job, str(side_size) if i else "after torch", "s", figures))
