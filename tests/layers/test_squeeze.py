import pytest
import torch
import torch.nn.functional as F

import fastflow as ff
from fastflow.layers.squeeze import Squeeze
from tests.helpers import randomize
from tests.layers.jacobian import assert_bijection


class Spy(torch.nn.Module):
    def forward(self, x, context=None):
        self.seen = x, context
        return x, x.new_zeros(len(x))

    inverse = forward


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_is_pixel_unshuffle_and_back(memory_format):
    spy = Spy()
    u, context = torch.randn(2, 3, 4, 6).to(memory_format=memory_format), torch.randn(5, 4, 6)
    x, _ = Squeeze((3, 4, 6), spy, context=(5, 4, 6))(u, context)
    torch.testing.assert_close(spy.seen, (F.pixel_unshuffle(u, 2), F.pixel_unshuffle(context, 2)))
    assert spy.seen[0].is_contiguous(memory_format=memory_format)
    assert torch.equal(x, u) and x.stride() == u.stride()


@pytest.mark.parametrize("shape", [(2, 6), (1, 2, 4), (2, 2, 4, 2), (2, 2, 2, 4, 2)], ids=str)
def test_blocks_become_channels_in_any_dimension(shape):
    spy, u = Spy(), torch.randn(2, *shape)
    for given in u, u.movedim(1, -1).contiguous().movedim(-1, 1):
        assert torch.equal(Squeeze(shape, spy).inverse(given)[0], u)
        inner, dims = spy.seen[0], len(shape) - 1
        assert inner.shape[1:] == Squeeze.inner_shape(shape)
        assert torch.equal(inner[:, 2**dims - 1], u[(..., 0, *[slice(1, None, 2)] * dims)])


def test_bijection_with_a_context_that_broadcasts():
    coupling = ff.AffineCoupling(ff.masks.channels((4, 1, 2)), context=3, hidden=(4,))
    layer = randomize(Squeeze((1, 2, 4), coupling)).double()
    u, context = torch.randn(2, 1, 2, 4).double(), torch.randn(5, 1, 3).double()
    x = assert_bijection(layer, u, context[4, 0])
    torch.testing.assert_close(layer(u, context)[0][4], x)


def test_refusals():
    for shape in (3, 4, 5), (4,):
        with pytest.raises(ValueError, match="even spatial sizes"):
            Squeeze(shape, Spy())
    with pytest.raises(ValueError, match=r"spatial size \(4, 4\); got shape \(1, 2, 2\)"):
        Squeeze((1, 4, 4), Spy(), context=(1, 2, 2))
    with pytest.raises(ValueError, match=r"events of shape \(1, 4, 4\)"):
        Squeeze((1, 4, 4), Spy())(torch.zeros(1, 4, 6))
