"""The two objectives, and the one loop that both use."""

from fastflow.training.density import fit_density
from fastflow.training.history import DensityHistory, History
from fastflow.training.likelihood import fit

__all__ = ["DensityHistory", "History", "fit", "fit_density"]
