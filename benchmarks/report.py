"""The results as text, as Markdown tables and as a plot."""

import importlib.metadata
import platform

import cpuinfo
import torch

from benchmarks import device
from benchmarks.race import GROUPS

_PACKAGES = ["torch", "triton", "nflows", "glasflow", "zuko", "normflows", "FrEIA"]
_PREFIXES = {-2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T"}


def machine():
    """The hardware and the versions."""
    hardware = f"{cpuinfo.get_cpu_info().get('brand_raw')}, {torch.get_num_threads()} threads"
    if device.CUDA:
        hardware = f"{torch.cuda.get_device_name()}; {hardware}"
    elif device.KERNELS:
        hardware = f"Triton's interpreter, whose figures mean nothing; {hardware}"
    found = [d for name in _PACKAGES for d in [*importlib.metadata.distributions(name=name)][:1]]
    versions = ", ".join(f"{d.name} {d.version}" for d in found)
    return f"{hardware}. Python {platform.python_version()}, {versions}."


def quantity(value, unit=""):
    """Three digits and an SI prefix."""
    power = max((p for p in _PREFIXES if value >= 0.9995 * 1000.0**p), default=-2)
    return f"{value / 1000.0**power:.3g} {_PREFIXES[power]}{unit}".strip()


def _ratio(group, value):
    return f"{value:.0%}" if group == "floor" else f"{value:.2f}×"


def _rates(result, value):
    return {
        "samples/s": quantity(result.samples / value) if result.samples else "",
        "GB/s": f"{result.nbytes / value / 1e9:.1f}" if result.nbytes else "",
    }


def _verdict(result):
    def listed(groups):
        return ", ".join(
            f"{g} {result.targets[g]:{'.0%' if g == 'floor' else 'g'}}" for g in groups
        )

    raced = [group for group in result.targets if group in result.ratios]
    if result.misses:
        return f"**missed**: {listed(result.misses)}"
    return f"met: {listed(raced)}" if raced else ""


def _table(rows):
    """Aligned Markdown, without the columns that no row fills."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    widths = [max(len(name), *(len(row[name]) for row in rows)) for name in names]
    lines = [names, ["-" * w for w in widths], *([row[n] for n in names] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def details(result):
    """Every entrant of one race."""
    rows = [
        {
            "entrant": figure.name,
            "time" if result.unit == "s" else "peak": quantity(figure.value, result.unit),
            **_rates(result, figure.value),
            "÷ fastflow": f"{figure.value / result.ours:.2f}",
            "wait": quantity(figure.wait, "s") if figure.name.endswith("compiled") else "",
        }
        for figure in result.figures
    ]
    failures = [f"\n- {name} failed: {why}" for name, why in result.failures.items()]
    return f"### {result.job}, {result.size}\n\n{_table(rows)}\n{''.join(failures)}\n"


def summary(results):
    """One row a race, worst first: the times, then the memory, then the rivals that failed."""
    parts = [machine()]
    for unit, title in ("s", "time"), ("B", "peak memory"):
        chosen = sorted((r for r in results if r.unit == unit), key=lambda r: r.worst)
        if chosen:
            parts.append(_table([_row(result, title) for result in chosen]))
    failures = [
        f"- {r.job}, {r.size}: {name} failed ({why})"
        for r in results
        for name, why in r.failures.items()
    ]
    return "\n\n".join([*parts, "\n".join(failures)]).strip() + "\n"


def _row(result, title):
    row = {"job": result.job, "size": result.size, title: quantity(result.ours, result.unit)}
    row |= _rates(result, result.ours) | dict.fromkeys(GROUPS, "")
    for group, ratio in result.ratios.items():
        name = result.best[group].name.partition(",")[0]
        row[group] = _ratio(group, ratio) + (f" {name}" if group == "peer" else "")
    return row | {"target": _verdict(result)}


def plot(results, path):
    """A line for each job, worst first, with a mark for each size and kind of rival."""
    from matplotlib.figure import Figure

    raced = sorted((r for r in results if r.ratios), key=lambda r: r.worst)
    jobs = list(dict.fromkeys(result.job for result in raced))
    figure = Figure(figsize=(9, 1.6 + 0.2 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for i, (group, meaning) in enumerate(GROUPS.items()):
        points = [(r.ratios[group], jobs.index(r.job)) for r in raced if group in r.ratios]
        if points:
            style = {"marker": "osD^|"[i], "color": f"C{i}", "alpha": 0.7, "label": meaning}
            axes.scatter(*zip(*points, strict=True), **style)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}×")
    axes.set_xlabel("the best rival's time or memory ÷ fastflow's: right of 1×, fastflow wins")
    axes.set_yticks(range(len(jobs)), jobs, fontsize=8)
    axes.set_ylim(len(jobs), -1)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
