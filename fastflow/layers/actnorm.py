"""A learned scale and shift for each channel, which starts from the data's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastflow import backend, shapes
from fastflow.layers.shaped import ShapedLayer


class ActNorm(ShapedLayer):
    """x = (u·exp(log_scale) + shift)·scale + loc, for each channel (Kingma and Dhariwal 2018).

    A new layer is the identity. Its first training call, which is one in training mode and with
    gradients enabled, initialises it for good. If that call is `inverse` and the parameters are
    still zero, ``loc`` and ``scale`` become the batch's mean and standard deviation. They are
    buffers, so `DistributedDataParallel` gives every rank those of the first.

    Args:
        shape: The number of features, or an event shape (channels, *space).
    """

    loc: Tensor
    scale: Tensor
    initialized: Tensor

    def __init__(self, shape: int | Sequence[int]) -> None:
        super().__init__(shape)
        size = self.shape[0]  # vectors, like biases, are spared by weight decay
        self.log_scale = nn.Parameter(torch.zeros(size))
        self.shift = nn.Parameter(torch.zeros(size))
        self.register_buffer("loc", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("initialized", torch.tensor(False))
        self.pending = True  # mirrors the buffer, so that no call waits for a GPU

    def _run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        self._batch_shape(x, self.loc)
        if self._is_due():
            self._initialize(x if inverse else None)
        dtype = torch.promote_types(x.dtype, self.loc.dtype)
        whole = combine(self.log_scale, self.shift, self.scale, self.loc, dtype)
        log_scale, shift = (part.view(-1, *[1] * len(self.shape[1:])) for part in whole)
        if inverse:
            log_scale = -log_scale
            y = (x - shift) * log_scale.exp()
        else:
            y = torch.addcmul(shift, x, log_scale.exp())
        return y.to(dtype), self._at_every_site(log_scale.sum(), x)

    def _is_due(self) -> bool:
        """Whether this is the first training call. Export and `torch.func` make none."""
        return (
            self.pending
            and self.training
            and torch.is_grad_enabled()
            and (torch.compiler.is_dynamo_compiling() or backend.is_plain())
        )

    def _initialize(self, data: Tensor | None) -> None:
        if data is not None and data.numel() == 0:
            return
        with torch.no_grad():
            if data is not None:
                self._standardize(data)
            self.initialized.fill_(True)
        self.pending = False

    def _standardize(self, data: Tensor) -> None:
        """Set ``loc`` and ``scale``, except where the layer was edited or the data cannot say."""
        values = data.movedim(self.channel_dim, 0).reshape(self.shape[0], -1)
        values = values.to(shapes.wide(values.dtype))
        values = values.where(values.isfinite(), torch.nan)
        mean = values.nanmean(1)
        std = (values - mean[:, None]).square().nanmean(1).sqrt()
        unset = ~(self.initialized | self.log_scale.any() | self.shift.any())
        varies = std > 16 * torch.finfo(values.dtype).eps * mean.abs()  # by more than rounding
        self.loc.copy_(mean.where(unset & mean.isfinite(), self.loc))
        self.scale.copy_(std.where(unset & varies & std.isfinite(), self.scale))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.pending = not self.initialized


def combine(
    log_scale: Tensor, shift: Tensor, scale: Tensor, loc: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The log-scale and the shift of a whole layer, or of a stack, in at least float32."""
    # Copied, since DistributedDataParallel writes into buffers that a graph may have saved.
    scale = scale.to(shapes.wide(dtype), copy=True)
    return log_scale + scale.log(), torch.addcmul(loc, shift, scale)
