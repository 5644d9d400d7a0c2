import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastflow as ff
from fastflow.layers.actnorm import ActNorm
from tests.helpers import randomize
from tests.layers.jacobian import assert_bijection

SHAPE = (3, 4, 2)


def data(rows=16):
    return torch.randn(rows, *SHAPE) * torch.tensor([0.01, 1, 50]).view(3, 1, 1) + 7


def is_standard(u):
    std, mean = torch.std_mean(u.movedim(-3, 0).flatten(1), 1, correction=0)
    return torch.allclose(mean, torch.zeros(3), atol=1e-3) and torch.allclose(std, torch.ones(3))


def test_only_the_first_batch_is_standardised():
    layer, x = ActNorm(SHAPE), data()
    u, _ = layer.inverse(x.view(2, 8, *SHAPE))
    assert is_standard(u)
    assert not is_standard(layer.inverse(2 * x)[0])
    assert torch.equal(layer.inverse(x)[0], u.flatten(0, 1))
    assert_bijection(randomize(layer).double(), data().double())


def test_evaluation_changes_nothing():
    layer, x = ActNorm(SHAPE), data()
    with torch.no_grad():
        assert torch.equal(layer.inverse(x)[0], x)
        layer(x)
    assert torch.equal(layer.eval().inverse(x)[0], x)
    assert torch.equal(torch.vmap(layer.train().inverse)(x)[0], x)
    layer.inverse(x[:0])
    assert is_standard(layer.inverse(x)[0])


def test_a_layer_in_use_keeps_its_map():
    x, edited, sampled = data(), randomize(ActNorm(SHAPE)), ActNorm(SHAPE)
    expected = edited.eval().inverse(x)
    torch.testing.assert_close(edited.train().inverse(x), expected)
    assert torch.equal(sampled.inverse(sampled(x)[0])[0], x)


def loaded(layer):
    fresh = ActNorm(SHAPE)
    fresh.load_state_dict(layer.state_dict())
    return fresh


@pytest.mark.parametrize("clone", [loaded, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_not_initialised_again(clone):
    layer, x = ActNorm(SHAPE), data()
    layer.inverse(3 * x)
    assert torch.equal(clone(layer).inverse(x)[0], layer.inverse(x)[0])


def test_loading_a_new_state_starts_over():
    layer = ActNorm(SHAPE)
    layer.inverse(3 * data())
    layer.load_state_dict(ActNorm(SHAPE).state_dict())
    assert is_standard(layer.inverse(data())[0])


def test_constant_channels_and_single_rows_keep_a_scale_of_one():
    layer = ActNorm(2)
    layer.inverse(torch.stack([torch.full((1000,), 0.1), torch.randn(1000) * 5], 1))
    assert layer.scale[0] == 1 and layer.scale[1] > 4
    layer = ActNorm(2)
    assert layer.inverse(torch.tensor([3.0, 4.0]))[1] == 0


@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_a_bad_row_does_not_poison_the_layer(junk):
    x = data()
    x[0] = junk
    assert is_standard(ActNorm(SHAPE).inverse(x)[0][1:])


def test_weight_decay_does_not_hold_it_back():
    flow = ff.Flow(ActNorm((1, 4)), (1, 4))
    flow.log_prob(torch.randn(100, 1, 4))
    ff.fit(flow, 5 * torch.randn(100, 1, 4), lr=0.05, epochs=100, weight_decay=2, progress=False)
    assert flow.sample(1000).std() == pytest.approx(5, rel=0.15)


def test_calls_read_no_value_on_the_host():
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    layer, x = ActNorm(SHAPE), data()
    layer.inverse(x)
    with NoReads():
        u, _ = layer.inverse(x)
    assert is_standard(u)


def test_initialises_when_compiled():
    layer, x = ActNorm(SHAPE), data()
    inverse = torch.compile(layer.inverse, fullgraph=True, backend="aot_eager")
    u, _ = inverse(x)
    u.sum().backward()
    assert is_standard(u) and not is_standard(inverse(2 * x)[0])


def test_spatial_sizes_of_one_fit_any_size():
    layer = randomize(ActNorm((3, 1, 1))).double()
    assert_bijection(layer, torch.randn(2, 3, 2, 5, dtype=torch.float64))
    for shape in (2, 1, 4, 4), (3, 4):
        with pytest.raises(ValueError, match=r"events of shape \(3, 1, 1\)"):
            layer(torch.zeros(shape))
    with pytest.raises(ValueError, match=r"events of shape \(1, 4\)"):
        ActNorm((1, 4))(torch.zeros(3, 4))
