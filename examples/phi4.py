"""Two-dimensional φ⁴ theory: train a flow on the action, then sample it exactly.

python examples/phi4.py phi4.png
"""

import argparse
import math

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastflow as ff

SHAPE = (1, 8, 8)
MASS_SQUARED, COUPLING = -4.0, 8.0
REFERENCE = {"⟨φ²⟩": (0.14350, 0.00003), "χ": (0.746, 0.002)}
"""Values and errors from 3 million sweeps of a plain Metropolis sampler."""


def log_density(phi: Tensor) -> Tensor:
    """−S, for S = Σₓ m²φ² + λφ⁴ + Σ_μ φ(x)(2φ(x) − φ(x+μ) − φ(x−μ)) on a periodic lattice."""
    action = MASS_SQUARED * phi**2 + COUPLING * phi**4
    for mu in -2, -1:
        action = action + phi * (2 * phi - phi.roll(-1, mu) - phi.roll(1, mu))
    return -action.sum((-3, -2, -1))


class FreeField(nn.Module):
    """A layer of our own: it turns white noise into a free field with a learned mass.

    That supplies the long waves, which 3 × 3 convolutions are slow to learn.
    """

    def __init__(self) -> None:
        super().__init__()
        along_one = 2 - 2 * torch.cos(2 * math.pi * torch.fft.fftfreq(SHAPE[-1]))
        self.register_buffer("laplacian", along_one[:, None] + along_one)
        self.log_mass_squared = nn.Parameter(torch.zeros(()))

    def forward(self, u: Tensor, context: None = None) -> tuple[Tensor, Tensor]:
        return self.filter(u, power=-0.5)

    def inverse(self, phi: Tensor, context: None = None) -> tuple[Tensor, Tensor]:
        return self.filter(phi, power=0.5)

    def filter(self, field: Tensor, power: float) -> tuple[Tensor, Tensor]:
        gain = (self.laplacian + self.log_mass_squared.exp()) ** power
        logdet = gain.log().sum().expand(field.shape[:-3])
        return torch.fft.ifft2(gain * torch.fft.fft2(field)).real, logdet


def observables(phi: Tensor) -> dict[str, np.ndarray]:
    sites = phi.flatten(1).double().cpu().numpy()
    return {"⟨φ²⟩": (sites**2).mean(1), "χ": sites.shape[1] * sites.mean(1) ** 2}


def mean_and_error(series: np.ndarray, blocks: int = 100) -> tuple[float, float]:
    """Blocks much longer than the autocorrelation time have independent means."""
    means = [block.mean() for block in np.array_split(series, blocks)]
    return series.mean(), np.std(means, ddof=1) / math.sqrt(blocks)


def plot(path: str, chain: Tensor, proposals: Tensor) -> None:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    field, *panels = figure.subplots(1, 3, width_ratios=(1, 1.4, 1.4))
    image = field.imshow(chain[-1, 0].cpu().numpy(), cmap="RdBu", vmin=-1, vmax=1)
    figure.colorbar(image, label="φ")
    field.set(title="A configuration", xticks=[], yticks=[])
    exact, raw = observables(chain), observables(proposals)
    lengths = np.linspace(len(chain) / 20, len(chain), 39).astype(int)
    for ax, (name, (value, error)) in zip(panels, REFERENCE.items(), strict=True):
        means, errors = np.transpose([mean_and_error(exact[name][:n]) for n in lengths])
        ax.plot(lengths, means, label="flow with Metropolis")
        ax.fill_between(lengths, means - errors, means + errors, alpha=0.3)
        ax.axhline(raw[name].mean(), color="C1", linestyle="--", label="flow alone")
        ax.axhspan(value - error, value + error, color="black", alpha=0.5, label="reference")
        ax.set(title=name, xlabel="samples")
        ax.locator_params("x", nbins=4)
    panels[0].legend()
    figure.savefig(path, dpi=120)


def main(path: str, steps: int = 1000) -> dict[str, tuple[float, float]]:
    torch.manual_seed(0)
    even = ff.masks.checkerboard(SHAPE)
    nets = {"hidden": (8, 8), "periodic": True}
    transform = ff.Chain(
        FreeField(),
        *[ff.AffineCoupling(keep, **nets) for keep in (even, ~even, even, ~even)],
        *[ff.SplineCoupling(keep, **nets, bins=6, bound=2.0) for keep in (even, ~even)],
    )
    flow = ff.Flow(transform, SHAPE).to("cuda" if torch.cuda.is_available() else "cpu")
    # The target has a single mode, so there is nothing to anneal for.
    history = ff.fit_density(flow, log_density, steps=steps, batch_size=64, lr=1e-2, anneal=False)

    chain, acceptance = ff.metropolis(flow, log_density, max(400 * steps, 2000))
    print(f"effective samples {history.ess:.0%}, acceptance {acceptance:.0%}")
    results = {}
    for name, series in observables(chain).items():
        mean, error = results[name] = mean_and_error(series)
        tau = error**2 * len(series) / series.var() / 2
        reference = "{:.5f} ± {:.5f}".format(*REFERENCE[name])
        print(f"{name} = {mean:.5f} ± {error:.5f}, τ = {tau:.1f}; reference {reference}")
    plot(path, chain, flow.sample(len(chain) // 10))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="phi4.png", help="where to save the plot")
    parser.add_argument("--steps", type=int, default=1000, help="steps; 400 samples for each")
    main(**vars(parser.parse_args()))
