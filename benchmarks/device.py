"""The device under test: its clock, its graphs, its cache and its memory."""

import json
import os
import tempfile
import time
from pathlib import Path

import torch

from fastflow.training.graph import collector_paused

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
KERNELS = CUDA or os.environ.get("TRITON_INTERPRET") == "1"
"""Whether the races are those for a GPU. Triton's interpreter rehearses them."""


def clock():
    """The time at which the device has finished all that it was given."""
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(run, calls=1):
    """The mean time of one call."""
    start = clock()
    for _ in range(calls):
        run()
    return (clock() - start) / calls


def graphed(run):
    """A replay of ``run`` as a CUDA graph. A rehearsal has none, and calls ``run`` itself."""
    if not CUDA:
        return run
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        # A host sync must raise here: during a capture it would spoil the later ones too.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with collector_paused(), torch.cuda.graph(graph, stream=stream):
        run()

    def replay(keep_alive=run):  # the graph reads the tensors that `run` holds
        graph.replay()

    return replay


def copies_past_cache(nbytes):
    """How many sets of buffers of this size it takes to leave none in the GPU's L2 cache."""
    if not CUDA:
        return 2 if KERNELS else 1
    return 1 + 8 * torch.cuda.get_device_properties(DEVICE).L2_cache_size // nbytes


def fits_cache(nbytes):
    """Whether so few bytes move that a call's time is Python's rather than the memory's."""
    return nbytes < (2**24 if CUDA else 2**12)


def peak_bytes(run):
    """The most memory that tensors made during one call hold at once."""
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    live, held, peak = {}, 0, 0
    for event in sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"]):
        address, change = event["args"]["Addr"], event["args"]["Bytes"]
        held += live.setdefault(address, change) if change > 0 else -live.pop(address, 0)
        peak = max(peak, held)
    return peak
