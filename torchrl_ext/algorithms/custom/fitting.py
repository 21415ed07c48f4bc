"""All calls of `fit` by one algorithm, each on the loop that suits it."""

from __future__ import annotations

import math
import numbers
import warnings
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_ext.algorithms.base import RunContext
from torchrl_ext.algorithms.custom.functions import identity
from torchrl_ext.algorithms.custom.loops import (
    Epochs,
    Loop,
    Source,
)
from torchrl_ext.algorithms.custom.metrics import Row, as_metrics, means, pooled
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import SlowPathWarning, UsageError
from torchrl_ext.fusion import TOO_SHORT, Options, Plan
from torchrl_ext.jit import Machinery, leave_to_python
from torchrl_ext.modules.agent import Agent

MOST_LOOPS = 8  # For one function: each shape of frames, buffer or optimiser needs its own.


class Fitter(Machinery):
    """Attributes: `is_used`, whether the algorithm has called any `fit`."""

    def __init__(self, agent: Agent, ranks: Ranks, run: RunContext) -> None:
        self._agent, self._ranks, self._run = agent, ranks, run
        self._loops: dict[Hashable, Loop] = {}
        self._counts: Counter[str] = Counter()
        self._overflow: str | None = None
        self.is_used = False

    @property
    def plan(self) -> Plan:
        """Of several functions, that of the one which has fared worst."""
        plans = [loop.plan for loop in self._loops.values()]
        if self._overflow is not None:
            return Plan("stock", self._overflow)
        if not plans:
            return Plan(
                "stock", TOO_SHORT if Options.decode(self._run.fuse).traces else "fuse=False"
            )
        worth_it = [plan for plan in plans if plan.reason != TOO_SHORT] or plans
        return max(worth_it, key=lambda plan: ("fused", "split", "stock").index(plan.path))

    def fit(self, function: Any, frames: Any, epochs: int, minibatches: int) -> dict[str, float]:
        name, code = identity(function)
        self.begin(least=1, epochs=epochs, minibatches=minibatches)
        if not isinstance(frames, TensorDictBase) or not frames.ndim:
            raise UsageError("fit takes its frames as a TensorDict with a batch_size.")
        if not (self._agent.actor.hidden_state_size and frames.ndim == 2):
            frames = frames.reshape(-1)
        if len(frames) < minibatches:
            rows = "rows, as the actor is recurrent" if frames.ndim > 1 else "frames"
            raise UsageError(f"fit cannot make {minibatches} minibatches of {len(frames)} {rows}.")
        key, count = (code, Epochs.shapes(frames), epochs, minibatches), epochs * minibatches
        loop = self.loop(key, name, Epochs(frames), count)
        assert isinstance(loop.source, Epochs)
        loop.source.load(frames, epochs, minibatches)
        return self.means(loop.run(function, count), name)

    def loop(self, key: Hashable, name: str, source: Source, count: int) -> Loop:
        """The one for this key, which makes about so many calls for each batch."""
        if key in self._loops:
            return self._loops[key]
        self._counts[name] += 1
        loop = Loop(name, source, self._run.fuse, count * self._run.iterations)
        if self._counts[name] <= MOST_LOOPS:
            return self._loops.setdefault(key, loop)
        if loop.plan.path != "stock" and self._overflow is None:
            self._overflow = (
                f"fit gets frames of more than {MOST_LOOPS} shapes for {name}. Keep their number "
                "the same, and weigh unwanted ones by 0"
            )
            message = f"torchrl_ext: {name} runs unfused: {self._overflow}."
            warnings.warn(message, SlowPathWarning, stacklevel=4)
        return Loop(name, source, False, count)

    def means(self, rows: list[Row], name: str) -> dict[str, float]:
        """Over all ranks, so that they decide alike, as whether to stop at a KL."""
        found = pooled(as_metrics(means(rows, name), name), self._ranks)
        return {key: math.nan if mean is None else mean for key, mean in found.items()}

    def begin(self, least: int, **counts: Any) -> None:
        """Each `fit` first has its counts checked."""
        leave_to_python("it calls fit, whose function is fused by itself")
        self.is_used = True
        for name, count in counts.items():
            if not isinstance(count, numbers.Integral) or count < least:
                raise UsageError(
                    f"The {name} of fit are a whole number from {least}, not {count!r}."
                )

    def on_any_rank(self, flag: bool) -> bool:
        return flag if self._ranks.world_size == 1 else bool(self._ranks.sum(torch.tensor(flag)))
