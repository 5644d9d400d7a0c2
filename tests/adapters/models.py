"""A small model for every covered layer, behind one interface."""

import importlib
from functools import partial

import pytest
import torch
from torch import nn

from tests.helpers import randomize

ROWS = 6


class Model(nn.Module):
    """``model(x, context, inverse)`` runs another library's flow, and returns (output, logdet)."""

    def __init__(self, flow, event, context=None, unit=False):
        super().__init__()
        self.flow, self.event, self.context, self.unit = flow, event, context, unit

    def inputs(self, rows=ROWS):
        dtype = next(self.parameters()).dtype
        x = torch.rand(rows, *self.event) if self.unit else 2 * torch.randn(rows, *self.event)
        return x.to(dtype), self.context and torch.randn(rows, *self.context, dtype=dtype)


class Nflows(Model):
    def forward(self, x, context, inverse=False):
        return self.flow.inverse(x, context) if inverse else self.flow(x, context)


class Normflows(Model):
    def forward(self, x, context, inverse=False):
        arguments = (x,) if context is None else (x, context)
        return self.flow.inverse(*arguments) if inverse else self.flow(*arguments)


class Zuko(Model):
    def forward(self, x, context, inverse=False):
        transform = self.flow.transform(context)
        return (transform.inv if inverse else transform).call_and_ladj(x)


class Freia(Model):
    def forward(self, x, context, inverse=False):
        return self.flow(x, c=[context], rev=inverse)


def library(name):
    pytest.importorskip(name.partition(".")[0])
    return importlib.import_module(name)


def dense(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def conv(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, outputs, 1))


def nflows_coupling(package, name, image=False, mask=(1, 0, 0, 1, 1), **options):
    nets = library(f"{package.removesuffix('.own').replace('glasflow', 'glasflow.nflows')}.nn.nets")
    where = {
        "glasflow": "glasflow.nflows.transforms",
        "glasflow.own": "glasflow.transforms.coupling",
    }
    kind = getattr(library(where.get(package, "nflows.transforms")), name)
    if image:
        net = partial(nets.ConvResidualNet, hidden_channels=4, num_blocks=1, activation=torch.tanh)
    else:
        net = partial(nets.ResidualNet, hidden_features=8, context_features=2, num_blocks=1)
    unit = "Piecewise" in name and "tails" not in options
    event, context = ((len(mask), 2, 3), None) if image else ((len(mask),), (2,))
    return Nflows(kind(mask, net, **options), event, context, unit)


def nflows_autoregressive(package, name, **options):
    kind = getattr(library(f"{package}.transforms"), name)
    unit = "Piecewise" in name and "tails" not in options
    return Nflows(kind(3, 8, context_features=2, num_blocks=1, **options), (3,), (2,), unit)


def zuko(name, univariate=None, shapes=None, context=2, **options):
    if univariate:
        kind, keywords = univariate
        options.update(univariate=partial(getattr(library("zuko.transforms"), kind), **keywords))
        options.update(shapes=shapes)
    flow = getattr(library("zuko.flows"), name)(
        3, context, transforms=2, hidden_features=[8], **options
    )
    return Zuko(flow, (3,), (context,) if context else None)


def normflows_block(image=False, scale=True, **options):
    net = (conv if image else dense)(2, 4 if scale else 2)
    block = library("normflows.flows").AffineCouplingBlock(net, scale, **options)
    return Normflows(block, (4, 2, 3) if image else (4,))


def normflows_masked(image=False, scale=True, mask=(1, 0, 0)):
    b = torch.tensor([[[1, 0, 1], [0, 1, 0]]] if image else mask)
    net = partial(conv if image else dense, 3, 3)
    flow = library("normflows.flows").MaskedAffineFlow(b, net(), net() if scale else None)
    return Normflows(flow, (3, 2, 3) if image else (3,))


def normflows_other(name, *arguments, context=(2,), **options):
    return Normflows(
        getattr(library("normflows.flows"), name)(3, *arguments, **options), (3,), context
    )


def freia(name, image=False, **options):
    event, context = ((5, 2, 3), (2, 2, 3)) if image else ((5,), (2,))
    flow = library("FrEIA.framework").SequenceINN(*event)
    block = getattr(library("FrEIA.modules"), name)
    flow.append(block, 0, context, subnet_constructor=conv if image else dense, **options)
    return Freia(flow, event, context)


def own_scale(raw):
    return 1.5 + torch.sin(raw)


AFFINE, ADDITIVE = "AffineCouplingTransform", "AdditiveCouplingTransform"
SPLINE = "PiecewiseRationalQuadraticCouplingTransform"
MAF = "MaskedAffineAutoregressiveTransform"
MAF_SPLINE = "MaskedPiecewiseRationalQuadraticAutoregressiveTransform"
TAILS = {"tails": "linear", "tail_bound": 3, "num_bins": 4}
MINIMA = {"min_bin_width": 0.02, "min_bin_height": 0.05, "min_derivative": 0.1}
RQS = ("MonotonicRQSTransform", {"bound": 3.0, "slope": 0.01}), [(4,), (4,), (3,)]

