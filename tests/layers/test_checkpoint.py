import copy

import pytest
import torch
from torch import nn

import fastflow as ff
from fastflow.backend import requested
from fastflow.layers.actnorm import ActNorm
from tests.helpers import peak_bytes, randomize

SHAPE = (4, 4, 4)


def couplings(count, mask=ff.masks.channels, shape=SHAPE, conditioner=lambda: None, **options):
    keep = mask(shape)
    layers = [ff.AffineCoupling(k, conditioner(), **options) for k in [keep, ~keep] * (count // 2)]
    return [randomize(layer, 0.2) for layer in layers]


def both(layers):
    return ff.Chain(*layers), ff.Chain(*copy.deepcopy(layers), checkpoint=True)


def gradients(chain, x, *context, inverse=True, repeats=1):
    torch.manual_seed(1)
    y, logdet = (chain.inverse if inverse else chain)(x, *context)
    loss = y.square().sum() + logdet.sum()
    inputs = [t for t in (x, *context, *chain.parameters()) if t.requires_grad]
    return [torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(repeats)]


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("mask", [ff.masks.channels, ff.masks.checkerboard])
def test_same_gradients(backend, mask, inverse):
    x, context = (torch.randn(size).double().requires_grad_() for size in [(2, *SHAPE), 3])
    plain, checkpointed = (c.double() for c in both(couplings(2, mask, context=3, hidden=(4,))))
    torch.testing.assert_close(
        gradients(checkpointed, x, context, inverse=inverse),
        gradients(plain, x, context, inverse=inverse),
    )


def test_stateful_layers_run_as_if_once():
    def conditioner():
        first = nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 8, 1))
        return nn.Sequential(first, nn.BatchNorm2d(8), nn.Dropout(), nn.Conv2d(8, 4, 1))

    layers = couplings(2, conditioner=conditioner)
    plain, checkpointed = both([layers[0], ff.Chain(layers[1], ActNorm(SHAPE)), ActNorm(SHAPE)])
    x = 3 * torch.randn(4, *SHAPE)
    torch.testing.assert_close(*(gradients(c, x, repeats=2) for c in (checkpointed, plain)))
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict())
    assert checkpointed[0].conditioner[1].num_batches_tracked == 1


def test_each_conditioner_runs_twice_on_the_backend_of_the_forward():
    layers, seen = couplings(4, hidden=(4,)), []
    for layer in layers:
        layer.conditioner.register_forward_pre_hook(lambda *_: seen.append(requested()))
    chain = ff.Chain(ff.Chain(*layers[:2], checkpoint=True), *layers[2:], checkpoint=True)
    with ff.use_backend("torch"):
        x, _ = chain[:](torch.randn(2, *SHAPE))
    x.sum().backward()
    assert seen == ["torch"] * 8


def test_functional_call_and_second_derivatives():
    x, results = torch.randn(2, *SHAPE, requires_grad=True), []
    for chain in both(couplings(2, hidden=(4,))):
        weights = {k: (2 * p).detach().requires_grad_() for k, p in chain.named_parameters()}
        y, _ = torch.func.functional_call(chain, weights, x)
        (score,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(score.square().sum(), list(weights.values())))
    torch.testing.assert_close(*results)


def test_torch_func_and_compile():
    plain, checkpointed = both([*couplings(2, hidden=(4,)), ActNorm(SHAPE)])
    x = torch.randn(2, *SHAPE)
    scores = [torch.func.grad(lambda x, c=c: c(x)[1].sum())(x) for c in (plain, checkpointed)]
    torch.testing.assert_close(*scores)
    checkpointed.inverse = torch.compile(checkpointed.inverse, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(checkpointed, x), gradients(plain, x))


def test_32_layers_take_a_fifth_of_the_memory():
    shape = (4, 16, 16)
    plain, checkpointed = both(couplings(32, shape=shape, hidden=(32, 32)))
    x = torch.randn(16, *shape)

    def step(chain):
        y, logdet = chain.inverse(x)
        (y.square().sum() - logdet.sum()).backward()

    assert 0 < peak_bytes(lambda: step(checkpointed)) < peak_bytes(lambda: step(plain)) / 5
