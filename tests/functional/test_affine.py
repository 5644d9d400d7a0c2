import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastflow as ff
from fastflow import scales
from fastflow.functional.affine import Affine
from fastflow.functional.coupling import couple
from tests.functional.operations import AFFINE, both_directions, expected, results

pytestmark = pytest.mark.usefixtures("backend")


def test_four_variables():
    """Elements 1 and 3 are kept, and set the scales s₁, s₂ and the shifts of 2 and 4."""
    weight = torch.randn(2, 8, dtype=torch.float64)
    u = torch.randn(4, dtype=torch.float64)

    def layer(u):
        s, t = (u[::2] @ weight).tanh().chunk(2)
        return *ff.functional.affine_coupling(u, s, t, ff.masks.alternating(4)), s[1::2]

    jacobian = torch.autograd.functional.jacobian(lambda u: layer(u)[0], u)
    _, logdet, (s1, s2) = layer(u)
    assert torch.equal(jacobian[::2], torch.eye(4, dtype=torch.float64)[::2])
    assert jacobian[1, 3] == jacobian[3, 1] == 0
    assert jacobian[1::2, ::2].all()
    assert_close(jacobian.det().abs(), s1.exp() * s2.exp())
    assert_close(logdet, s1 + s2)


MAPS = [
    (scales.Tanh(2.0, 0.7), lambda r: 2 * torch.tanh(0.35 * r)),
    (scales.Atan(2.0, 0.7), lambda r: 4 / math.pi * torch.atan(0.7 * math.pi / 4 * r)),
    (scales.Softsign(2.0, 0.7), lambda r: 0.7 * r / (1 + (0.35 * r).abs())),
    (scales.LogSigmoid(2.0, 1e-3), lambda r: (torch.sigmoid(r + 2) + 1e-3).log()),
    (scales.LogSigmoid(2.0, power=-1.0), lambda r: -F.logsigmoid(r + 2)),
    (scales.LogSoftplus(), lambda r: (F.softplus(r) + 1e-3).log()),
    (scales.LogSoftplus(1e-3, 3.0), lambda r: (F.softplus(r) + 1e-3).clamp(max=3).log()),
    (torch.sin, torch.sin),
]


@pytest.mark.parametrize(
    ("scale_map", "definition"), MAPS, ids=[str(m) for m, _ in MAPS[:-1]] + ["other"]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@both_directions
def test_scale_maps(scale_map, definition, dtype, tolerance, inverse):
    x, _, shift = AFFINE.inputs(401, dtype=dtype)
    size = torch.logspace(-5, 1.4, 200, dtype=dtype)
    inputs = [x / 4, torch.cat([-size, size.new_zeros(1), size]), shift / 4]
    options = {"inverse": inverse, "event_ndim": 0}
    actual = results(AFFINE, inputs, scale_map=scale_map, **options)
    wanted = expected(AFFINE, inputs, scale_map=definition, **options)
    assert_close(actual, wanted, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_a_subclass_of_a_scale_map_is_itself():
    class Halved(scales.Tanh):
        def __call__(self, raw):
            return super().__call__(raw) / 2

    inputs = AFFINE.inputs(3, 4)
    whole = AFFINE(*inputs, scale_map=scales.Tanh())[1]
    assert_close(AFFINE(*inputs, scale_map=Halved())[1], whole / 2)


@both_directions
def test_packed_parameters_in_either_order(inverse):
    def packed(x, both):
        return couple(Affine(None, shift_first=True, shift_gain=0.1), x, both, None, inverse)

    def separate(x, both):
        return AFFINE(x, both[1], 0.1 * both[0], inverse=inverse)

    x, *parts = AFFINE.inputs(3, 4)
    inputs = [x, torch.stack(parts)]
    assert_close(results(packed, inputs), expected(separate, inputs), rtol=1e-12, atol=1e-12)


@both_directions
def test_large_raw_scales_through_the_default_map(inverse):
    default = ff.AffineCoupling(ff.masks.halves(2)).transform.scale_map
    inputs = [torch.ones(2), torch.tensor([1e4, -1e4]), torch.ones(2)]
    y, logdet, *grads = results(AFFINE, inputs, scale_map=default, inverse=inverse, event_ndim=0)
    assert all(t.isfinite().all() for t in (y, *grads))
    assert logdet.max() > 1 and logdet.min() < -1


def test_the_logdet_is_never_the_callers_tensor():
    inputs = AFFINE.inputs(3)
    assert AFFINE(*inputs, event_ndim=0)[1].data_ptr() != inputs[1].data_ptr()


def test_a_scale_maps_fields_are_plain_numbers():
    assert type(scales.Tanh(np.float32(2)).bound) is float
    with pytest.raises(TypeError, match="number for floor; got Parameter"):
        scales.LogSoftplus(torch.nn.Parameter(torch.ones(())))
