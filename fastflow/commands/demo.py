"""Fit handwritten digits and a known density, and save a picture of both."""

import argparse
import math
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from fastflow import backend
from fastflow.flows.flow import Flow
from fastflow.flows.tabular import RealNVP, SplineFlow
from fastflow.training import History, fit, fit_density

EPOCHS = 60
STEPS = 800
TIMED_ROWS = 50_000
EXTENT = (-3.5, 3.5, -5.0, 5.0)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fastflow demo", description=__doc__)
    parser.add_argument("--output", type=Path, default="demo.png", help="default: %(default)s")
    output = parser.parse_args(argv).output
    if not (find_spec("matplotlib") and find_spec("sklearn")):
        parser.error("the demo needs two more packages: pip install matplotlib scikit-learn")
    if output.suffix not in (".png", ".pdf", ".svg") or not output.parent.is_dir():
        parser.error(f"expected a .png, .pdf or .svg file in a folder that exists; got {output}")

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    kernels = backend.takes_kernels(torch.empty(1, device=device))
    print(f"Device:  {name}\nBackend: {'Triton kernels' if kernels else 'pure-torch formula'}")

    print("\nHandwritten digits (Alpaydin and Kaynak, from scikit-learn), with RealNVP(64)")
    train, test = digits()
    flow = RealNVP(64).to(device)
    history = fit(flow, train, epochs=EPOCHS)
    with torch.no_grad():
        score = flow.log_prob(test.to(device)).mean().item()
    gaussian = gaussian_log_likelihood(train, test)
    print(f"  held-out log-likelihood  {score:7.1f} nats")
    print(f"  full-covariance Gaussian {gaussian:7.1f} nats; the flow gains {score - gaussian:.1f}")
    x = flow.sample(TIMED_ROWS)
    print(f"  log_prob {_throughput(lambda: flow.log_prob(x)):12,.0f} samples/s")
    print(f"  sample   {_throughput(lambda: flow.sample(TIMED_ROWS)):12,.0f} samples/s")

    print("\nTwo arcs, known only by their density, with SplineFlow(2)")
    sampler = SplineFlow(2, layers=4).to(device)
    result = fit_density(sampler, arcs, steps=STEPS, graph=True)
    print(f"  log Z {result.log_z:.4f} ± {result.log_z_error:.4f}; exactly {ARCS_LOG_Z:.4f}")
    print(f"  effective sample size {result.ess:.0%}")

    _draw(output, test, x.cpu(), history, sampler)
    print(f"\nSaved {output}")
    return 0


def digits() -> tuple[Tensor, Tensor]:
    """Pixels from 0 to 16 plus uniform noise: 80% of the rows to fit, and 20% to test."""
    from sklearn.datasets import load_digits

    pixels = torch.from_numpy(load_digits().data)
    rows = (pixels + torch.rand_like(pixels))[torch.randperm(len(pixels), device="cpu")]
    return rows[len(rows) // 5 :], rows[: len(rows) // 5]


def gaussian_log_likelihood(train: Tensor, test: Tensor) -> float:
    gaussian = torch.distributions.MultivariateNormal(train.mean(0), train.T.cov())
    return gaussian.log_prob(test).mean().item()


def arcs(x: Tensor) -> Tensor:
    """Two parabolas that face each other. The upper one has twice the mass of the lower."""
    along, across = x.unbind(-1)
    bend = 2.5 - 0.15 * along.square()
    upper, lower = ((across - centre) / 0.3 for centre in (bend, -bend))
    return torch.logaddexp(math.log(2) - upper**2 / 2, -(lower**2) / 2) - along**2 / 2


ARCS_LOG_Z = math.log(3 * 2 * math.pi * 0.3)


@torch.no_grad()
def _throughput(run: Callable[[], Tensor]) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        run().flatten()[-1].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return TIMED_ROWS / min(seconds)


def _draw(path: Path, real: Tensor, drawn: Tensor, history: History, sampler: Flow) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 7.5), layout="constrained")
    axes = figure.subplot_mosaic("aabbcc;dddeee")
    for key, rows, title in ("a", real, "Held-out digits"), ("b", drawn, "Samples of RealNVP"):
        tiles = torch.nn.functional.pad(rows[:36].view(6, 6, 8, 8), (1, 1, 1, 1))
        sheet = tiles.transpose(1, 2).reshape(60, 60).numpy()
        axes[key].imshow(sheet, cmap="gray_r", vmin=1, vmax=17)
        axes[key].set(title=title, xticks=[], yticks=[])
    history.plot(axes["c"]).set_title("Fitting the digits")

    xs, ys = torch.linspace(*EXTENT[:2], 140), torch.linspace(*EXTENT[2:], 140)
    density = arcs(torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)).exp().numpy()
    axes["d"].imshow(density, extent=EXTENT, origin="lower", aspect="auto", cmap="Blues")
    axes["d"].set_title("A known density")
    along, across = sampler.sample(5000).cpu().numpy().T
    axes["e"].scatter(along, across, s=3, alpha=0.4, linewidths=0)
    axes["e"].set(title="Samples of SplineFlow, fitted to it", xlim=EXTENT[:2], ylim=EXTENT[2:])
    figure.savefig(path, dpi=110)
