"""The floor of a flow's time: its conditioners' matrix products alone, by the fastest route."""

import functools
import math
from itertools import pairwise

import torch
import torch.nn.functional as F

from benchmarks import device, peers

BLOCK = 2048
"""Rows whose activations stay in a CPU's cache."""


def enter(race, kind, size, layers, backward):
    """Enter each route. The best one counts."""
    make = functools.partial(products, kind, size, layers, backward)
    if device.CUDA:
        race.rival("products, graph", "floor", lambda: device.graphed(make(1, onednn=False)))
        return
    for blocks in {1, math.ceil(size.rows / BLOCK)}:
        for onednn in False, True:
            name = f"products{' in blocks' * (blocks > 1)}{', oneDNN' * onednn}"
            race.rival(name, "floor", functools.partial(make, blocks, onednn))


def products(kind, size, layers, backward, blocks, onednn):
    """No bias, activation or coupling. A channels-last 1×1 convolution is a product in oneDNN."""
    count = 2 if kind == "affine" else 3 * peers.BINS - 1
    halves, rows = ((size.features + 1) // 2, size.features // 2), size.rows // blocks
    draw = functools.partial(torch.randn, device=device.DEVICE)
    nets = []
    for kept, moved in halves, halves[::-1]:
        widths = kept, size.width, size.width, count * moved
        x, grad = draw(rows, kept), draw(rows, widths[-1])
        weights = [draw(outputs, inputs) / inputs**0.5 for inputs, outputs in pairwise(widths)]
        if onednn:
            x, grad = (tensor.view(1, rows, 1, -1).permute(0, 3, 1, 2) for tensor in (x, grad))
            weights = [weight[..., None, None] for weight in weights]
        nets.append(([factor.requires_grad_(backward) for factor in (x, *weights)], grad))

    def run():
        for layer in range(blocks * layers):
            factors, grad = nets[layer % 2]
            output = functools.reduce(F.conv2d if onednn else F.linear, factors)
            if backward:
                torch.autograd.grad(output, factors, grad)

    return run
