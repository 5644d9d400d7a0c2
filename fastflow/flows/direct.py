"""A ready-made flow on a CPU, without the steps that its `Chain` takes around the couplings.

A density needs no merged output, and a sample needs no logdet. On a small batch, those steps take
up to a fifth of the time.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fastflow import backend, shapes
from fastflow.elementwise import scalar
from fastflow.flows import blocks
from fastflow.flows.base import StandardNormal
from fastflow.flows.conditioned import Conditioned
from fastflow.layers.chain import Chain, groups
from fastflow.layers.coupling import Coupling, merge_parts, run_parts, sum_parts
from fastflow.layers.standardize import Standardize


class Direct(NamedTuple):
    """The calls of a flow that is one run of couplings and then standardisation."""

    transform: Any
    couplings: list[Coupling]
    scaling: Standardize

    def log_prob(self, x: Tensor, context: Tensor | None) -> Tensor:
        context = self._context_rows(context, x)
        parts, logdets = run_parts(self.couplings[::-1], self.scaling.standardize(x), context, True)
        terms = [logdet.addcmul(u, u, value=-0.5) for logdet, u in zip(logdets, parts, strict=True)]
        constant = self.scaling.log_volume() + scalar(x.shape[1] * math.log(math.tau) / 2, x)
        return sum_parts(terms) - constant

    def sample(self, u: Tensor, context: Tensor | None) -> Tensor:
        context = self._context_rows(context, u)
        parts, _ = run_parts(self.couplings, u, context, False, with_logdet=False)
        return self.scaling.restore(merge_parts(self.couplings[-1], parts, u))

    def _context_rows(self, context: Tensor | None, x: Tensor) -> Tensor | None:
        if type(self.transform) is Conditioned:
            context = self.transform.encode(context)
        event = self.couplings[0].context_shape
        shapes.context_batch(context, event)
        return None if context is None else shapes.as_rows(context, x.shape[:1], len(event or ()))


def find(flow: Any, x: Tensor) -> Direct | None:
    """The shortcut for a call on these checked points, or None to go layer by layer."""
    if not (x.is_cpu and x.ndim == 2 and x.itemsize >= 4 and backend.is_plain(x)):
        return None
    transform, base = backend.child(flow, "transform"), backend.child(flow, "base")
    if type(transform) not in (Chain, Conditioned) or type(base) is not StandardNormal:
        return None
    *couplings, scaling = transform
    if (
        len(couplings) < 2
        or len(groups(couplings)) > 1
        or type(scaling) is not Standardize
        or not couplings[0].event_shape == scaling.scale.shape == flow.shape == x.shape[1:]
        or transform.checkpoint
        or not (backend.is_unhooked(transform) and backend.is_unhooked(scaling))
        or backend.takes_kernels(x)
        or blocks.block_rows(transform, x, x.shape[:1])
    ):
        return None
    return Direct(transform, couplings, scaling)
