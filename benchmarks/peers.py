"""The same flow in every library: equal depth, conditioners and parameter count.

Each peer gets its quickest settings: a plain MLP with in-place ReLUs instead of its residual
network, no permutation layers, and a bare standard normal instead of its distribution classes.
"""

import functools
import importlib
import importlib.util
import math

import torch
from torch import nn

import fastflow as ff

LAYERS, BINS, BOUND = 8, 8, 5.0


class MLP(nn.Sequential):
    """Two hidden layers."""

    hidden_features = 1  # nflows and its relatives warn without it

    def __init__(self, inputs, outputs, width):
        super().__init__(
            nn.Linear(inputs, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, outputs),
        )

    def forward(self, x, context=None):
        return super().forward(x)


class Peer(nn.Module):
    """A library's bijection, with the `log_prob` and `sample` of a `fastflow.Flow`."""

    def __init__(self, net, shape):
        super().__init__()
        self.net, self.shape = net, shape

    def log_prob(self, x):
        u, logdet = self.to_base(x)
        constant = math.prod(self.shape) * math.log(2 * math.pi) / 2
        return logdet - 0.5 * u.square().flatten(1).sum(1) - constant

    @torch.no_grad()
    def sample(self, rows):
        like = next(self.parameters())
        return self.to_data(torch.randn(rows, *self.shape, dtype=like.dtype, device=like.device))


class Nflows(Peer):
    def to_base(self, x):
        return self.net(x)

    def to_data(self, u):
        return self.net.inverse(u)[0]


class Zuko(Peer):
    def to_base(self, x):
        return self.net().call_and_ladj(x)

    def to_data(self, u):
        return self.net().inv(u)


class Normflows(Peer):
    def to_base(self, x):
        return self.net.inverse_and_log_det(x)

    def to_data(self, u):
        return self.net(u)


class Freia(Peer):
    def to_base(self, x):
        return self.net(x)

    def to_data(self, u):
        return self.net(u, rev=True, jac=False)[0]


def randomize(flow):
    """Give our conditioners torch's default weights, as the peers' have, and not the identity."""
    for module in flow.modules():
        for kind in nn.Linear, nn.Conv2d:
            if isinstance(module, kind):
                kind.reset_parameters(module)
    return flow


def _masks(features, layers):
    return [torch.arange(features) % 2 == i % 2 for i in range(layers)]


def _spline_options():
    return {"num_bins": BINS, "tails": "linear", "tail_bound": BOUND}


def _fastflow(kind, features, width, layers):
    make = ff.RealNVP if kind == "affine" else functools.partial(ff.SplineFlow, bins=BINS)
    flow = make(features, layers=layers, hidden=(width, width))
    return randomize(flow)


def _nflows(kind, features, width, layers, package="nflows"):
    transforms = importlib.import_module(f"{package}.transforms")
    make = transforms.AffineCouplingTransform
    if kind == "spline":
        make = transforms.PiecewiseRationalQuadraticCouplingTransform
        make = functools.partial(make, **_spline_options())
    steps = [make(mask, functools.partial(MLP, width=width)) for mask in _masks(features, layers)]
    return Nflows(transforms.CompositeTransform(steps), (features,))


def _zuko(kind, features, width, layers):
    import zuko

    options = {}
    if kind == "spline":
        options["univariate"] = zuko.transforms.MonotonicRQSTransform
        options["shapes"] = [(BINS,), (BINS,), (BINS - 1,)]
    relu = functools.partial(nn.ReLU, inplace=True)
    flow = zuko.flows.NICE(
        features, transforms=layers, hidden_features=(width, width), activation=relu, **options
    )
    return Zuko(flow.transform, (features,))


def _normflows(kind, features, width, layers):
    import normflows as nf

    if kind == "spline":
        # Its public wrapper fixes the conditioner, and adds splines on the kept half.
        make = nf.flows.neural_spline.coupling.PiecewiseRationalQuadraticCoupling
        net = functools.partial(MLP, width=width)
        masks = _masks(features, layers)
        steps = [nf.flows.Reverse(make(mask, net, **_spline_options())) for mask in masks]
    else:
        large, small = (features + 1) // 2, features // 2
        sides = [(large, small, "channel"), (small, large, "channel_inv")] * layers
        steps = [
            nf.flows.AffineCouplingBlock(MLP(kept, 2 * moved, width), split_mode=mode)
            for kept, moved, mode in sides[:layers]
        ]
    return Normflows(nf.NormalizingFlow(None, steps), (features,))


def _freia(kind, features, width, layers):
    from FrEIA import framework, modules

    net = framework.SequenceINN(features)
    pairs, singles = divmod(layers, 2)  # a GLOW block holds two couplings
    for block in [modules.GLOWCouplingBlock] * pairs + [modules.AffineCouplingOneSided] * singles:
        net.append(
            block,
            subnet_constructor=functools.partial(MLP, width=width),
            clamp_activation=torch.tanh,
            split_len=(features + 1) // 2,
        )
    return Freia(net, (features,))


_BUILDERS = {
    "fastflow": _fastflow,
    "nflows": _nflows,
    "glasflow": functools.partial(_nflows, package="glasflow.nflows"),
    "zuko": _zuko,
    "normflows": _normflows,
    "FrEIA": _freia,
}
PEERS = {
    "affine": ("nflows", "glasflow", "zuko", "normflows", "FrEIA"),
    "spline": ("nflows", "glasflow", "zuko", "normflows"),
}


def installed(kind):
    """The peers that are installed and have this kind of coupling."""
    return [name for name in PEERS[kind] if importlib.util.find_spec(name)]


def build(library, kind, features, width, layers=LAYERS):
    """A module with ``log_prob(x)`` and ``sample(rows)``, and random weights.

    Args:
        library: "fastflow", or one of `installed`.
        kind: "affine" or "spline".
        layers: The number of couplings.
    """
    return _BUILDERS[library](kind, features, width, layers)
