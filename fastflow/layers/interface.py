"""What a layer must offer, and how one that holds it calls it."""

from torch import Tensor, nn


def check_layer(layer: nn.Module) -> nn.Module:
    if not isinstance(layer, nn.Module) or not callable(getattr(layer, "inverse", None)):
        raise TypeError(
            f"Expected a module with forward and inverse methods; got {type(layer).__name__}."
        )
    return layer


def apply(
    layer: nn.Module, x: Tensor, context: Tensor | None, inverse: bool
) -> tuple[Tensor, Tensor]:
    """Run a layer in either direction."""
    y, logdet = layer.inverse(x, context) if inverse else layer(x, context)  # type: ignore[operator]
    # A column of logdets would broadcast with the other layers' rows. A constant may be one number.
    if isinstance(logdet, Tensor) and logdet.shape not in (y.shape[: logdet.ndim], (1,)):
        raise ValueError(
            f"Expected {type(layer).__name__} to return one logdet for each sample of "
            f"{tuple(y.shape)}; got shape {tuple(logdet.shape)}."
        )
    return y, logdet


def other_events(got: str) -> ValueError:
    """The error for logdets which show that a layer took a part of the event for the batch."""
    return ValueError(
        f"Expected one logdet for each sample; got {got}. Every layer takes the whole event's "
        "shape, such as (channels, *space) and not the channels alone."
    )
