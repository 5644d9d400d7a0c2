import pytest
import torch

import fastflow as ff
from tests.functional.operations import AFFINE, both_operations, spline

pytestmark = pytest.mark.usefixtures("backend")

CHANGES = {
    "integer x": (0, lambda t: t.long(), TypeError, "floating-point tensor for x; got torch.int64"),
    "complex x": (0, lambda t: t + 0j, TypeError, "for x; got torch.complex128"),
    "a list": (0, lambda t: t.tolist(), TypeError, "for x; got list"),
    "integer parameter": (1, lambda t: t.int(), TypeError, "floating-point.*got torch.int32"),
    "wrong features": (2, lambda t: t[:, :3], ValueError, r"broadcasts to \(2, 4.*got \(2, 3"),
    "larger parameter": (2, lambda t: t[None], ValueError, r"broadcasts to \(2, 4.*got \(1, 2, 4"),
    "other device": (1, lambda t: t.to("meta"), ValueError, "on x's device.*got meta"),
}


@both_operations
@pytest.mark.parametrize(("index", "change", "error", "message"), CHANGES.values(), ids=CHANGES)
def test_tensors(op, index, change, error, message):
    inputs = op.inputs(2, 4)
    inputs[index] = change(inputs[index])
    with pytest.raises(error, match=message):
        op(*inputs)


@both_operations
def test_masks_and_events(op):
    inputs = op.inputs(2, 4)
    with pytest.raises(TypeError, match=r"boolean tensor for keep; got torch\.float32"):
        op(*inputs, keep=torch.ones(4))
    with pytest.raises(ValueError, match=r"keep that broadcasts to \(2, 4\); got \(3,\)"):
        op(*inputs, keep=ff.masks.halves(3))
    with pytest.raises(ValueError, match="keep on x's device"):
        op(*inputs, keep=ff.masks.halves(4).to("meta"))
    with pytest.raises(ValueError, match="event_ndim from 0 to 2"):
        op(*inputs, event_ndim=3)


def test_scale_maps():
    inputs = AFFINE.inputs(2, 4)
    for wrong in ("tanh", ff.scales.Tanh):
        with pytest.raises(TypeError, match="Expected a scale_map"):
            AFFINE(*inputs, scale_map=wrong)
    with pytest.raises(ValueError, match="elementwise scale_map"):
        AFFINE(*inputs, scale_map=lambda raw: raw.sum(0))
    with pytest.raises(ValueError, match="positive bound"):
        ff.scales.Tanh(0)


def test_bins_and_bound():
    for bins in (1, 65):
        with pytest.raises(ValueError, match=f"2 to 64 bins; got {bins}"):
            spline(bins)(*spline(bins).inputs(2))
    op = spline(4)
    x, widths, heights, slopes = op.inputs(2)
    with pytest.raises(ValueError, match="slopes"):
        op(x, widths, heights, heights)
    with pytest.raises(ValueError, match="heights with a last dimension of 4"):
        op(x, widths, heights[:, :1], slopes)
    with pytest.raises(ValueError, match="positive bound"):
        op(x, widths, heights, slopes, bound=0)
