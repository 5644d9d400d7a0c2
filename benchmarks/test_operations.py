"""The two operations against hand-written formulas, the peers' splines, and a copy."""

import functools
import importlib
from typing import NamedTuple

import pytest
import torch

import fastflow as ff
from benchmarks import device, peers
from benchmarks.device import DEVICE
from benchmarks.race import eager, formula

PASSES = ["forward", "inverse", "forward+backward", "inverse+backward"]


def plain_affine(x, log_scale, shift, *, keep, inverse):
    """What one writes without a library."""
    log_scale = torch.where(keep, 0, -log_scale if inverse else log_scale)
    y = (x - shift) * log_scale.exp() if inverse else torch.addcmul(shift, x, log_scale.exp())
    return torch.where(keep, x, y), log_scale.flatten(1).sum(1)


def nflows_spline(*inputs, inverse):
    splines = importlib.import_module("nflows.transforms.splines")
    y, log_slope = splines.unconstrained_rational_quadratic_spline(
        *inputs, inverse=inverse, tail_bound=peers.BOUND
    )
    return y, log_slope.flatten(1).sum(1)


def zuko_spline(x, *parameters, inverse):
    spline = importlib.import_module("zuko").transforms.MonotonicRQSTransform(*parameters)
    y, log_slope = (spline.inv if inverse else spline).call_and_ladj(x)
    return y, log_slope.flatten(1).sum(1)


class Work(NamedTuple):
    """Random inputs of an operation, in enough copies that a GPU reads none from its cache."""

    sets: list[tuple[list[torch.Tensor], list[torch.Tensor]]]
    """Pairs of inputs and, for a backward pass, incoming gradients."""
    nbytes: int
    replay: bool
    """Whether the calls are replayed as a graph, so that Python's time doesn't count."""

    @classmethod
    def make(cls, shapes, way, unread=0):
        """Count each tensor once for each pass that must read or write it."""
        backward = "backward" in way
        x, *parameters = (torch.Size(shape).numel() for shape in shapes)
        rows = shapes[0][0]
        moved = 2 * x + sum(parameters) + rows
        if backward:
            moved += 3 * x + 2 * sum(parameters) + rows - unread
        replay = device.KERNELS and not device.fits_cache(4 * moved)
        draw = functools.partial(torch.randn, device=DEVICE)
        sets = [
            (
                [draw(shape, requires_grad=backward) for shape in shapes],
                [draw(shapes[0]), draw(rows)] if backward else [],
            )
            for _ in range(device.copies_past_cache(4 * moved) if replay else 1)
        ]
        return cls(sets, 4 * moved, replay)

    def job(self, operation, wrap=eager):
        operation = wrap(operation)

        def run():
            results = []  # held, so that the outputs rotate too
            for inputs, incoming in self.sets:
                results.append(outputs := operation(*inputs))
                if incoming:
                    results[-1] = torch.autograd.grad(outputs, inputs, incoming)

        return self.timed(run)

    def copy(self, move):
        """Read half of the bytes and write the other half."""
        pairs = [torch.randn(2, self.nbytes // 32 * 4, device=DEVICE).unbind() for _ in self.sets]
        return self.timed(lambda: [move(target, source) for target, source in pairs])

    def timed(self, run):
        return device.graphed(run) if self.replay else run


def finish(race, job, shape, work, plain, targets):
    first = shape in (race.plan.affine_shape[0], race.plan.spline_shape[0])
    if race.compiles("plain") and (first or work.replay):
        race.rival("formula, compiled", "compiled", lambda: work.job(plain, race.compiler))
    race.rival("copy", "floor", lambda: work.copy(torch.Tensor.copy_))
    # In a graph, a plain copy may go to the GPU's copy engine, which can be the slower way.
    race.rival("negation", "floor", lambda: work.copy(lambda out, x: torch.neg(x, out=out)))
    if not work.replay:
        targets = {"peer": 1, "plain": 1} if device.KERNELS else {"peer": 1}
    details = {"samples": shape[0], "nbytes": work.nbytes, "targets": targets}
    race.time(job, shape, per=len(work.sets), **details)


@pytest.mark.parametrize("way", PASSES)
def test_affine_operation(race, affine_shape, way):
    shape, inverse = affine_shape, "inverse" in way
    keep = ff.masks.alternating(shape[1]) if len(shape) == 2 else ff.masks.checkerboard(shape[1:])
    options = {"keep": keep.to(DEVICE), "inverse": inverse}
    ours = functools.partial(ff.functional.affine_coupling, event_ndim=len(shape) - 1, **options)
    plain = functools.partial(plain_affine, **options)
    # Kept and changed elements share memory sectors, so parameters count in full. Only the
    # gradient of the inverse depends on the shift.
    work = Work.make([shape] * 3, way, unread=0 if inverse else shape.elements)
    race.ours(work.job(ours))
    race.rival("formula", "plain", lambda: work.job(plain))
    targets = {"plain": 3, "compiled": 1, "floor": 0.9}
    finish(race, f"affine_coupling {way}", shape, work, plain, targets)


@pytest.mark.parametrize("way", PASSES)
def test_spline_operation(race, spline_shape, way):
    shape, inverse, bins = spline_shape, "inverse" in way, peers.BINS
    ours = functools.partial(
        ff.functional.spline_coupling, inverse=inverse, event_ndim=len(shape) - 1
    )
    work = Work.make([shape, (*shape, bins), (*shape, bins), (*shape, bins - 1)], way)
    race.ours(work.job(ours))
    if device.KERNELS:
        race.rival("formula", "plain", lambda: work.job(ours, formula))
    for name, spline in ("nflows", nflows_spline), ("zuko", zuko_spline):
        if name in peers.installed("spline"):
            theirs = functools.partial(spline, inverse=inverse)
            # Their host syncs rule out a graph.
            race.rival(name, "peer", functools.partial(work._replace(replay=False).job, theirs))
    targets = {"peer": 10, "compiled": 2, "floor": 0.7}
    finish(race, f"spline_coupling {way}", shape, work, ours, targets)
