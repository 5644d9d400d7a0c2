import pytest
import torch

import fastflow as ff
from fastflow.layers.dequantize import Dequantize
from tests.layers.jacobian import assert_bijection


@pytest.mark.parametrize("margin", [0, 0.05])
def test_is_the_logit_on_continuous_points(margin):
    layer, u = Dequantize((2, 3), 17, margin).double(), torch.randn(4, 2, 3).double()
    x = assert_bijection(layer, u)
    expected = torch.logit(margin + (1 - 2 * margin) * (x + 0.5) / 17)
    torch.testing.assert_close(u, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32, torch.float64])
def test_noise_fills_each_cell(dtype):
    layer, pixels = Dequantize(3), torch.tensor([0, 100, 255]).expand(5000, 3).to(dtype)
    x, _ = layer(layer.inverse(pixels)[0])
    noise = (x - pixels).sort(0).values
    uniform = torch.linspace(-0.5, 0.5, 5000)[:, None]
    assert (noise - uniform).abs().max() < 0.03 and noise.abs().max() < 0.5001


def test_each_image_decides_for_itself():
    layer, x = Dequantize(2), torch.tensor([[3.0, 4.0], [3.0, 4.25]])
    same = layer.inverse(x)[0] == layer.inverse(x)[0]
    assert same.tolist() == [[False, False], [True, True]]


def test_cells_hold_the_probability_that_sampling_gives_them():
    flow = ff.Flow(Dequantize(1, levels=4, margin=0), 1)
    mass = flow.log_prob(torch.arange(4.0).expand(20000, 4)[..., None]).exp().mean(0)
    counts = flow.transform.quantize(flow.sample(20000)).flatten().bincount()
    torch.testing.assert_close(mass, counts / 20000, atol=0.015, rtol=0)


def test_quantize():
    x = torch.tensor([-9, 0.4, 0.6, 254.6, 270])
    assert Dequantize(5).quantize(x).tolist() == [0, 0, 1, 255, 255]
    assert Dequantize(5).quantize(x).dtype == torch.uint8
    assert Dequantize(5, levels=1024).quantize(x).tolist() == [0, 0, 1, 255, 270]


def test_refusals():
    with pytest.raises(ValueError, match="at least 2 for levels"):
        Dequantize(3, levels=1)
    with pytest.raises(ValueError, match="margin"):
        Dequantize(3, margin=0.5)
