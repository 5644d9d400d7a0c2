"""What the flow kernel compiles to."""

import re
from unittest import mock

import pytest
import torch

import fastflow as ff
from tests.kernels.compiler import launches

SHARED_KB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_120": 99}


def build(features, context=0, layers=8, hidden=(64, 64), shuffled=False):
    flow = ff.RealNVP(features, context, layers=layers, hidden=hidden)
    for i in range(layers if features > 1 else 0):
        keep = torch.arange(features) % 2 == i % 2
        keep = keep[torch.randperm(features)] if shuffled else keep
        flow.transform[i] = ff.AffineCoupling(keep, context=context, hidden=hidden)
    return flow, torch.zeros(5, features), torch.zeros(5, context) if context else None


@torch.no_grad()
def log_prob(tf32=False, **sizes):
    flow, x, context = build(**sizes)
    with torch.autocast("cpu", enabled=tf32):
        flow.log_prob(x, context)


@torch.no_grad()
def sample(**sizes):
    flow, _, context = build(**sizes)
    flow.rsample_and_log_prob(3, context)


def check_resources(target, call, sizes):
    (launch,) = launches(target, call, **sizes)
    assert launch.name == "whole_flow"
    assert launch.shared <= SHARED_KB[target] * 1024
    assert launch.spilled <= 64
    assert len(re.findall(r"^\s*\.param ", launch.assembly, re.MULTILINE)) * 8 <= 4096


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
def test_fits(target):
    check_resources(target, log_prob, {"features": 32})


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        (log_prob, {"features": 1, "layers": 1, "hidden": (1,)}),
        (sample, {"features": 1, "context": 1, "hidden": ()}),
        (sample, {"features": 2}),
        (log_prob, {"features": 3, "context": 5, "hidden": (50, 50, 50, 50), "shuffled": True}),
        (log_prob, {"features": 16, "layers": 68, "shuffled": True}),
    ],
)
def test_fits_at_the_edges_of_the_rule(target, call, sizes):
    check_resources(target, call, sizes)


@pytest.mark.slow
@pytest.mark.parametrize("target", SHARED_KB)
@pytest.mark.parametrize(("features", "context"), [(31, 31), (15, 47)])
def test_fits_at_the_largest(target, features, context):
    check_resources(target, sample, {"features": features, "context": context, "shuffled": True})


def test_activations_stay_with_their_threads():
    (launch,) = launches("sm_90", log_prob, features=32)
    assert launch.assembly.count("shfl.sync") <= 16  # the sums of rows
    assert launch.assembly.count("st.global") == 1


@pytest.mark.parametrize(("tf32", "per_product"), [(False, 3), (True, 1)])
def test_products_run_on_tensor_cores(tf32, per_product):
    (launch,) = launches("sm_90", log_prob, tf32=tf32, features=32)
    steps_of_eight = (16 + 64 + 64) // 8
    assert len(re.findall(r"wgmma\.mma_async\S*tf32", launch.assembly)) == (
        per_product * steps_of_eight
    )


@torch.no_grad()
def only_allocate_and_draw():
    flow, x, context = build(3, 2, layers=2, hidden=(8,))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        flow.log_prob(x, context)
    free = {"empty", "new_empty", "to", "detach", "reshape", "view"}
    assert {event.name.removeprefix("aten::") for event in profile.events()} <= free


def test_log_prob_is_one_launch_and_no_other_work():
    assert [launch.name for launch in launches("sm_90", only_allocate_and_draw)] == ["whole_flow"]


@torch.no_grad()
def vary_the_inputs():
    flow, _, _ = build(3, 2, layers=2, hidden=(8,))
    for rows in 1, 2, 16, 64, 1000:
        flow.log_prob(torch.zeros(rows, 3), torch.zeros(2))
        flow.log_prob(torch.zeros(rows, 16)[:, 1:4], torch.zeros(3, rows)[1:].T)


def test_no_input_needs_another_kernel():
    """Later launches reuse the first one's kernel without asking Triton."""
    found = launches("sm_90", vary_the_inputs)
    assert len(found) == 10
    assert len({launch.hash for launch in found}) == 1


@torch.no_grad()
def launch_twice():
    import triton

    flow, x, context = build(3, 2, layers=2, hidden=(8,))
    compiled = mock.MagicMock()
    with mock.patch.object(triton.JITFunction, "run", return_value=compiled) as first:
        flow.log_prob(x, context)
        flow.log_prob(x, context)
    first.assert_called_once()
    compiled.__getitem__.assert_called_once_with(first.call_args.kwargs["grid"])

    def addresses(value):
        if isinstance(value, tuple):
            return [addresses(item) for item in value]
        return value.data_ptr() if isinstance(value, torch.Tensor) else value

    before, after = addresses(first.call_args.args), addresses(compiled[0].call_args.args)
    del before[1], after[1]  # the new output
    assert after == before


def test_a_later_launch_has_the_first_ones_arguments():
    launches("sm_90", launch_twice)
