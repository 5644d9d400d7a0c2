"""The pass over the data before a fit, which refuses bad values and standardises a new flow."""

import functools
import operator

import torch
from torch import Tensor

from fastflow.flows.flow import Flow
from fastflow.layers.dequantize import Dequantize
from fastflow.training import ranks
from fastflow.training.rows import Columns, Moments, Rows
from fastflow.training.scaling import Scaling

MIN_ROWS = 10
MIN_SPREAD = 4
"""The least standard deviation of a column, in rounding errors of its values."""


class Survey:
    """Takes rows block by block, so that its memory does not grow with their number."""

    def __init__(self, flow: Flow, data: object = None, context: object = None) -> None:
        self.flow, self.scaling = flow, Scaling(flow)
        self.data = Columns("the data", _labels(data))
        self.context = Columns("the context", _labels(context))
        self.moments: dict[str, Moments] = {}
        self.context_eps = 0.0
        self.rows = 0

    def check(self, rows: Rows, start: int = 0) -> None:
        """Refuse values that have no density, naming their row and column."""
        dtype, bounds = self.flow.anchor.dtype, self.scaling.bounds
        for columns, values in zip((self.data, self.context), rows, strict=True):
            if values is not None:
                columns.require(values.isfinite(), values, start, "finite numbers")
                columns.require(values.to(dtype).isfinite(), values, start, f"numbers in {dtype}")
        if bounds is not None:
            x = rows.x.to(self.flow.anchor)
            inside = (bounds.low <= x) & (x <= bounds.high)
            self.data.require(inside, rows.x, start, "values within the flow's bounds")

    def add(self, rows: Rows, weights: Tensor | None = None) -> None:
        """Count checked rows, each by its weight."""
        if weights is None:
            weights = torch.ones(len(rows.x), dtype=torch.float64, device="cpu")
        if not len(weights):
            return
        self.rows += len(weights)
        parts = {"data": rows.x, "context": rows.context}
        if self.scaling.bounds is not None:
            parts["unbounded"] = self.scaling.unbounded(rows.x)
        for name, values in parts.items():
            if values is not None:
                new = Moments.of(values, weights)
                self.moments[name] = self.moments[name] + new if name in self.moments else new
        if rows.context is not None and rows.context.is_floating_point():
            self.context_eps = torch.finfo(rows.context.dtype).eps

    def merge_ranks(self) -> None:
        """Count the rows of all ranks, which each saw different ones."""
        counts, moments = zip(*ranks.gather((self.rows, self.moments)), strict=True)
        self.rows = sum(counts)
        for name in self.moments:
            self.moments[name] = functools.reduce(operator.add, [part[name] for part in moments])

    def finish(self, sample: Rows) -> bool:
        """Refuse columns that the flow cannot model. Standardise it if it is new, and say so."""
        data, context = self.moments["data"], self.moments.get("context")
        if not any(isinstance(module, Dequantize) for module in self.flow.modules()):
            self._check_varies(data)
            self._check_spread(data, data.low < data.high, self.data)
            self._check_bounds(data, sample.x)
            self.data.warn_if_coarse(
                sample.x,
                "Discrete values have no density, so the likelihood can grow without limit: add "
                "noise as wide as their spacing, or pass the column as context.",
            )
        if context is not None:
            varies = context.high - context.low > MIN_SPREAD * self.context_eps * context.mean.abs()
            self._check_spread(context, varies, self.context)

        scaling = self.scaling
        if not scaling.is_new(sample.context):
            return False
        if scaling.data is not None:
            data = self.moments.get("unbounded", data)
            scaling.data.set(data.mean, data.spread.where(data.low < data.high, 1))
        if context is not None and scaling.context is not None:
            size = context.mean.abs().clamp(min=1)
            scaling.context.set(context.mean, context.spread.where(varies, size))
        return True

    def _check_varies(self, data: Moments) -> None:
        for index in (data.low == data.high).nonzero()[:1].tolist():
            raise ValueError(
                f"Expected data that varies; got {data.low[*index].item()} all through "
                f"{self.data.column(index)}. A constant has no density: leave it out, or add noise."
            )

    def _check_spread(self, moments: Moments, varies: Tensor, columns: Columns) -> None:
        info = torch.finfo(self.flow.anchor.dtype)
        spread = moments.spread
        lost = spread < MIN_SPREAD * info.eps * moments.mean.abs().clamp(min=info.tiny)
        for index in (varies & (lost | ~spread.isfinite())).nonzero()[:1].tolist():
            raise ValueError(
                f"Expected columns whose spread {info.dtype} can hold; got "
                f"{moments.mean[*index]:.6g} ± {spread[*index]:.3g} in {columns.column(index)} of "
                f"{columns.name}. Subtract its mean first, or use flow.double()."
            )

    def _check_bounds(self, data: Moments, x: Tensor) -> None:
        """A point is known by its distance to a bound, so a far bound rounds it."""
        if (bounds := self.scaling.bounds) is None:
            return
        # The median error is a quarter of the spacing of the values.
        spacing = 4 * (bounds(self.scaling.unbounded(x))[0] - x).abs().cpu().double().median(0)[0]
        for (index,) in (data.spread < MIN_SPREAD * spacing).nonzero()[:1].tolist():
            raise ValueError(
                f"Expected bounds near enough for {x.dtype} to resolve the data; got "
                f"{bounds.low[index]:.6g} and {bounds.high[index]:.6g} around "
                f"{data.mean[index]:.6g} ± {data.spread[index]:.3g} in "
                f"{self.data.column([index])}. Make them tighter or infinite, or use flow.double()."
            )


def check_count(rows: int, kind: str) -> None:
    least = max(MIN_ROWS, 2 * ranks.size())
    if rows < least:
        raise ValueError(f"Expected at least {least} rows {kind}; got {rows}.")


def _labels(table: object) -> list[object] | None:
    columns = getattr(table, "columns", None)
    return None if columns is None else list(columns)
