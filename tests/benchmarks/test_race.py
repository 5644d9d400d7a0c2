from types import SimpleNamespace

import pytest
import torch

import fastflow as ff
from benchmarks import device, floor, peers, report
from benchmarks import test_operations as operations
from benchmarks.plans import PLANS, Size
from benchmarks.race import Figure, Race, Result


def result(job="job", targets=None, or_floor=False, **rivals):
    figures = [Figure("fastflow", "ours", 1.0)]
    figures += [
        Figure(f"{g}{i}", g, v) for g, values in rivals.items() for i, v in enumerate(values)
    ]
    return Result(job, "size", "s", figures, targets=targets or {}, or_floor=or_floor)


@pytest.mark.parametrize(
    ("peer", "floors", "or_floor", "missed"),
    [
        ([2.1, 9], [0.1], False, False),
        ([9, 1.9], [0.1], True, True),
        ([1.9], [0.9], True, False),
        ([1.9], [0.9], False, True),
        ([1.9], [0.9, 0.8], True, True),
        ([0.99], [0.9], True, True),
    ],
)
def test_a_target_is_judged_against_the_best(peer, floors, or_floor, missed):
    judged = result(targets={"peer": 2}, or_floor=or_floor, peer=peer, floor=floors)
    assert judged.misses == ["peer"] * missed


def test_the_table_is_worst_first_and_claims_only_what_was_raced():
    table = report.summary(
        [
            result("wins", {"peer": 2, "compiled": 3}, peer=[3], floor=[0.1]),
            result("loses", {"peer": 2}, peer=[4], compiled=[0.5]),
        ]
    )
    loses, wins = table.splitlines()[-2:]
    assert "loses" in loses and "0.50×" in loses
    assert wins.split("|")[-2].strip() == "met: peer 2"


def test_rivals_take_turns_and_a_broken_one_is_reported():
    log, results = [], []

    def pedantic(run, teardown, rounds, iterations):
        for _ in range(2):
            run(), teardown()

    benchmark = SimpleNamespace(pedantic=pedantic, stats={"data": [1.0]}, extra_info={})
    race = Race(benchmark, PLANS["tiny"], None, results.append)
    race.ours(lambda: log.append("ours"))
    race.rival("a", "peer", lambda: lambda: log.append("a"))
    race.rival("b, compiled", "compiled", lambda: lambda: 1 / 0)
    race.time("job", "size")
    assert log == ["ours", "a"] * 4
    assert [figure.name for figure in results[0].figures] == ["fastflow", "a"]
    assert "b, compiled failed (ZeroDivisionError" in report.summary(results)


def test_peak_memory_counts_only_what_is_held_at_once():
    def run():
        for _ in range(3):
            held = [torch.empty(2**18, device=device.DEVICE) for _ in range(2)]
            del held

    assert device.peak_bytes(run) == 2 * 4 * 2**18


@pytest.mark.parametrize("kind", ["affine", "spline"])
@pytest.mark.parametrize("backward", [False, True])
def test_the_floor_multiplies_by_every_weight(monkeypatch, kind, backward):
    work = []
    monkeypatch.setattr(floor, "_fastest_route", lambda *sizes: ())
    monkeypatch.setattr(floor, "_product", lambda m, k, n: lambda: work.append(m * k * n))
    floor.products(kind, Size(5, 12, 10), 8, backward, blocks=2)()
    flow = peers.build("fastflow", kind, 5, 12)
    weights = sum(p.numel() for p in flow.parameters() if p.ndim == 2)
    assert sum(work) == 10 * weights * (3 if backward else 1)


@pytest.mark.parametrize("inverse", [False, True])
def test_the_plain_formula_does_the_same_job(inverse):
    inputs, keep = torch.randn(3, 4, 6).unbind(), torch.arange(6) % 2 == 0
    ours = ff.functional.affine_coupling(*inputs, keep, inverse=inverse)
    torch.testing.assert_close(operations.plain_affine(*inputs, keep=keep, inverse=inverse), ours)
