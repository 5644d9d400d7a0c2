"""What a fit returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass
class History:
    """The course of a fit. Losses are in nats per sample, and lower is better.

    Attributes:
        loss: The training loss of every step.
        validation: The validation loss after each checked number of steps, starting at 0.
        best_step: The number of steps behind the weights that the flow was left with.
        graph: Whether steps were replayed as a CUDA graph.
    """

    loss: list[float] = field(default_factory=list, repr=False)
    validation: dict[int, float] = field(default_factory=dict, repr=False)
    best_step: int = 0
    graph: bool = False

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the losses with matplotlib, on new axes unless some are given."""
        import matplotlib.pyplot as plt

        if ax is None:
            ax = plt.subplots(layout="constrained")[1]
        ax.plot(np.arange(len(self.loss)) + 1, self.loss, linewidth=0.6, label="training")
        if self.validation:
            ax.plot(*zip(*self.validation.items(), strict=True), label="validation")
        ax.axvline(self.best_step, color="gray", linestyle=":", label="weights kept")
        # The first losses can be orders of magnitude above the part that is worth seeing.
        curves = [np.array(curve) for curve in (self.loss, [*self.validation.values()]) if curve]
        low = min(np.nanmin(curve) for curve in curves)
        high = max(np.nanquantile(curve, 0.9, method="lower") for curve in curves)
        if -np.inf < low < high < np.inf:
            ax.set_ylim(low - 0.05 * (high - low), high + 0.5 * (high - low))
        ax.set(xlabel="step", ylabel="loss (nats per sample)")
        ax.legend()
        return ax


@dataclass(kw_only=True)
class DensityHistory(History):
    """A `History`, with importance-sampling estimates from the fitted flow.

    Attributes:
        log_z: The log of the integral of exp(log_density).
        log_z_error: The standard error of ``log_z``. It cannot see mass far beyond the flow.
        ess: The effective sample size as a share of the flow's own samples: 1 for a perfect fit.
    """

    log_z: float
    log_z_error: float
    ess: float
