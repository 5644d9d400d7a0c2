"""The coupling kernels build for real GPUs, without spills and with wide accesses."""

import re

import pytest
import torch

import fastflow as ff
from fastflow import scales
from fastflow.functional.coupling import couple
from fastflow.functional.spline import Spline
from tests.functional.operations import AFFINE, results, spline
from tests.kernels.compiler import TARGETS, launches

main_targets = pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
SMALLEST_SHARED_MEMORY = 48 * 1024
MASKS = {
    "none": lambda shape: None,
    "alternating": lambda shape: ff.masks.alternating(shape[-1]),
    "checkerboard": lambda shape: ff.masks.checkerboard(shape[1:]),
    "channels": lambda shape: ff.masks.channels(shape[1:]),
    "lengths": lambda shape: torch.rand(shape[0], 1, shape[2]) < 0.5,
}


def run(op, shape, mask="none", dtype=torch.float32, **options):
    inputs = op.inputs(*shape, dtype=dtype)
    results(op, inputs, keep=MASKS[mask](shape), event_ndim=len(shape) - 1, **options)


def run_layer(kind, **options):
    layer = kind(ff.masks.halves(32), **options)
    for direction in layer, layer.inverse:
        sum(t.square().sum() for t in direction(torch.randn(4, 32, requires_grad=True))).backward()


def assert_fit(kernels, count=2):
    assert len(kernels) == count
    for kernel in kernels:
        assert kernel.spilled == 0
        assert kernel.shared <= SMALLEST_SHARED_MEMORY
        assert len(kernel.grid) == 1  # the other axes end at 65,535


def wide_accesses(kernel):
    """The numbers of 16-byte loads and stores."""
    patterns = r"ld\.global\.v4|(?:buffer|global)_load_dwordx4", r"st\.global\.v4|_store_dwordx4"
    return tuple(len(re.findall(pattern, kernel.assembly)) for pattern in patterns)


@main_targets
@pytest.mark.parametrize(
    ("shape", "mask", "dtype"),
    [
        ((9, 16), "none", torch.float32),
        ((9, 24), "alternating", torch.float32),
        ((9, 64), "alternating", torch.bfloat16),
        ((9, 1024), "alternating", torch.float16),
        ((2, 3, 32, 36), "checkerboard", torch.float32),
        ((2, 4, 6, 6), "channels", torch.float32),
        ((3, 5, 100), "lengths", torch.float32),
    ],
)
def test_affine_moves_16_bytes_at_a_time(target, shape, mask, dtype):
    kernels = launches(target, run, AFFINE, shape, mask, dtype, scale_map=scales.Tanh())
    assert_fit(kernels)
    assert [wide_accesses(kernel) for kernel in kernels] == [(3, 1), (3, 3)]
    if target == "sm_90" and dtype == torch.float32:
        assert kernels[0].registers <= 40


@main_targets
def test_a_layers_parameters_move_16_bytes_at_a_time(target):
    kernels = launches(target, run_layer, ff.AffineCoupling)
    assert_fit(kernels, 4)
    assert [wide_accesses(kernel) for kernel in kernels] == [(3, 1), (3, 3), (3, 1), (4, 3)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(1, 1), (9, 63)], ids=str)
@pytest.mark.parametrize("op", [AFFINE, spline(3)], ids=["affine", "spline"])
def test_odd_sizes(target, shape, op):
    kernels = launches(target, run, op, shape, "alternating", inverse=True)
    assert_fit(kernels)
    assert all(kernel.registers <= 64 for kernel in kernels)


@main_targets
@pytest.mark.parametrize("bins", [8, 10, 16])
def test_splines_do_not_spill(target, bins):
    kernels = launches(target, run_layer, ff.SplineCoupling, bins=bins)
    kernels += launches(target, run, spline(bins), (9, 16), "alternating")
    assert_fit(kernels, 6)
    # Threads meet only to sum the logdet.
    assert all(kernel.assembly.count("shfl") <= 5 for kernel in kernels)


def test_the_largest_spline_fits():
    for kernel in launches("sm_80", run, spline(64), (2, 1000), dtype=torch.float64):
        assert kernel.shared <= SMALLEST_SHARED_MEMORY


def run_in_float64():
    maps = scales.Tanh(), scales.Atan(), scales.Softsign(), scales.LogSoftplus(0.1, 3.3)
    for scale_map in (*maps, scales.LogSigmoid(), scales.LogSigmoid(0.1, 0.1, -0.1)):
        run(AFFINE, (2, 4), dtype=torch.float64, scale_map=scale_map)
    for transform in Spline(2, -0.1, 0.3, gain=0.1), Spline(2, clip=0.1, free_ends=True):
        x = torch.randn(2, 4, dtype=torch.float64)
        packed = x.new_zeros(transform.count, 2, 4, requires_grad=True)
        couple(transform, x, packed, inverse=True)[0].sum().backward()


def test_no_constant_is_rounded_to_float32():
    kernels = launches("sm_90", run_in_float64)
    assert len(kernels) == 16
    for kernel in kernels:
        assert not re.search(r"[x ]f32\b", kernel.ir)
        # The compiler may already have widened a rounded constant, which leaves its low bits 0.
        for text in re.findall(r"dense<(-?\d\.\d{8,}(?:[eE]-?\d+)?)>", kernel.ir):
            assert torch.tensor(float(text), dtype=torch.float32).item() != float(text)


def run_batch_sizes(op):
    for rows in range(1, 101):
        run(op, (rows, 6), "alternating")


@pytest.mark.parametrize("op", [AFFINE, spline(3)], ids=["affine", "spline"])
def test_no_recompilation_per_batch_size(op):
    kernels = launches("sm_90", run_batch_sizes, op)
    assert len(kernels) == 200
    assert len({kernel.hash for kernel in kernels[2:]}) == 2  # one row has no row stride


def run_wide():
    x = torch.empty(1).expand(2**22, 2**10).to("meta")
    from fastflow.kernels import affine, launch

    operands = x, torch.empty_like(x), None, x, x
    constants = {"INVERSE": False, "SCALE_MAP": ("Identity",), "SHIFT_GAIN": 1.0}
    launch.forward(affine.forward, operands, 1, torch.float32, **constants)


def test_offsets_beyond_32_bits():
    (kernel,) = launches("sm_90", run_wide)
    offsets = re.findall(r"tt\.addptr .*, tensor<\d+x(i\d+)>", kernel.ir)
    assert set(offsets) == {"i64"}
    assert wide_accesses(kernel) == (3, 1)
