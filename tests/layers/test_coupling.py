import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastflow as ff
from tests.helpers import randomize

pytestmark = pytest.mark.usefixtures("backend")
both_layers = pytest.mark.parametrize("kind", [ff.AffineCoupling, ff.SplineCoupling])


class Fixed(nn.Module):
    """A conditioner that notes its arguments."""

    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, *seen):
        self.seen = seen
        return self.output


@both_layers
def test_a_new_layer_is_the_identity(kind):
    u = torch.randn(4, 5)
    assert_close(kind(ff.masks.halves(5))(u), (u, torch.zeros(4)))


def test_a_users_conditioner_keeps_its_weights():
    network = nn.Linear(2, 4)
    before = network.weight.clone()
    ff.AffineCoupling(ff.masks.halves(4), network)
    assert torch.equal(network.weight, before)


def test_a_packed_conditioner_sees_the_kept_slices_in_one_batch_dimension():
    keep = torch.tensor([True, False, False, True, True])
    u, context, output = torch.randn(2, 3, 5), torch.randn(3, 4), torch.randn(6, 4)
    layer = ff.AffineCoupling(keep, Fixed(output), context=4, scale_map=None)
    x, logdet = layer(u, context)
    assert_close(layer.conditioner.seen, (u[..., keep].view(6, 3), context.repeat(2, 1)))
    s, t = output.view(2, 3, 4).chunk(2, -1)
    assert torch.equal(x[..., keep], u[..., keep])
    assert_close((x[..., ~keep], logdet), (u[..., ~keep] * s.exp() + t, s.sum(-1)))


def test_any_other_conditioner_sees_the_masked_input():
    keep = ff.masks.checkerboard((2, 2, 3))
    u, output = torch.randn(4, 2, 2, 3), torch.randn(4, 16, 2, 3)
    layer = ff.SplineCoupling(keep, Fixed(output), bins=3)
    raw = output.unflatten(1, (8, 2)).movedim(1, -1).split([3, 3, 2], -1)
    assert_close(layer(u), ff.functional.spline_coupling(u, *raw, keep, event_ndim=3))
    assert_close(layer.conditioner.seen, (u * keep,))


@both_layers
def test_all_kept_and_none_kept(kind):
    u = torch.randn(3, 4)
    x, logdet = randomize(kind([1, 1, 1, 1]))(u)
    assert torch.equal(x, u) and not logdet.any()
    assert (randomize(kind([0, 0, 0, 0]))(u)[0] != u).all()


@both_layers
def test_a_new_mask_is_followed(kind):
    layer = randomize(kind(ff.masks.halves(4)))
    layer.keep = ff.masks.alternating(4)
    u = torch.randn(3, 4)
    assert torch.equal(layer(u)[0] == u, ff.masks.alternating(4).expand(3, 4))


@both_layers
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_keeps_outputs_and_logdet_in_float32(kind, half):
    layer = randomize(kind(ff.masks.halves(6)))
    u = torch.randn(8, 6)
    with torch.autocast(u.device.type, half):
        x, logdet = layer(u)
        assert_close(layer.inverse(x), (u, -logdet), rtol=1e-4, atol=1e-4)


@both_layers
def test_a_chain_gives_what_its_layers_give_and_calls_their_hooks(kind):
    keep = torch.tensor([True, False, False, True, False])
    chain = randomize(ff.Chain(kind(keep), kind(~keep), kind(keep), kind(keep))).double()
    u = x = torch.randn(3, 5, dtype=torch.float64)
    total = 0
    for layer in chain:
        x, logdet = layer(x)
        total += logdet
    assert_close(chain(u), (x, total))

    calls = []
    chain[1].register_forward_hook(lambda *_: calls.append(1))
    assert_close(chain(u), (x, total))
    assert calls == [1]
    chain[3] = kind(keep).double()
    assert_close(chain(u), chain[:3](u))


@both_layers
@pytest.mark.parametrize("columns", [1, 2, 99])
def test_a_conditioner_of_the_wrong_size_is_refused(kind, columns):
    layer = kind(ff.masks.halves(4), nn.Linear(2, columns))
    with pytest.raises(ValueError, match=rf"conditioner to return shape.*got \(3, {columns}\)"):
        layer(torch.randn(3, 4))


@both_layers
def test_bad_arguments_are_refused(kind):
    with pytest.raises(ValueError, match="booleans, or 0 and 1; got 2"):
        kind([0, 1, 2])
    with pytest.raises(TypeError, match=r"nn\.Module as the conditioner"):
        kind([0, 1], lambda x: x)
    plain, conditional, u = kind([0, 1]), kind([0, 1], context=3), torch.randn(4, 2)
    for layer, arguments, message in [
        (plain, (u, torch.randn(4, 3)), "Expected no context"),
        (conditional, (u,), "Expected a context.*got none"),
        (conditional, (u, torch.randn(4, 2)), r"context of shape \(\.\.\., 3\); got \(4, 2\)"),
        (conditional, (u, torch.randn(5, 3)), r"broadcasts with \(4,\); got \(5,\)"),
        (plain, (u.to("meta"),), "on x's device"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*arguments)
    with pytest.raises(TypeError, match="floating-point"):
        plain(u.long())


@pytest.mark.parametrize("features", range(1, 8))
def test_every_mask_puts_each_element_back_in_its_place(features):
    u = torch.randn(2, features)
    for keep in itertools.product([0, 1], repeat=features):
        with ff.use_backend("torch"):
            assert torch.equal(ff.AffineCoupling(keep, hidden=())(u)[0], u)


class PerFeature(nn.Module):
    def __init__(self):
        super().__init__()
        self.height = nn.Parameter(torch.rand(3))

    def forward(self, raw):
        return self.height * raw.tanh()


def test_a_scale_map_that_learns():
    layer = randomize(ff.AffineCoupling(ff.masks.halves(6)))
    layer.scale_map = PerFeature()
    u = torch.randn(4096, 6)  # enough rows for the CPU's route through oneDNN
    logdet = layer(u)[1]
    assert_close(logdet, layer.scale_map(layer.conditioner(u[:, :3])[:, :3]).sum(1))
    logdet.sum().backward()
    assert dict(layer.named_parameters())["scale_map.height"].grad.all()


def test_training_after_loading_in_inference_mode():
    layer = randomize(ff.AffineCoupling([1, 1, 0, 1, 0, 0, 0]))
    with torch.inference_mode():
        layer.load_state_dict(layer.state_dict())
    u = torch.randn(2, 7, requires_grad=True)
    layer(u)[0].sum().backward()
    assert u.grad.all()


@pytest.mark.parametrize("convert", [torch.Tensor.float, lambda keep: keep.int().tolist()])
def test_an_assigned_mask_is_read_as_the_constructor_reads_it(convert):
    keep = ff.masks.checkerboard((1, 2, 2))
    layer, u = randomize(ff.AffineCoupling(keep, hidden=(4,))), torch.randn(3, 1, 2, 2)
    layer.keep = convert(~keep)
    with pytest.raises(ValueError, match="booleans, or 0 and 1; got 2"):
        layer.keep = convert(2 * keep)
    assert torch.equal(layer(u)[0] == u, ~keep.expand_as(u))


def test_loading_the_same_mask_moves_no_buffer():
    layer = ff.AffineCoupling([1, 1, 0, 1, 0])
    buffers = list(layer.buffers())
    layer.load_state_dict(layer.state_dict())
    assert all(new is old for new, old in zip(layer.buffers(), buffers, strict=True))
