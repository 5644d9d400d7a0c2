import copy
import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fastflow as ff
from fastflow.flows.image import ImageFlow
from fastflow.layers.squeeze import Squeeze
from tests.helpers import randomize
from tests.layers.jacobian import assert_bijection


def small(shape=(3, 4, 4), context=0, **options):
    return randomize(ImageFlow(shape, context, **{"layers": 2, "hidden": (4,)} | options), 0.2)


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


@pytest.mark.parametrize(
    ("shape", "scales", "context"),
    [
        ((1, 4, 4), 2, 0),
        ((2, 3, 3), None, 2),
        ((1, 8), 3, 0),
        ((1, 4, 2, 2), 1, 2),
        ((1, 4, 4), 2, (2, 4, 4)),
    ],
    ids=str,
)
def test_bijection(backend, shape, scales, context):
    flow = small(shape, context, scales=scales).double()
    c = torch.randn(context).double() if context else None
    assert_bijection(flow.transform, torch.randn(2, *shape).double(), c)


@pytest.mark.parametrize(
    ("size", "scales"), [(7, 0), (2, 0), (4, 1), (8, 2), (28, 2), (32, 3), (64, 3)]
)
def test_default_scales(size, scales):
    assert sum(isinstance(m, Squeeze) for m in small((1, size, size)).modules()) == scales


def test_bits_per_dim_bounds_the_code_length():
    flow = small((1, 2), levels=3, scales=1).eval()
    images = torch.cartesian_prod(torch.arange(3), torch.arange(3))[:, None]
    with torch.no_grad():
        bits = flow.bits_per_dim(images.expand(20000, 9, 1, 2))
    mass = (2 ** (-2 * bits)).mean(0)
    cells = flow.sample(200000).round()
    frequency = (cells[:, None] == images).all((2, 3)).float().mean(0)
    torch.testing.assert_close(mass, frequency, atol=0.005, rtol=0)
    assert (bits.mean(0) > -mass.log2() / 2).all()


