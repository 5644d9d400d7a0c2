import pytest
import torch
from torch import nn

import fastflow as ff


class Identity(nn.Module):
    def __init__(self, logdet):
        super().__init__()
        self.logdet = logdet

    def forward(self, x, context=None):
        return x, self.logdet

    inverse = forward


@pytest.mark.parametrize("logdet", [0, torch.zeros(()), torch.zeros(1), torch.zeros(5)], ids=str)
def test_a_constant_logdet_may_be_one_number(logdet):
    chain = ff.Chain(Identity(logdet), ff.Permute(3))
    assert torch.equal(chain(torch.randn(5, 3))[1], torch.zeros(5))


@pytest.mark.parametrize(
    "hold",
    [
        ff.Chain,
        lambda layer: ff.Chain(layer, checkpoint=True),
        lambda layer: ff.Split((4, 2), layer),
        lambda layer: ff.Squeeze((4, 2), layer),
    ],
)
def test_refuses_a_logdet_that_would_broadcast(hold):
    with pytest.raises(ValueError, match=r"Identity to return one logdet.*got shape \(5, 1\)"):
        hold(Identity(torch.zeros(5, 1))).inverse(torch.randn(5, 4, 2))


@pytest.mark.parametrize("kind", [ff.ActNorm, ff.LULinear, ff.Permute, ff.Dequantize])
def test_refuses_another_device(kind):
    for direction in kind(3), kind(3).inverse:
        with pytest.raises(ValueError, match="on x's device, meta; got cpu"):
            direction(torch.zeros(2, 3, device="meta"))


@pytest.mark.parametrize("rows", [4, 5])
@pytest.mark.parametrize("alone", [False, True])
def test_a_flow_refuses_a_layer_for_a_part_of_its_event(rows, alone):
    shape, norm = (4, 4, 4), ff.ActNorm(4)
    flow = ff.Flow(norm if alone else ff.Chain(ff.Permute(shape), norm), shape)
    for call in lambda: flow.log_prob(torch.randn(rows, *shape)), lambda: flow.sample(rows):
        with pytest.raises(ValueError, match="Every layer takes the whole event's shape"):
            call()
