import pytest
import torch
import torch.nn.functional as F

from fastflow.layers.linear import LULinear
from tests.helpers import randomize
from tests.layers.jacobian import assert_bijection


@pytest.mark.parametrize("shape", [(1,), (5,), (3, 4), (4, 2, 3), (2, 2, 1, 2, 2)], ids=str)
def test_bijection(shape):
    assert_bijection(randomize(LULinear(shape)).double(), torch.randn(3, *shape).double())


@pytest.mark.parametrize("features", [2, 7, 48])
def test_starts_as_a_rotation_that_mixes(features):
    matrix, logdet = LULinear(features).inverse(torch.eye(features))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(features))
    torch.testing.assert_close(logdet, torch.zeros(features), atol=1e-4, rtol=0)
    assert matrix.ne(0).all()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_is_a_convolution_in_the_memory_format_of_its_input(memory_format):
    layer, rows = randomize(LULinear((4, 3, 5))), LULinear(4)
    rows.load_state_dict(layer.state_dict())
    matrix = rows.inverse(torch.eye(4))[0].T
    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=memory_format)
    u, _ = layer.inverse(x)
    torch.testing.assert_close(u, F.conv2d(x, matrix[..., None, None]))
    assert u.stride() == x.stride()


def test_autocast_costs_no_digits():
    layer, x = randomize(LULinear((6, 4, 4))), torch.randn(2, 6, 4, 4)
    expected = layer(x), layer.inverse(x)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close((layer(x), layer.inverse(x)), expected, atol=0, rtol=0)