COVERED = {
    "glasflow-general": partial(nflows_coupling, "glasflow.own", AFFINE),
    "glasflow-log": partial(nflows_coupling, "glasflow.own", AFFINE, scale_activation="log2.5"),
    "glasflow-callable": partial(nflows_coupling, "glasflow", AFFINE, scale_activation=own_scale),
    "zuko-affine": partial(zuko, "RealNVP"),
    "zuko-affine-alone": partial(zuko, "RealNVP", context=0),
    "zuko-additive": partial(zuko, "NICE", ("AdditiveTransform", {}), [()]),
    "zuko-spline": partial(zuko, "NICE", *RQS),
    "zuko-maf": partial(zuko, "MAF"),
    "zuko-maf-slope": partial(zuko, "MAF", ("MonotonicAffineTransform", {"slope": 0.1}), [(), ()]),
    "zuko-nsf": partial(zuko, "NSF", bins=4, passes=2),
    "normflows-affine": normflows_block,
    "normflows-sigmoid": partial(normflows_block, image=True, scale_map="sigmoid"),
    "normflows-sigmoid-inv": partial(normflows_block, scale_map="sigmoid_inv"),
    "normflows-additive": partial(normflows_block, scale=False),
    "normflows-masked": normflows_masked,
    "normflows-masked-image": partial(normflows_masked, image=True),
    "normflows-masked-soft": partial(normflows_masked, mask=(1, 0.25, 0)),
    "normflows-masked-additive": partial(normflows_masked, scale=False),
    "normflows-spline": partial(normflows_other, "CoupledRationalQuadraticSpline", 1, 8, 2, 4),
    "normflows-maf": partial(normflows_other, "MaskedAffineAutoregressive", 8, 2),
    "normflows-nsf": partial(normflows_other, "AutoregressiveRationalQuadraticSpline", 1, 8, 2, 4),
    "freia-glow": partial(freia, "GLOWCouplingBlock"),
    "freia-glow-image": partial(freia, "GLOWCouplingBlock", True, clamp_activation="TANH"),
    "freia-glow-callable": partial(freia, "GLOWCouplingBlock", clamp_activation=nn.Softsign()),
    "freia-rnvp": partial(freia, "RNVPCouplingBlock", clamp=1.5, clamp_activation="SIGMOID"),
    "freia-rnvp-image": partial(freia, "RNVPCouplingBlock", True, split_len=1),
    "freia-all-in-one": partial(freia, "AllInOneBlock", permute_soft=True),
    "freia-all-in-one-image": partial(freia, "AllInOneBlock", True, affine_clamping=1.2),
}
for short, package in [("nflows", "nflows"), ("glasflow", "glasflow.nflows")]:
    coupling = partial(nflows_coupling, short)
    autoregressive = partial(nflows_autoregressive, package)
    COVERED |= {
        f"{short}-affine": partial(coupling, AFFINE),
        f"{short}-affine-image": partial(coupling, AFFINE, image=True),
        f"{short}-additive": partial(coupling, ADDITIVE),
        f"{short}-spline": partial(coupling, SPLINE, **TAILS),
        f"{short}-spline-image": partial(coupling, SPLINE, image=True, **TAILS, **MINIMA),
        f"{short}-spline-unit": partial(coupling, SPLINE, num_bins=3),
        f"{short}-spline-both": partial(
            coupling, SPLINE, apply_unconditional_transform=True, **TAILS
        ),
        f"{short}-maf": partial(autoregressive, MAF),
        f"{short}-nsf": partial(autoregressive, MAF_SPLINE, **TAILS),
        f"{short}-nsf-unit": partial(autoregressive, MAF_SPLINE, num_bins=3),
    }


def build(name, **options):
    """A covered model in float64, with weights far from their initial values."""
    model = COVERED[name](**options).double()
    frozen = {key: p.clone() for key, p in model.named_parameters() if not p.requires_grad}
    randomize(model).load_state_dict(frozen, strict=False)
    return model


def results(model, x, context):
    """Outputs and logdets in both directions, and the gradients of every input and weight."""
    x, context = (None if t is None else t.detach().requires_grad_() for t in (x, context))
    leaves = [t for t in (x, context, *model.parameters()) if t is not None and t.requires_grad]
    found = []
    for inverse in (False, True):
        y, logdet = model(x, context, inverse)
        loss = y.sin().sum() + logdet.cos().sum()
        found += [y, logdet, *torch.autograd.grad(loss, leaves, materialize_grads=True)]
    return found


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)
