"""Compile the kernels for a GPU that isn't there, through their real launchers.

The interpreter and the compiler cannot share a process, so `launches` works in a second one.
"""

import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest

import fastflow as ff

TARGETS = {
    "sm_75": ("cuda", 75, 32),
    "sm_80": ("cuda", 80, 32),
    "sm_89": ("cuda", 89, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_120": ("cuda", 120, 32),
    "gfx942": ("hip", "gfx942", 64),
}


@dataclass(frozen=True)
class Launch:
    name: str
    hash: str
    grid: tuple
    registers: int
    spilled: int  # bytes
    shared: int  # bytes
    ir: str
    assembly: str


def launches(target, function, *args, **kwargs):
    """What a module-level function launches on this target. Its CPU tensors are left unwritten."""
    pytest.importorskip("triton")
    return _worker().submit(_record, target, function, args, kwargs).result()


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _leave_interpreter)


def _leave_interpreter():
    os.environ["TRITON_INTERPRET"] = "0"


def _record(target, function, args, kwargs):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: target,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
    )
    triton.runtime.driver.set_active(driver)
    found = []
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        found.append((run(self, *args, grid=grid, warmup=True, **kwargs), grid))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(ff.backend, "obstacle", lambda device: None),
        mock.patch("fastflow.kernels.launch.warp_size", lambda device: TARGETS[target][2]),
        ff.use_backend("triton"),
    ):
        function(*args, **kwargs)
    return [_describe(*launch) for launch in found]


def _describe(kernel, grid):
    assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]
    if "ptx" in kernel.asm:
        usage = re.search(r"REG:(\d+) STACK:(\d+)", _resource_usage(kernel.asm["cubin"]))
    else:
        usage = re.search(r"; NumVgprs: (\d+).*?; ScratchSize: (\d+)", assembly, re.DOTALL)
    registers, spilled = map(int, usage.groups())
    shared, ir = kernel.metadata.shared, kernel.asm["ttir"]
    return Launch(kernel.name, kernel.hash, grid, registers, spilled, shared, ir, assembly)


@functools.cache
def _resource_usage(cubin):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.check_output([tool, "-res-usage", file.name], text=True)
