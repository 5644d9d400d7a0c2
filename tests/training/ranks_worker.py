"""Fits that test_ranks.py runs both in one process and under torchrun."""

import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

import fastflow as ff

SMALL = {"layers": 2, "hidden": (8,)}


def run(rank, size):
    """Each case's final state and history. Only rank 0's seed is that of the lone process."""
    torch.manual_seed(0)
    context = torch.randn(101, 1, dtype=torch.float64)
    x = (torch.randn(101, 3).cumsum(1) + context) * 100
    weights, images = torch.rand(101), torch.randint(17, (33, 1, 4, 4))
    results = {}

    def case(name, build, train, *args, **kwargs):
        torch.manual_seed(1 + rank)
        flow = build().double()
        history = train(flow, *args, progress=False, **kwargs)
        results[name] = {"state": flow.state_dict(), **vars(history)}

    def conditional():
        return ff.RealNVP(3, 1, **SMALL)

    def normalised():
        keep = torch.randperm(3) == 0  # differs between the ranks
        return ff.Flow(ff.Chain(ff.AffineCoupling(keep, hidden=(8,)), ff.ActNorm(3)), 3)

    def gaussian(points):
        results.setdefault("noise", []).append(points[0, 0].item())
        return -(points - 1).square().sum(1)

    case("table", conditional, ff.fit, x, context, weights=weights, batch_size=31, lr=0.02)
    case("blurred", lambda: ff.RealNVP(3, **SMALL), ff.fit, x, epochs=20, batch_size=31)
    case("actnorm", normalised, ff.fit, x, epochs=2, batch_size=21, validation=0)
    case("image", lambda: ff.ImageFlow((1, 4, 4), levels=17, **SMALL), ff.fit, images, epochs=2)
    case("density", lambda: ff.RealNVP(2, **SMALL), ff.fit_density, gaussian, steps=200, lr=0.03)
    shard = x[:70] if rank == 0 else x[70:]
    loaders = {
        "shards": DataLoader(x if size == 1 else shard, 8),
        "sampler": DataLoader(x[:100], 8, sampler=DistributedSampler(x[:100], size, rank)),
    }
    for name, loader in loaders.items():
        case(name, lambda: ff.RealNVP(3, **SMALL), ff.fit, loader, epochs=2)
    try:
        case("different", lambda: ff.RealNVP(3, **SMALL), ff.fit, x + rank, epochs=1)
    except ValueError as error:
        results["different"] = str(error)
    return results


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    torch.save(run(rank, int(os.environ["WORLD_SIZE"])), Path(sys.argv[1]) / f"{rank}.pt")
