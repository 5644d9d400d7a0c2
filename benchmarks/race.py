"""One race: fastflow and its rivals do the same job, taking turns."""

import math
import random
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

import fastflow as ff
from benchmarks import device

GROUPS = {
    "peer": "another library, eager",
    "plain": "the formula, or fastflow without the feature",
    "graphed": "either of those as a CUDA graph",
    "compiled": "either of those under torch.compile",
    "floor": "a copy, or the matrix products alone",
}
NEAR_FLOOR = 1 / 1.15
FEWEST_TURNS, MOST_TURNS = 3, 31


class Figure(NamedTuple):
    name: str
    group: str
    value: float
    wait: float = 0.0
    """The seconds from the start of its set-up to the end of its first call."""


@dataclass
class Result:
    """The outcome of a race. Less is better, so a ratio above 1 is in fastflow's favour.

    Attributes:
        figures: fastflow's, then its rivals'.
        targets: The ratio to reach against the best of a group.
        or_floor: Whether it also suffices to be ahead and within 15% of the floor.
    """

    job: str
    size: str
    unit: str
    figures: list[Figure]
    failures: dict[str, str] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)
    or_floor: bool = False
    samples: int | None = None
    nbytes: int | None = None

    @property
    def ours(self):
        return self.figures[0].value

    @property
    def best(self):
        """Each group's best rival."""
        return {f.group: f for f in sorted(self.figures[1:], key=lambda f: -f.value)}

    @property
    def ratios(self):
        return {group: figure.value / self.ours for group, figure in self.best.items()}

    @property
    def worst(self):
        """The ratio against the best rival of all, or against the floor if there is none."""
        ratios = self.ratios
        floor = ratios.pop("floor", math.inf)
        return min(ratios.values(), default=floor)

    @property
    def misses(self):
        ratios = self.ratios
        excused = self.or_floor and ratios.get("floor", 0) >= NEAR_FLOOR
        return [
            group
            for group, target in self.targets.items()
            if ratios.get(group, math.inf) < (min(target, 1) if excused else target)
        ]


def formula(function):
    """``function`` with fastflow's kernels switched off."""

    def call(*args):
        with ff.use_backend("torch"):
            return function(*args)

    return call


def eager(function):
    return function


class Race:
    """Enter fastflow and its rivals, and finish with `time` or `weigh`.

    A *job* takes a wrapper, such as `eager` or `torch.compile`, applies it to its model, and
    returns a function of no arguments that does the work once.
    """

    def __init__(self, benchmark, plan, compiler, publish):
        self.benchmark, self.plan = benchmark, plan
        self.compiler, self.publish = compiler, publish
        self.runs, self.entries, self.failures = [], [], {}

    def ours(self, run):
        """Enter fastflow. This comes first, and its failure fails the benchmark."""
        self._admit("fastflow", "ours", lambda: run)

    def rival(self, name, group, make):
        """Enter the function that ``make`` returns, or note why it cannot run."""
        try:
            return self._admit(name, group, make)
        except Exception as error:
            message = str(error).strip().partition("\n")[0]
            self.failures[name] = f"{type(error).__name__}: {message}"[:120]

    def compiles(self, group):
        """Whether the plan has this group's rivals compiled."""
        return self.plan.compile == "all" or (self.plan.compile, group) == ("formula", "plain")

    def every_way(self, name, group, job, *, compile, graph=True):
        """Enter a rival eagerly, compiled if the plan and ``compile`` agree, and as graphs."""
        ways = []
        if group == "peer":
            ways.append((name, group, eager))
        elif device.KERNELS:  # elsewhere the eager formula is fastflow itself
            ways.append((name, group, formula))
        if compile and self.compiles(group):
            ways.append((f"{name}, compiled", "compiled", self.compiler))
        for label, kind, wrap in ways:
            run = self.rival(label, kind, lambda wrap=wrap: job(wrap))
            if run and graph and device.KERNELS:
                kind = kind if kind == "compiled" else "graphed"
                self.rival(f"{label}, graph", kind, lambda run=run: device.graphed(run))

    def time(self, job, size, *, per=1, **details):
        """Finish by timing. pytest-benchmark times fastflow, and the rivals run between its rounds.

        Args:
            per: How many times one call of an entrant does the job.
        """
        once = [device.seconds(run) for run in self.runs]
        budget = self.plan.seconds
        calls = [max(1, round(budget / MOST_TURNS / len(once) / seconds)) for seconds in once]
        rounds = min(max(int(2 * budget / sum(once)), FEWEST_TURNS), MOST_TURNS)
        laps = [[] for _ in once[1:]]
        rivals, shuffle = list(range(1, len(once))), random.Random(0).shuffle

        def warm_up(i):
            """Or a quick call would be timed in the caches that the last entrant left."""
            for _ in range(min(calls[i], 3) if once[i] < budget / MOST_TURNS else 0):
                self.runs[i]()

        def take_turns():
            shuffle(rivals)  # an entrant can leave threads spinning, which slow the next one
            for i in rivals:
                warm_up(i)
                laps[i - 1].append(device.seconds(self.runs[i], calls[i]))
            warm_up(0)

        self.benchmark.pedantic(
            self.runs[0],
            teardown=take_turns,
            rounds=rounds if budget else 1,
            iterations=calls[0],
        )
        # A shared machine has a fast and a slow state, and a median would jump between them.
        means = map(statistics.geometric_mean, [self.benchmark.stats["data"], *laps])
        result = self._finish(job, size, "s", [mean / per for mean in means], details)
        self.benchmark.extra_info.update({f.name: f.value for f in result.figures})

    def weigh(self, job, size, **details):
        """Finish by measuring each entrant's peak memory."""
        self._finish(job, size, "B", list(map(device.peak_bytes, self.runs)), details)

    def _admit(self, name, group, make):
        start = device.clock()
        run = make()
        run()
        self.entries.append(Figure(name, group, math.nan, device.clock() - start))
        self.runs.append(run)
        return run

    def _finish(self, job, size, unit, values, details):
        figures = [e._replace(value=value) for e, value in zip(self.entries, values, strict=True)]
        result = Result(job, str(size), unit, figures, self.failures, **details)
        self.publish(result)
        return result
