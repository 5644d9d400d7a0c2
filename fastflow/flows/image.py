"""A ready-made multi-scale flow for images."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fastflow import backend, inputs, masks, shapes
from fastflow.flows.conditioned import Conditioned
from fastflow.flows.flow import Flow
from fastflow.inputs import Data
from fastflow.layers.actnorm import ActNorm
from fastflow.layers.chain import Chain
from fastflow.layers.coupling import AffineCoupling
from fastflow.layers.dequantize import Dequantize
from fastflow.layers.glow import GlowSteps
from fastflow.layers.linear import LULinear
from fastflow.layers.split import Split
from fastflow.layers.squeeze import Squeeze

BLOCK = 2**22
"""The most pixels to check at once."""


class ImageFlow(Flow):
    """A multi-scale flow for whole-number pixels, after Glow (Kingma and Dhariwal 2018).

    From the data's side it dequantises, and then at each scale squeezes, applies ``layers`` steps
    of `ActNorm`, `LULinear` and `AffineCoupling`, and splits off half of the channels.

    The density is over continuous pixel values: `sample` returns those, and `quantize` rounds
    them. `log_prob` adds the noise of `Dequantize` to an image of whole numbers.

    Args:
        shape: (channels, *space), with one to three spatial dimensions.
        context: The size or event shape of the context, or 0 for none. It may be an image of the
            same spatial size.
        levels: The number of values that a pixel can take, from 0 to ``levels − 1``.
        scales: How often to halve the spatial sizes. The default is as often as they allow, up
            to 3 times and down to a size of 2. With 0, the couplings use checkerboards.
        layers: The number of steps at each scale.
        hidden: The hidden channels of each conditioner.
        checkpoint: Whether to recompute the conditioners in the backward pass, to save memory.
    """

    def __init__(
        self,
        shape: Sequence[int],
        context: int | Sequence[int] = 0,
        *,
        levels: int = 256,
        scales: int | None = None,
        layers: int = 8,
        hidden: Sequence[int] = (64, 64),
        checkpoint: bool = False,
    ) -> None:
        shape = shapes.as_shape(shape, "shape")
        layers = shapes.as_size(layers, "layers")
        if not 2 <= len(shape) <= 4:
            raise ValueError(f"Expected a shape (channels, *space) with 1 to 3 sizes; got {shape}.")
        if scales is None:
            scales = sum(all(n % 2**k == 0 and n > 2**k for n in shape[1:]) for k in (1, 2, 3))
        scales = shapes.as_size(scales, "scales", minimum=0)
        if any(size % 2**scales for size in shape[1:]):
            raise ValueError(f"Expected spatial sizes that halve {scales} times; got {shape[1:]}.")

        event = shapes.as_context_shape(context)
        if event and len(event) == len(shape) and not shapes.fits(event[1:], shape[1:]):
            raise ValueError(
                f"Expected an image context of spatial size {shape[1:]}; got shape {event}."
            )
        body = _build(shape, context, scales, layers, hidden, checkpoint)
        parts = body, Dequantize(shape, levels)
        if event is None:
            transform = Chain(*parts)
        else:
            transform = Conditioned(*parts, context=event, embedding=None, standardize=True)
        super().__init__(transform, shape, context=context)
        self.levels = levels
        self._range_checked = False

    def bits_per_dim(self, images: Data, context: Data | None = None) -> Tensor:
        """Each image's −log₂ probability per pixel and channel: on average, an upper bound."""
        self.as_images(images)
        return self.log_prob(images, context) / (-math.log(2) * math.prod(self.shape))

    def quantize(self, x: Data) -> Tensor:
        """Round samples to images: uint8 for up to 256 levels, and int64 beyond."""
        return self.transform[-1].quantize(inputs.as_tensor(x, "x"))  # type: ignore[index]

    def as_images(self, images: Data) -> Tensor:
        """A tensor of shape (*batch, channels, *space), checked to hold pixel values.

        It has a batch dimension, since (1, *space) may be a grey image that is alone in its batch.
        """
        images = self._arrange(images)
        for block in self._blocks(images):
            wrong = block[block != self.quantize(block)]
            if len(wrong):
                raise self._not_pixels(wrong[0].item())
        return images if images.ndim > len(self.shape) else images[None]

    def _as_points(self, x: Data) -> Tensor:
        images = self._arrange(x)
        if images.is_floating_point():
            self._refuse_rescaled(images)
        if not isinstance(x, Tensor):
            images = images.to(self.anchor if images.is_floating_point() else self.anchor.device)
        if images.is_floating_point():
            return self._as_input(images, "x")
        # Integers reach `Dequantize` as they are, which converts one block of rows at a time.
        self._as_input(images.new_empty(0), "x")  # checks the device
        return images

    def _arrange(self, images: Data) -> Tensor:
        """Take channels in the last dimension, or no channel dimension for a single one, too."""
        if isinstance(images, np.ndarray) and images.dtype == np.uint8:
            x = torch.from_numpy(np.require(images, requirements=["C", "W"]))
        else:
            x = inputs.as_tensor(images, "the images")
        (channels, *space), ndim = self.shape, len(self.shape)
        if x.shape[-ndim:] != self.shape:
            if x.shape[-ndim:] == (*space, channels):
                x = x.movedim(-1, -ndim)
            elif channels == 1 and x.shape[1 - ndim :] == self.shape[1:]:
                x = x.unsqueeze(-ndim)
        shapes.batch_shape(x, self.shape, "images")
        return x

    def _blocks(self, images: Tensor) -> Iterator[Tensor]:
        rows = images.detach().reshape(-1, *self.shape)
        for block in rows.split(max(1, BLOCK // math.prod(self.shape))):
            yield block.to(shapes.wide(block.dtype))

    def _refuse_rescaled(self, x: Tensor) -> None:
        """Images scaled to [0, 1] are valid points, but nobody means them as nearly black ones.

        By chance, a sample's pixels lie in that range about half of the time at most, so it takes
        some dozens of them to tell. Only the first call makes a GPU wait for this.
        """
        if not backend.is_plain(x) or x.numel() < 32 or (self._range_checked and not x.is_cpu):
            return
        if x.amin() >= 0 and x.amax() <= 1:
            for block in self._blocks(x):
                if len(fractions := block[block != block.round()]):
                    raise self._not_pixels(fractions[0].item())
        self._range_checked = True

    def _not_pixels(self, value: float) -> ValueError:
        return ValueError(
            f"Expected pixels as whole numbers from 0 to {self.levels - 1}; got {value:g}. "
            f"For images scaled to [0, 1], pass (images * {self.levels - 1}).round()."
        )


def _build(
    shape: shapes.Shape,
    context: int | Sequence[int],
    scales: int,
    layers: int,
    hidden: Sequence[int],
    checkpoint: bool,
) -> nn.Module:
    """One scale's steps, with all the coarser scales on their base side."""
    inner, seen = shape, context
    if scales:
        inner = Squeeze.inner_shape(shape)
        if isinstance(context, Sequence) and len(context) == len(shape):
            seen = Squeeze.inner_shape(context)
    keep = masks.channels(inner) if scales else masks.checkerboard(inner)
    steps: list[nn.Module] = []
    for _ in range(layers):
        coupling = AffineCoupling(keep, context=seen, hidden=hidden)
        steps += [coupling, LULinear(inner), ActNorm(inner)]
        keep = keep if scales else ~keep
    body: Chain = GlowSteps(*steps, checkpoint=checkpoint)
    if scales > 1:
        coarser = _build(Split.inner_shape(inner), seen, scales - 1, layers, hidden, checkpoint)
        body = Chain(Split(inner, coarser), body)
    return Squeeze(shape, body, context=context) if scales else body
