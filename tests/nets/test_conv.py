import pytest
import torch
import torch.nn.functional as F

import fastflow as ff
from fastflow.nets import ConvNet
from tests.helpers import randomize
from tests.layers.jacobian import assert_bijection

COUPLINGS = [ff.AffineCoupling, ff.SplineCoupling]
MASKS = [ff.masks.checkerboard, ff.masks.channels]


class Mixer(torch.nn.Linear):
    """A conditioner for any number of dimensions, which also looks at a neighbouring site."""

    def forward(self, x):
        return super().forward((x + x.roll(1, -1)).movedim(1, -1)).movedim(-1, 1)


@pytest.mark.parametrize("shape", [(2, 5), (3, 2, 3), (2, 2, 1, 3), (2, 2, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("coupling", COUPLINGS)
def test_couplings_in_one_to_four_dimensions(backend, coupling, mask, shape):
    keep, conditioner = mask(shape), None
    if len(shape) == 5:
        channels = 1 if mask is ff.masks.channels else 2
        conditioner = Mixer(channels, channels * (2 if coupling is ff.AffineCoupling else 23))
    layer = randomize(coupling(keep, conditioner, hidden=(4,))).double()
    u = torch.randn(2, *shape, dtype=torch.float64)
    x = assert_bijection(layer, u)
    assert torch.equal(x == u, keep.expand_as(u))


@pytest.mark.parametrize("space", [(7,), (1,), (4, 5), (2, 3), (3, 2, 4)], ids=str)
@pytest.mark.parametrize("periodic", [False, True])
def test_equals_padding_each_layer(space, periodic):
    net = randomize(ConvNet(2, 3, (4, 5), dims=len(space), periodic=periodic))
    x = expected = torch.randn(3, 2, *space)
    conv = getattr(F, f"conv{len(space)}d")
    for i, layer in enumerate(net.layers):
        padded = F.pad(expected, (1, 1) * len(space), "circular" if periodic else "constant")
        expected = conv(padded.relu() if i else padded, layer.weight, layer.bias)
    torch.testing.assert_close(net(x), expected)


@pytest.mark.parametrize("context", [(), (3,), (2, 3), (2, 4, 6), (2, 1, 6)], ids=str)
@pytest.mark.parametrize("periodic", [False, True])
def test_every_element_of_a_context_counts(context, periodic):
    keep = ff.masks.checkerboard((1, 4, 6))
    layer = randomize(ff.AffineCoupling(keep, context=context, hidden=(8,), periodic=periodic))
    u, c = torch.randn(3, 1, 4, 6), torch.randn(3, *context, requires_grad=True)
    x, _ = layer(u, c)
    assert torch.autograd.grad(x.sum(), c)[0].ne(0).all()
    torch.testing.assert_close(layer(u, c[1])[0][1], x[1])


@pytest.mark.parametrize("context", [0, 2, (2, 4, 4)], ids=str)
@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_channels_last_stays_so(backend, mask, periodic, context):
    layer = ff.AffineCoupling(mask((4, 4, 4)), context=context, hidden=(8,), periodic=periodic)
    randomize(layer)
    u, c = torch.randn(2, 4, 4, 4), torch.randn(context) if context else None
    expected = layer(u, c)
    outputs = []
    layer.conditioner.register_forward_hook(lambda *call: outputs.append(call[-1]))
    x, logdet = layer(u.contiguous(memory_format=torch.channels_last), c)
    assert x.stride(1) == outputs[0].stride(1) == 1
    torch.testing.assert_close((x, logdet), expected, atol=2e-3, rtol=2e-3)  # tf32 on a GPU


@pytest.mark.parametrize("context", [0, 2])
@pytest.mark.parametrize("coupling", COUPLINGS)
def test_nothing_kept(backend, coupling, context):
    layer = coupling(ff.masks.channels((1, 2, 3)), context=context, hidden=(4,))
    u = torch.randn(2, 1, 2, 3).double()
    x = assert_bijection(randomize(layer).double(), u, torch.randn(2) if context else None)
    assert (x != u).all()


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_everything_kept(coupling):
    u = torch.randn(3, 2, 4, 4)
    x, logdet = randomize(coupling(torch.ones(2, 4, 4), hidden=(4,)))(u)
    assert torch.equal(x, u) and torch.equal(logdet, torch.zeros(3))


@pytest.mark.parametrize("periodic", [False, True])
def test_empty_batch(periodic):
    net = ConvNet(2, 3, context=5, periodic=periodic)
    assert net(torch.zeros(0, 2, 4, 4), torch.zeros(0, 5)).shape == (0, 3, 4, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_inputs_take_the_dtype_of_the_weights(dtype):
    net = randomize(ConvNet(2, 3, (4,), context=(2,)))
    x, context = torch.randn(2, 2, 3, 3).to(dtype), torch.randn(2, 2).double()
    assert torch.equal(net(x, context), net(x.float(), context.float()))


def test_refusals():
    with pytest.raises(ValueError, match=r"1 to 3 spatial dimensions.*got 4"):
        ff.AffineCoupling(ff.masks.checkerboard((1, 2, 2, 2, 2)))
    with pytest.raises(ValueError, match=r"Expected 1 input channels.*got 3.*`keep`"):
        ff.AffineCoupling(ff.masks.checkerboard((1, 4, 4)))(torch.zeros(2, 3, 4, 4))
    with pytest.raises(ValueError, match=r"Expected 0 input channels|conditioner to return"):
        ff.AffineCoupling(torch.zeros(1, 4, 4))(torch.zeros(2, 3, 4, 4))
    layer = ff.AffineCoupling(ff.masks.channels((2, 4, 4)), context=(1, 2, 2))
    with pytest.raises(ValueError, match=r"spatial size, \(4, 4\); got \(2, 2\)"):
        layer(torch.zeros(2, 4, 4), torch.zeros(1, 2, 2))


def test_a_backward_hook_on_a_hidden_layer():
    net, seen = ConvNet(1, 2, (3,)), []
    net.layers[0].register_full_backward_hook(lambda *call: seen.append(call))
    net(torch.randn(2, 1, 4, 4, requires_grad=True)).sum().backward()
    assert len(seen) == 1
