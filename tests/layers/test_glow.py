import pytest
import torch

import fastflow as ff
from fastflow.layers.actnorm import ActNorm
from fastflow.layers.glow import GlowSteps
from fastflow.layers.linear import LULinear
from fastflow.layers.permute import Permute
from tests.helpers import randomize


def steps(shape, **options):
    keep, layers = ff.masks.channels(shape), []
    for _ in range(3):
        coupling = ff.AffineCoupling(keep, context=2, hidden=(4,))
        layers += [coupling, LULinear(shape), ActNorm(shape)]
    chain = GlowSteps(*layers, **options)
    chain.inverse(3 * torch.randn(8, *shape) + 1, torch.randn(2))
    return randomize(chain, 0.2).double()


def assert_equals_chain(chain, x, inverse):
    context, results = torch.randn(3, 1, 2).double(), []
    for way in chain, ff.Chain(*chain):
        y, logdet = way.run(x, context, inverse)
        loss = y.square().sum() + logdet.sum()
        results.append((y, logdet, torch.autograd.grad(loss, list(chain.parameters()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("shape", [(4,), (3, 5), (4, 2, 3)], ids=str)
def test_equals_a_chain(shape, checkpoint, inverse):
    chain, x = steps(shape, checkpoint=checkpoint), torch.randn(2, *shape).double()
    assert_equals_chain(chain, x, inverse)
    assert_equals_chain(chain, x.movedim(1, -1).contiguous().movedim(-1, 1), inverse)


def test_honours_replaced_and_hooked_layers():
    replaced, hooked, x = steps((4, 2)), steps((4, 2)), torch.randn(2, 4, 2).double()
    replaced[4] = Permute((4, 2))
    hooked[2].register_forward_hook(lambda _, __, result: (result[0] + 1, result[1]))
    assert_equals_chain(replaced, x, inverse=False)
    assert_equals_chain(hooked, x, inverse=False)


def test_honours_an_appended_layer():
    chain = steps((4, 2))
    chain.layers.append(Permute((4, 2)))
    assert_equals_chain(chain, torch.randn(2, 4, 2).double(), inverse=True)
