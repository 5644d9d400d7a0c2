"""Finding the standardisation in a flow, and telling whether it may still be set."""

import torch
from torch import Tensor

from fastflow.flows.conditioned import Conditioned
from fastflow.flows.flow import Flow
from fastflow.layers.bounds import Bounds
from fastflow.layers.chain import Chain
from fastflow.layers.standardize import Standardize
from fastflow.training import ranks

PROBES = 16


class Scaling:
    """The ends of a flow whose chain finishes as a ready-made one's does.

    Attributes:
        bounds, data, context: Its `Bounds`, and the `Standardize` of either input, or None.
        inner: Its layers up to the bounds.
    """

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        chain = flow.transform
        layers = list(chain) if isinstance(chain, Chain) else [chain]
        last = layers[-1]
        self.bounds = last if isinstance(last, Bounds) else None
        self.inner = layers if self.bounds is None else layers[:-1]
        self.data = next((s for s in self.inner[-1:] if isinstance(s, Standardize)), None)
        self.context = chain.context_scaling if isinstance(chain, Conditioned) else None

    def unbounded(self, x: Tensor) -> Tensor:
        """Points as the standardisation sees them."""
        return x if self.bounds is None else self.bounds.inverse(x.to(self.flow.anchor))[0]

    @torch.no_grad()
    def is_new(self, contexts: Tensor | None) -> bool:
        """Whether there is a standardisation to set, and nothing learned or edited depends on it.

        The flow must be the identity up to its bounds. One that standardises only its context
        must still ignore that.
        """
        layers = [layer for layer in (self.data, self.context) if layer is not None]
        if not layers or not all(layer.is_identity() for layer in layers):
            return False
        flow = self.flow.eval()
        context = None if contexts is None else contexts[:1].expand(PROBES, *contexts.shape[1:])
        with ranks.seeded(0, flow.anchor.device):
            u = flow.anchor.new_empty((PROBES, *flow.shape)).normal_()
            other = None if context is None else torch.randn_like(context)
            change = self._map(u, context) - (self._map(u, other) if self.data is None else u)
        # A new spline is the identity only up to rounding.
        tolerance = max(1e-4, 8 * torch.finfo(u.dtype).eps)
        return ranks.from_first(bool(change.abs().max() < tolerance))

    def _map(self, u: Tensor, context: Tensor | None) -> Tensor:
        chain = self.flow.transform
        if isinstance(chain, Conditioned):
            context = chain.encode(context)
        return Chain(*self.inner)(u, context)[0]
