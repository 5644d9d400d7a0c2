"""Noise that keeps a new flow from learning a small table by heart before it learns its shape."""

import math

import torch
from torch import Tensor

from fastflow import shapes
from fastflow.training.scaling import Scaling

BLURRED_ROWS = 1000
"""Tables with fewer training rows than this are blurred."""
BLURRED_STEPS = 400
"""The noise fades over this many steps, or over a quarter of a shorter fit."""


class Blur:
    """Blends rows with a Gaussian of their own mean and covariance, inside any bounds.

    At first they are all Gaussian, which is a smooth problem with data without end. The noise then
    fades to nothing, and validation picks the best point on the way.

    Args:
        x, weights: The training rows, in the flow's dtype and on its device, and their weights.
        steps: The steps over which the noise fades.
    """

    def __init__(self, scaling: Scaling, x: Tensor, weights: Tensor, steps: int) -> None:
        self.scaling, self.steps = scaling, steps
        values, shares = scaling.unbounded(x).cpu().double(), weights / weights.sum()
        mean = shares @ values
        # A root of the covariance that also exists with fewer rows than columns.
        self.root = torch.linalg.qr((values - mean) * shares.sqrt()[:, None], mode="r").R
        self.mean = mean.to(x.device, shapes.wide(x.dtype))

    def __call__(self, x: Tensor, done: int, generator: torch.Generator) -> Tensor:
        """A batch for the step that follows ``done`` others."""
        if done >= self.steps:
            return x
        level, root, bounds = 1 - done / self.steps, self.root, self.scaling.bounds
        noise = root.new_empty((len(x), len(root))).normal_(0, level, generator=generator)
        noise = (noise @ root).to(self.mean, non_blocking=x.is_cuda)
        kept = math.sqrt(1 - level**2) * (self.scaling.unbounded(x) - self.mean)
        blend = (self.mean + kept + noise).to(x.dtype)
        return blend if bounds is None else bounds(blend)[0]
