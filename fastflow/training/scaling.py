"""Finding the standardisation in a flow, and telling whether it may still be set."""

import torch
from torch import Tensor

from fastflow.flows.conditioned import Conditioned
from fastflow.flows.flow import Flow
from fastflow.layers.bounds import Bounds
from fastflow.layers.chain import Chain
from fastflow.layers.standardize import Standardize
from fastflow.training import ranks


class Scaling:
    """The ends of a flow whose chain finishes as a ready-made one's does. Any may be None."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        chain = flow.transform
        self.inner = list(chain) if isinstance(chain, Chain) else [chain]
        self.bounds: Bounds | None = None
        self.data: Standardize | None = None
        if isinstance(self.inner[-1], Bounds):
            self.bounds = self.inner[-1]
            self.inner.pop()
        if self.inner and isinstance(self.inner[-1], Standardize):
            self.data = self.inner[-1]
        self.context = chain.context_scaling if isinstance(chain, Conditioned) else None

    def unbounded(self, x: Tensor) -> Tensor:
        """The data as the standardisation sees it."""
        return x if self.bounds is None else self.bounds.inverse(x.to(self.flow.anchor))[0]

    @torch.no_grad()
    def is_unset(self, context: Tensor | None) -> bool:
        """Whether there is a standardisation, and all up to the bounds is still the identity."""
        if self.data is None or not all(s.is_identity() for s in (self.data, self.context) if s):
            return False
        flow = self.flow.eval()
        if context is not None:
            context = context[:1].expand(64, *context.shape[1:])
            if isinstance(flow.transform, Conditioned):
                context = flow.transform.encode(context)
        with ranks.seeded(0, flow.anchor.device):
            u = flow.anchor.new_empty((64, *flow.shape)).normal_()
        x, _ = Chain(*self.inner)(u, context)
        # A new spline is the identity only up to rounding.
        tolerance = max(1e-4, torch.finfo(u.dtype).eps * 8)
        return ranks.from_first(bool((x - u).abs().max() < tolerance))
