"""A density made of a base density and a bijection."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from fastflow import inputs, shapes
from fastflow.flows import blocks, direct, fused
from fastflow.flows.base import CustomBase, StandardNormal
from fastflow.flows.conditioned import Conditioned, check_embedding
from fastflow.inputs import Data
from fastflow.layers.bounds import Bounds
from fastflow.layers.chain import Chain
from fastflow.layers.interface import check_layer, other_events


class Flow(nn.Module):
    """The density of x = transform(u, context), where u follows the base.

    Points and contexts may be tensors, NumPy arrays or DataFrames, and take the flow's dtype.
    Their batch shapes broadcast, as in `torch.distributions`.

    Args:
        transform: A layer or a `Chain`, from base to data.
        shape: The size or event shape of a sample.
        base: A distribution, or a module that returns one. The default is a standard normal.
        context: The size or event shape of the context, or 0 for none.
        embedding: A module that summarises the context once per call. The layers get its output.
    """

    anchor: Tensor
    """An empty tensor with the flow's dtype and device."""

    def __init__(
        self,
        transform: nn.Module,
        shape: int | Sequence[int],
        base: Distribution | nn.Module | None = None,
        *,
        context: int | Sequence[int] = 0,
        embedding: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.shape = shapes.as_shape(shape, "shape")
        self.context_shape = shapes.as_context_shape(context)
        self.transform = check_layer(transform)
        if embedding is not None:
            event = check_embedding(embedding, self.context_shape)
            self.transform = Conditioned(
                transform, context=event, embedding=embedding, standardize=False
            )
        self.base = StandardNormal(self.shape) if base is None else CustomBase(base, self.shape)
        self._set_anchor(next(self.parameters(), torch.empty(0)))
        self._find_kernel = fused.Finder()

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        """`log_prob`, for wrappers that only call a module: DDP, `torch.compile` and export."""
        return self.log_prob(x, context)

    def log_prob(self, x: Data, context: Data | None = None) -> Tensor:
        """The log-density of each point, in at least float32."""
        x = self._as_points(x)
        context, context_batch = self._as_context(context)
        batch = shapes.joint_batch(shapes.batch_shape(x, self.shape), context_batch)
        if x.shape[: x.ndim - len(self.shape)] != batch:
            x = x.expand(*batch, *self.shape)
        if shortcut := self._find_kernel(self, x, context) or direct.find(self, x):
            return shortcut.log_prob(x, context)
        base = self.base
        return self._run(x, context, True, lambda u, logdet: [base.log_prob(u) + logdet])[0]

    @torch.no_grad()
    def sample(self, shape: int | Sequence[int] = (), context: Data | None = None) -> Tensor:
        """Draw samples of shape (*shape, *context's batch, *event), without gradients."""
        u, context = self._draw(shape, context)
        if shortcut := self._find_kernel(self, u, context) or direct.find(self, u):
            return shortcut.sample(u, context)
        fresh = type(self.base) is StandardNormal  # a user's base might keep what it draws
        return self._run(u, context, False, lambda x, _: [x], overwrite=fresh)[0]

    def rsample_and_log_prob(
        self, shape: int | Sequence[int] = (), context: Data | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw samples with their log-densities, both differentiable, in one pass."""
        u, context = self._draw(shape, context)
        if kernel := self._find_kernel(self, u, context):
            return kernel.sample_and_log_prob(u, context)
        x, logdet = self._run(u, context, False, lambda x, logdet: [x, logdet])
        return x, self.base.log_prob(u) - logdet

    def distribution(self, context: Data | None = None) -> Distribution:
        """This flow at the given context, as a `torch.distributions.Distribution`."""
        return FlowDistribution(self, *self._as_context(context))

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._find_kernel = fused.Finder()  # the last one holds on to the old weights' memory
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *args)
        first = next((prefix + name for name, _ in self.named_parameters()), "")
        if metadata.get("assign_to_params_buffers") and first in state:  # with assign=True
            self._set_anchor(state[first])

    def _set_anchor(self, like: Tensor) -> None:
        anchor = torch.empty(0, dtype=like.dtype, device=like.device)  # `like` may be lazy
        self.register_buffer("anchor", anchor, persistent=False)

    def _run(
        self,
        x: Tensor,
        context: Tensor | None,
        inverse: bool,
        finish: blocks.Finish,
        overwrite: bool = False,
    ) -> Sequence[Tensor]:
        event_ndims = len(self.shape), len(self.context_shape or ())

        def checked(y: Tensor, logdet: Tensor) -> Sequence[Tensor]:
            shape = tuple(logdet.shape) if isinstance(logdet, Tensor) else ()
            if len(shape) > y.ndim - event_ndims[0] and shape != (1,):
                raise other_events(f"shape {shape} for events of shape {self.shape}")
            return finish(y, logdet)

        return blocks.run(self.transform, x, context, event_ndims, inverse, checked, overwrite)

    def _draw(
        self, shape: int | Sequence[int], context: Data | None
    ) -> tuple[Tensor, Tensor | None]:
        context, context_batch = self._as_context(context)
        batch = (*shapes.as_shape(shape, "the samples' shape", minimum=0), *context_batch)
        return self.base.draw(batch, self.anchor, torch.is_grad_enabled()), context

    def _as_points(self, x: Data) -> Tensor:
        if isinstance(x, Tensor):
            shapes.check_floating(x)
        return self._as_input(x, "x")

    def _as_context(self, context: Data | None) -> tuple[Tensor | None, shapes.Shape]:
        tensor = None if context is None else self._as_input(context, "the context")
        return tensor, shapes.context_batch(tensor, self.context_shape)

    def _as_input(self, data: Data, name: str) -> Tensor:
        anchor = self.anchor
        if isinstance(data, Tensor) and data.device != anchor.device:
            raise ValueError(
                f"Expected {name} on the flow's device, {anchor.device}; got {data.device}."
            )
        return inputs.as_tensor(data, name).to(anchor)


class FlowDistribution(Distribution):
    """A flow at a fixed context. It shares the flow's weights."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    has_rsample = True

    def __init__(self, flow: Flow, context: Tensor | None, batch: shapes.Shape) -> None:
        self.flow, self.context = flow, context
        super().__init__(torch.Size(batch), torch.Size(flow.shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        transform = self.flow.transform
        each: constraints.Constraint = constraints.real
        if isinstance(transform, Chain) and isinstance(bounds := transform[-1], Bounds):
            each = bounds.support()
        return constraints.independent(each, len(self.event_shape))

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "FlowDistribution":
        context = self.context
        if context is not None:
            context = context.expand(*batch_shape, *context.shape[len(self.batch_shape) :])
        return FlowDistribution(self.flow, context, tuple(batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.flow.log_prob(value, self.context)
        return log_prob.expand(shapes.joint_batch(log_prob.shape, self.batch_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.sample(self._draws(sample_shape), self.context)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.rsample_and_log_prob(self._draws(sample_shape), self.context)[0]

    def _draws(self, sample_shape: Sequence[int]) -> shapes.Shape:
        return (*sample_shape, *(self.batch_shape if self.context is None else ()))
