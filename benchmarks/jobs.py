"""What a flow is asked to do. Each job is a function of a model, a batch and a wrapper."""

import torch

from benchmarks import device, peers
from benchmarks.race import eager


def log_prob(model, x, wrap=eager):
    call = torch.no_grad()(wrap(model.log_prob))
    return lambda: call(x)


def sample(model, x, wrap=eager):
    call = wrap(model.sample)
    return lambda: call(len(x))


def step(model, x, wrap=eager):
    """Maximum likelihood with fused Adam."""
    loss = wrap(lambda x: -model.log_prob(x).mean())
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True, capturable=device.CUDA)

    def run():
        loss(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


JOBS = {"log_prob": log_prob, "sample": sample, "step": step}
KINDS = {"affine": "RealNVP", "spline": "SplineFlow"}


def table(library, kind, size, layers):
    """A library's flow and a batch for it, on the device."""
    model = peers.build(library, kind, size.features, size.width, layers)
    return model.to(device.DEVICE), torch.randn(size.rows, size.features, device=device.DEVICE)


def enter_rivals(race, job, kind, size, layers, **ways):
    """Enter the formula and every installed peer, each with a new model for each way to run."""
    rivals = [("formula", "plain", "fastflow")]
    rivals += [(name, "peer", name) for name in peers.installed(kind)]
    for name, group, library in rivals:

        def make(wrap, library=library):
            return job(*table(library, kind, size, layers), wrap)

        race.every_way(name, group, make, **ways)
