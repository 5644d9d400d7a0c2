import numpy as np
import pytest
import torch

from fastflow.layers.permute import Permute


@pytest.mark.parametrize("order", [[2, 0, 1], np.array([2, 0, 1]), torch.tensor([2, 0, 1])])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_order(order, memory_format):
    layer, u = Permute((3, 2, 2), order), torch.randn(4, 3, 2, 2).to(memory_format=memory_format)
    x, logdet = layer(u)
    assert torch.equal(x, u[:, [2, 0, 1]]) and torch.equal(logdet, torch.zeros(4))
    assert x.stride() == u.stride() and torch.equal(layer.inverse(x)[0], u)


def test_a_random_order_is_saved():
    first, second, x = Permute(20), Permute(20), torch.randn(20)
    assert not torch.equal(first.inverse(x)[0], second.inverse(x)[0])
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.inverse(x)[0], second.inverse(x)[0])


@pytest.mark.parametrize("order", [[0, 1], [0, 1, 1], [0, 1, 3], [0, 1, 2.5], [[0, 1, 2]]], ids=str)
def test_refuses_what_is_no_permutation(order):
    with pytest.raises(ValueError, match="each of 0 to 2 once"):
        Permute(3, order)
