"""A chain that prepares its context once for all of its layers."""

from torch import Tensor, nn

from fastflow import shapes
from fastflow.layers.chain import Chain
from fastflow.layers.standardize import Standardize


class Conditioned(Chain):
    """A chain whose layers get the context standardised, and then summarised by an embedding."""

    def __init__(
        self,
        *layers: nn.Module,
        context: shapes.Shape,
        embedding: nn.Module | None,
        standardize: bool,
    ) -> None:
        super().__init__(*layers)
        self.context_shape = context
        self.context_scaling = Standardize(context) if standardize else None
        self.embedding = embedding

    def forward(self, u: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.run(u, self.encode(context), inverse=False)

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.run(x, self.encode(context), inverse=True)

    def __getitem__(self, index: int | slice) -> nn.Module:
        """A layer, or for a slice a chain that prepares its context as this one does."""
        if not isinstance(index, slice):
            return self.layers[index]
        part = Conditioned(
            *self.layers[index],
            context=self.context_shape,
            embedding=self.embedding,
            standardize=False,
        )
        part.context_scaling, part.checkpoint = self.context_scaling, self.checkpoint
        return part

    def encode(self, context: Tensor | None) -> Tensor:
        """The context that the layers see. The embedding gets exactly one batch dimension."""
        batch = shapes.context_batch(context, self.context_shape)
        assert context is not None
        if self.context_scaling is not None:
            context = self.context_scaling.standardize(context)
        if self.embedding is None:
            return context
        rows = shapes.as_rows(context, batch, len(self.context_shape))
        return shapes.from_rows(check_summary(self.embedding(rows), rows.shape[0]), batch)


def check_embedding(embedding: nn.Module, context: shapes.Shape | None) -> shapes.Shape:
    """Return the shape of the context that an embedding takes."""
    if not isinstance(embedding, nn.Module):
        raise TypeError(f"Expected an nn.Module as the embedding; got {embedding!r}.")
    if context is None:
        raise ValueError("Expected the size of the embedding's input as context=; got 0.")
    return context


def check_summary(output: object, rows: int) -> Tensor:
    """Return an embedding's output for this many contexts."""
    if not isinstance(output, Tensor) or output.shape[:1] != (rows,):
        got = (
            f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise ValueError(
            f"Expected the embedding to return a tensor with a row for each of {rows} contexts; "
            f"got {got}."
        )
    return output