FORMS = {
    "float": lambda x: x.float(),
    "int64": lambda x: x.long(),
    "channels_last": lambda x: x.to(memory_format=torch.channels_last),
    "numpy": lambda x: x.numpy(),
    "numpy_float64": lambda x: x.double().numpy(),
    "numpy_flipped": lambda x: x.flip(2).numpy()[:, :, ::-1],
    "height_width_channels": lambda x: np.moveaxis(x.numpy(), 1, -1),
    "lists": lambda x: x.tolist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_images_as_people_have_them(form):
    flow, images = small().eval(), torch.randint(256, (5, 3, 4, 4), dtype=torch.uint8)
    expected = seeded(flow.log_prob, images)
    torch.testing.assert_close(seeded(flow, FORMS[form](images)), expected)
    bits = seeded(flow.bits_per_dim, FORMS[form](images))
    torch.testing.assert_close(bits, -expected / (48 * math.log(2)))


def test_grey_images_need_no_channel_dimension():
    flow, images = small((1, 4, 4)).eval(), torch.randint(256, (5, 4, 4))
    assert torch.equal(seeded(flow, images), seeded(flow, images[:, None]))


def test_samples():
    flow = small(context=2, levels=17)
    samples = flow.sample(50, torch.randn(3, 2))
    images = flow.quantize(samples)
    assert images.shape == (50, 3, 3, 4, 4) and images.dtype == torch.uint8 and images.max() == 16
    assert flow.bits_per_dim(images, torch.randn(3, 2)).isfinite().all()
    assert flow.bits_per_dim(images[:0], torch.randn(2)).shape == (0, 3)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_pixels_get_their_noise_under_torch_func(dtype):
    flow, images = small().eval(), torch.randint(256, (3, 4, 4)).to(dtype).expand(2, 3, 4, 4)
    torch.testing.assert_close(seeded(torch.vmap(flow), images), seeded(flow, images))

    def loss(weights, image):
        return torch.func.functional_call(flow, weights, (image,))

    weights = dict(flow.named_parameters())
    each = seeded(torch.vmap(torch.func.grad(loss), (None, 0)), weights, images)
    expected = torch.autograd.grad(seeded(flow, images).sum(), list(weights.values()))
    torch.testing.assert_close([g.sum(0) for g in each.values()], expected, atol=1e-3, rtol=1e-4)
    assert not torch.equal(*next(iter(each.values())))


def test_forward_mode():
    flow, x = small().eval(), torch.randint(256, (1, 3, 4, 4)).float()
    ways = torch.func.jacfwd, torch.func.jacrev
    torch.testing.assert_close(*(seeded(way(flow), x) for way in ways))


def test_many_images_in_blocks():
    flow, images = small().eval(), torch.randint(256, (30_000, 3, 4, 4), dtype=torch.uint8)
    with torch.no_grad():
        torch.testing.assert_close(seeded(flow, images), seeded(flow, images.float()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    flow, images = small(), torch.randint(256, (8, 3, 4, 4), dtype=torch.uint8)
    flow(images)
    expected = flow.bits_per_dim(images).mean().item()
    assert flow.to(dtype).bits_per_dim(images).mean().item() == pytest.approx(expected, abs=0.05)
    assert flow.sample(2).dtype == dtype


def test_fit_takes_bytes_with_constant_pixels():
    images = torch.randint(100, 104, (64, 4, 4, 3), dtype=torch.uint8).numpy()
    images[:, 0] = 101
    flow = ImageFlow((3, 4, 4), layers=1, hidden=(4,))
    ff.fit(flow, images, epochs=2, progress=False)
    assert 1.5 < flow.bits_per_dim(images).mean() < 2.5  # the entropy is 1.5; new, it takes 8
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        ff.fit(flow, images / 255, progress=False)


def test_fit_takes_a_last_batch_of_one_grey_image():
    loader = DataLoader(torch.randint(256, (33, 4, 4)), batch_size=16)
    history = ff.fit(small((1, 4, 4)), loader, epochs=1, validation=0, progress=False)
    assert len(history.loss) == 3


def test_checkpoint_changes_no_gradient():
    images, results = torch.randint(256, (4, 1, 8, 8)), []
    for checkpoint in False, True:
        flow = seeded(lambda c: small((1, 8, 8), checkpoint=c), checkpoint)
        results.append(torch.autograd.grad(seeded(flow, images).sum(), list(flow.parameters())))
    torch.testing.assert_close(*results)


def test_compiles_before_and_after_its_first_batch():
    flow = ImageFlow((1, 4, 4), layers=1, hidden=(4,), checkpoint=True)
    twin, x = copy.deepcopy(flow), 255 * torch.rand(8, 1, 4, 4)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for batch in x, x / 2:
        results = [
            torch.autograd.grad(f(batch).mean(), [*f.parameters()]) for f in (compiled, flow)
        ]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    exported = torch.export.export(flow.eval(), (x,)).module()
    torch.testing.assert_close(exported(x), flow(x))


@pytest.mark.parametrize("value", [-1, 17, 0.5, math.nan])
def test_refuses_other_pixels(value):
    images = torch.zeros(2, 3, 4, 4)
    images[1, 2, 3, 3] = value
    with pytest.raises(ValueError, match=f"whole numbers from 0 to 16; got {value}"):
        small(levels=17).bits_per_dim(images)


@pytest.mark.parametrize(
    "rescale",
    [
        lambda x: x / 255,
        lambda x: (x / 255).half(),
        lambda x: x.numpy() / 256,
        lambda x: (x + torch.rand(x.shape)) / 256,
    ],
)
def test_refuses_rescaled_images(rescale):
    with pytest.raises(ValueError, match=r"\(images \* 255\).round\(\)"):
        small().log_prob(rescale(torch.randint(256, (2, 3, 4, 4))))


def test_takes_binary_images_and_their_samples():
    flow = small((1, 2), levels=2)
    assert flow(torch.randint(2, (50, 1, 2)).float()).isfinite().all()
    assert all(flow(x).isfinite() for x in flow.sample(50))


def test_a_gpu_is_checked_until_its_first_good_batch(monkeypatch):
    flow, images = small(), torch.randint(256, (2, 3, 4, 4)).float()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with pytest.raises(ValueError, match="whole numbers"):
        flow(images / 255)
    flow(images)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: pytest.fail("waited for the device"))
    flow(images).sum().backward()


def test_refusals():
    with pytest.raises(ValueError, match=r"images of shape \(\.\.\., 3, 4, 4\); got \(2, 4, 4\)"):
        small().log_prob(torch.zeros(2, 4, 4))
    with pytest.raises(ValueError, match=r"halve 3 times; got \(28, 28\)"):
        ImageFlow((1, 28, 28), scales=3)
    with pytest.raises(ValueError, match=r"shape \(channels, \*space\)"):
        ImageFlow(64)


@pytest.mark.parametrize("scales", [0, 2])
def test_a_context_may_be_one_number(scales):
    flow, vector = small(context=(), scales=scales), small(context=1, scales=scales)
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(flow.parameters()), vector.parameters()
    )
    for name, buffer in flow.named_buffers():
        vector.get_buffer(name).copy_(buffer)
    context = torch.randn(2)
    assert torch.equal(seeded(flow.sample, 3, context), seeded(vector.sample, 3, context[:, None]))


@pytest.mark.parametrize("scales", [0, 2])
def test_an_image_context_of_another_size_is_refused_in_the_users_sizes(scales):
    with pytest.raises(ValueError, match=r"spatial size \(8, 8\); got shape \(2, 4, 4\)"):
        small((1, 8, 8), (2, 4, 4), scales=scales)
