"""The one training loop."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastflow.flows.flow import Flow
from fastflow.training import ranks
from fastflow.training.graph import Replay
from fastflow.training.history import History
from fastflow.training.step import Batch, Step

WARM_UP = 20
"""The learning rate rises over this many steps."""
COOL_DOWN = 0.4
"""It falls to zero over this share of the steps, at their end."""
PLATEAU_RATES = (1.0, 0.3, 0.1)
"""Factors on it: each plateau moves on to the next, and the last one ends the fit."""


@dataclass(frozen=True)
class Plan:
    """How long and how fast to train.

    Attributes:
        steps: The most steps to take.
        interval: The steps between checks, which are the only times that the host waits.
        max_norm: A longer gradient is shortened to this.
        patience: The checks without a gain of ``tolerance`` that make a plateau, or None.
        grace: The steps, at the start, whose checks do not count towards a plateau.
    """

    steps: int
    interval: int
    lr: float
    weight_decay: float
    max_norm: float
    graph: bool
    progress: bool
    patience: int | None = None
    tolerance: float = 0.0
    grace: int = 0

    def rate(self, done: int) -> float:
        rise = (done + 1) / min(WARM_UP, self.steps / 4)
        return self.lr * min(1, rise, (1 - done / self.steps) / COOL_DOWN)


@contextmanager
def session(flow: Flow, lr: float) -> Iterator[int]:
    """What surrounds a fit. Yields a seed that all ranks share; leaves ``flow`` in eval mode."""
    if not isinstance(flow, Flow):
        raise TypeError(f"Expected a Flow, without any wrapper; got {type(flow).__name__}.")
    if not any(p.requires_grad for p in flow.parameters()):
        raise ValueError("Expected a flow with weights to train; got none that requires grad.")
    if not 0 < lr < math.inf:
        raise ValueError(f"Expected a finite, positive lr; got {lr}.")
    device = flow.anchor.device
    # A caller's autocast would otherwise keep the first step's weights in its cache.
    uncached = torch.autocast(
        device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False
    )
    with torch.inference_mode(False), torch.enable_grad(), uncached, ranks.joined(device) as seed:
        ranks.share_state(flow)
        try:
            yield seed
        finally:
            flow.eval()


def train(
    flow: Flow,
    objective: nn.Module,
    first: Batch,
    batches: Iterator[Batch],
    validate: Callable[[], float] | None,
    plan: Plan,
) -> History:
    """Lower ``objective(*batch)``, and leave ``flow`` with its best weights whatever happens.

    Args:
        objective: A module that holds ``flow`` and returns the loss.
        first: A batch for layers that initialise themselves from their first input.
        batches: This rank's batches, without end.
        validate: The validation loss, equal on all ranks. Without it, later weights are better.
    """
    _set_training(flow)
    objective(*first)
    ranks.share_state(flow)
    graph = plan.graph and flow.anchor.is_cuda and ranks.size() == 1
    step = Step(objective, plan.weight_decay, graph, plan.max_norm)
    replay = Replay(step) if graph else None
    history = History()
    judge = _Judge(flow, validate, plan, history)

    quiet = not plan.progress or ranks.rank() > 0
    try:
        with tqdm(total=plan.steps, unit="step", disable=quiet) as bar:
            while len(history.loss) < plan.steps and judge.plateaus < len(PLATEAU_RATES):
                start = len(history.loss)
                _set_training(flow)
                losses = []
                for done in range(start, min(start + plan.interval, plan.steps)):
                    step.schedule(done, plan.rate(done) * PLATEAU_RATES[judge.plateaus])
                    losses.append((replay or step)(next(batches)))
                    bar.update()
                _record(losses, history)
                with step.averaged():
                    judge.check()
                bar.set_postfix(judge.summary(), refresh=False)
            bar.total = bar.n
    finally:
        flow.load_state_dict(judge.best_state)
        flow.zero_grad()
    ranks.share_state(flow)
    history.graph = bool(replay and replay.graphs)
    return history


class _Judge:
    """Validates, keeps the best weights so far, and counts plateaus."""

    def __init__(
        self, flow: Flow, validate: Callable[[], float] | None, plan: Plan, history: History
    ) -> None:
        self.flow, self.validate, self.plan, self.history = flow, validate, plan, history
        self.best_state = _copy_state(flow)
        self.best = self.to_beat = math.inf
        self.waited = self.plateaus = 0
        self.check()

    def check(self) -> None:
        done = len(self.history.loss)
        if self.validate is not None:
            self.flow.eval()
            # The same noise every time, so that a difference comes from the weights.
            with torch.no_grad(), ranks.seeded(ranks.rank(), self.flow.anchor.device):
                loss = self.history.validation[done] = self.validate()
            self.waited += done > self.plan.grace
            if loss < self.to_beat:
                self.to_beat, self.waited = loss - self.plan.tolerance, 0
            elif self.waited == self.plan.patience:
                self.plateaus, self.waited = self.plateaus + 1, 0
            if not -math.inf < loss < self.best:
                return
            self.best = loss
        self.best_state, self.history.best_step = _copy_state(self.flow), done

    def summary(self) -> dict[str, str]:
        recent = self.history.loss[-self.plan.interval :]
        shown = {"loss": f"{sum(recent) / len(recent):.3f}"}
        return shown if self.validate is None else shown | {"best validation": f"{self.best:.3f}"}


def _copy_state(flow: Flow) -> dict[str, Any]:
    """A deep copy of the ``state_dict``. `copy.deepcopy` is many times slower on a tensor."""
    state = flow.state_dict()
    for name, value in state.items():
        state[name] = value.clone() if type(value) is Tensor else copy.deepcopy(value)
    return state


def _record(losses: list[Tensor], history: History) -> None:
    """Add the mean losses of all ranks to the history, and stop at the first that is not finite."""
    for values in zip(*ranks.gather(torch.stack(losses).tolist()), strict=True):
        history.loss.append(sum(values) / len(values))
        if not math.isfinite(history.loss[-1]):
            raise FloatingPointError(
                f"Expected a finite loss and gradient; got {history.loss[-1]} at step "
                f"{len(history.loss)}. The flow keeps its best weights, from step "
                f"{history.best_step}. Try a lower lr, or bounds= if the density is 0 somewhere."
            )


def _set_training(flow: Flow) -> None:
    """Training mode, except in frozen parts, whose statistics must stay as they are too."""
    flow.train()
    if all(p.requires_grad for p in flow.parameters()):
        return
    for module in flow.modules():
        frozen = [not p.requires_grad for p in module.parameters()]
        if frozen and all(frozen):
            module.eval()
