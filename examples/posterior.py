"""Infer a posterior from simulations alone, and check it against the one known in closed form.

Eight measurements come from a normal distribution of unknown mean and precision. The flow sees
pairs of parameters and measurements, and never the likelihood. The prior is normal-gamma, so the
true posterior is normal-gamma too.

    python examples/posterior.py [--simulations 30000] [--output posterior.png]
"""

import argparse
import math

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.distributions import Gamma, Normal

import fastflow as ff

MEASUREMENTS = 8
SHAPE, RATE = 3.0, 3.0


def simulate(count):
    """Rows of (mean, precision) from the prior, and their measurements."""
    precision = Gamma(SHAPE, RATE).sample((count, 1))
    mean = torch.randn(count, 1) / precision.sqrt()
    measured = mean + torch.randn(count, MEASUREMENTS) / precision.sqrt()
    return torch.cat([mean, precision], 1), measured


def exact_log_prob(parameters, measured):
    """The posterior's log-density. Without any measurements, it is the prior's."""
    mean, precision = parameters.unbind(-1)
    count, total = measured.shape[-1], measured.sum(-1)
    rate = RATE + (measured.square().sum(-1) - total**2 / (count + 1)) / 2
    given_precision = Normal(total / (count + 1), (precision * (count + 1)).rsqrt())
    return Gamma(SHAPE + count / 2, rate).log_prob(precision) + given_precision.log_prob(mean)


class Summary(nn.Module):
    """An embedding to which the order of the measurements makes no difference."""

    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(1, 32), nn.SiLU())
        self.together = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 8))

    def forward(self, measured):
        return self.together(self.each(measured[..., None]).mean(1))


def draw(flow, parameters, measured, path):
    """Both posteriors for a few sets of measurements, on the same contour levels."""
    figure, axes = plt.subplots(1, len(measured), figsize=(12, 4), layout="constrained")
    for ax, truth, seen in zip(axes, parameters, measured, strict=True):
        samples = flow.sample(2000, seen)
        ranges = (torch.linspace(column.min(), column.max(), 150) for column in samples.T)
        grid = torch.stack(torch.meshgrid(*ranges, indexing="xy"), -1)
        exact, learned = exact_log_prob(grid, seen), flow.log_prob(grid, seen)
        levels = exact.max() - torch.tensor([4.5, 2.0, 0.5])
        ax.scatter(*samples.T, s=3, color="lightgray", label="samples of the flow")
        for values, color, style, label in [
            (exact, "black", "solid", "closed form"),
            (learned, "tab:orange", "dashed", "flow"),
        ]:
            ax.contour(*grid.unbind(-1), values, levels, colors=color, linestyles=style)
            ax.plot([], [], color=color, linestyle=style, label=label)
        ax.plot(*truth, "*", markersize=12, label="true parameters")
        ax.set(xlabel="mean", ylabel="precision")
        ax.locator_params(nbins=5)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--simulations", type=int, default=30_000)
    parser.add_argument("--output", default="posterior.png")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    bounds = [-math.inf, 0.0], math.inf  # the precision is positive
    flow = ff.RealNVP(2, MEASUREMENTS, layers=4, bounds=bounds, embedding=Summary())
    ff.fit(flow, *simulate(arguments.simulations))

    with torch.no_grad():
        parameters, measured = simulate(20_000)
        exact = exact_log_prob(parameters, measured)
        for name, log_prob in [
            ("prior", exact_log_prob(parameters, measured[:, :0])),
            ("flow", flow.log_prob(parameters, measured)),
        ]:
            gap = exact - log_prob
            error = gap.std() / math.sqrt(len(gap))
            print(f"KL from the true posterior to the {name}: {gap.mean():.4f} ± {error:.4f} nats")
        draw(flow, parameters[:3], measured[:3], arguments.output)
    print(f"Saved {arguments.output}")


if __name__ == "__main__":
    main()
