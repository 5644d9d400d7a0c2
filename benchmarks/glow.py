"""The architecture of `fastflow.ImageFlow`, with normflows' or FrEIA's layers at each scale."""

import importlib.util
import math

import torch
import torch.nn.functional as F
from torch import nn

import fastflow as ff
from benchmarks import peers

WIDTH, MARGIN = 64, 0.05


def _net(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, WIDTH, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(WIDTH, outputs, 3, padding=1),
    )


def _normflows(shape, layers):
    import normflows as nf

    channels, steps = shape[0], []
    for _ in range(layers):
        steps += [
            nf.flows.AffineCouplingBlock(_net(channels // 2, channels), scale_map="sigmoid"),
            nf.flows.Invertible1x1Conv(channels, use_lu=True),
            nf.flows.ActNorm((channels, 1, 1)),
        ]
    return peers.Normflows(nf.NormalizingFlow(None, steps), shape)


def _freia(shape, layers):
    from FrEIA import framework, modules

    net = framework.SequenceINN(*shape)
    for _ in range(layers):  # its 1×1 convolution is not learned, which spares it work
        net.append(modules.AllInOneBlock, subnet_constructor=_net)
    return peers.Freia(net, shape)


class Scale(peers.Peer):
    """Squeeze, apply a library's steps, and hand half of the channels to the coarser scales."""

    def __init__(self, steps, shape, scales, layers):
        channels, height, width = shape
        super().__init__(steps((4 * channels, height // 2, width // 2), layers), shape)
        half = 2 * channels, height // 2, width // 2
        self.coarser = Scale(steps, half, scales - 1, layers) if scales > 1 else None

    def to_base(self, x):
        u, logdet = self.net.to_base(F.pixel_unshuffle(x, 2))
        if self.coarser:
            done, rest = u.chunk(2, 1)
            rest, more = self.coarser.to_base(rest)
            u, logdet = torch.cat([done, rest], 1), logdet + more
        return F.pixel_shuffle(u, 2), logdet

    def to_data(self, u):
        u = F.pixel_unshuffle(u, 2)
        if self.coarser:
            done, rest = u.chunk(2, 1)
            u = torch.cat([done, self.coarser.to_data(rest)], 1)
        return F.pixel_shuffle(self.net.to_data(u), 2)


class Glow(peers.Peer):
    """Dequantisation and the logit, then the scales."""

    def to_base(self, pixels):
        gain = (1 - 2 * MARGIN) / 256
        x = (pixels + torch.rand_like(pixels)) * gain + MARGIN
        log, log_rest = x.log(), (-x).log1p()
        u, logdet = self.net.to_base(log - log_rest)
        return u, logdet + (math.log(gain) - log - log_rest).flatten(1).sum(1)

    def to_data(self, u):
        return (self.net.to_data(u).sigmoid() - MARGIN) * (256 / (1 - 2 * MARGIN))


_STEPS = {"normflows": _normflows, "FrEIA": _freia}


def installed():
    return [name for name in _STEPS if importlib.util.find_spec(name)]


def build(library, shape, layers):
    """A flow for images of shape (channels, height, width), whose sides divide by 4."""
    if library == "fastflow":
        return peers.randomize(ff.ImageFlow(shape, scales=2, layers=layers, hidden=(WIDTH, WIDTH)))
    return Glow(Scale(_STEPS[library], shape, 2, layers), shape)
