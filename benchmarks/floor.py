"""The floor of a flow's time: its conditioners' matrix products alone, by the fastest route."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F

from benchmarks import device, peers
from fastflow import backend

BLOCK = 2048
"""Rows whose activations stay in a CPU's cache."""


def enter(race, kind, size, layers, backward):
    """Enter the products of the whole batch and, on a CPU, of its blocks. The better counts."""
    make = functools.partial(products, kind, size, layers, backward)
    race.rival("products", "floor", lambda: device.graphed(make(blocks=1)))
    if size.rows > BLOCK and not device.CUDA:
        race.rival("products in blocks", "floor", lambda: make(math.ceil(size.rows / BLOCK)))


def products(kind, size, layers, backward, blocks):
    """No bias, activation or coupling. A backward pass adds two products to each."""
    count = 2 if kind == "affine" else 3 * peers.BINS - 1
    halves, rows = ((size.features + 1) // 2, size.features // 2), size.rows // blocks
    needed = []
    for layer in range(layers):
        kept, moved = halves[::-1] if layer % 2 else halves
        for inputs, outputs in itertools.pairwise([kept, size.width, size.width, count * moved]):
            needed.append((rows, inputs, outputs))
            if backward:
                needed += [(rows, outputs, inputs), (outputs, rows, inputs)]
    ready = {sizes: _product(*sizes, *_fastest_route(*sizes)) for sizes in set(needed)}
    calls = [ready[sizes] for sizes in needed] * blocks

    def run():
        for call in calls:
            call()

    return run


@functools.cache
def _fastest_route(*sizes):
    def seconds(route):
        call = _product(*sizes, *route)
        return min(device.seconds(call) for _ in range(4))

    linears = [F.linear]
    if not device.CUDA and backend.prefers_onednn():
        linears.append(backend.onednn_linear)
    return min(itertools.product(linears, [False, True], [False, True]), key=seconds)


def _product(m, k, n, linear, transposed, weight_by_columns):
    """An (m, k) matrix times a (k, n) one, or the transpose of that."""
    m, n = (n, m) if transposed else (m, n)
    draw = functools.partial(torch.rand, device=device.DEVICE)
    weight = draw(k, n).T if weight_by_columns else draw(n, k)
    return functools.partial(linear, draw(m, k), weight, None)
