import pytest
import torch

import fastflow as ff
from fastflow.layers.linear import LULinear
from fastflow.layers.split import Split
from tests.helpers import randomize
from tests.layers.jacobian import assert_bijection


@pytest.mark.parametrize("shape", [(1,), (5,), (4, 3), (3, 2, 2)], ids=str)
def test_only_the_second_half_changes(shape):
    inner = randomize(LULinear(Split.inner_shape(shape))).double()
    u, half = torch.randn(3, *shape).double(), shape[0] // 2
    x = assert_bijection(Split(shape, inner), u)
    torch.testing.assert_close(x, torch.cat([u[:, :half], inner(u[:, half:])[0]], 1))


def test_context_broadcasts():
    layer = randomize(Split(4, ff.AffineCoupling([1, 0], context=3)))
    u, context = torch.randn(2, 4), torch.randn(5, 1, 3)
    torch.testing.assert_close(layer(u, context), layer(u.expand(5, 2, 4), context))


def test_channels_last_stays_so():
    u = torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last)
    assert Split((4, 3, 3), LULinear((2, 3, 3)))(u)[0].stride() == u.stride()
