"""Calls a function of the user's on minibatch after minibatch, with no Python in between."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_ext.algorithms.custom import wrappers
from torchrl_ext.algorithms.custom.functions import Held
from torchrl_ext.algorithms.custom.metrics import Row
from torchrl_ext.algorithms.minibatches import Minibatches
from torchrl_ext.algorithms.updates import ACCELERATOR_UPDATES
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import TOO_SHORT, Options, Plan, SetUp
from torchrl_ext.jit import Call, Calls, SplittingCalls


class Source:
    """Gives minibatches inside a fused loop, and takes them back after each call."""

    def next(self) -> TensorDictBase:
        raise NotImplementedError

    def finish(self, frames: TensorDictBase) -> None:
        pass


class Loop:
    """The calls of one function on one source.

    Args:
        name: The function's, for messages.
        source: Gives its argument.
        fuse: The run's key.
        total: About how many calls the whole run makes, which decides whether "auto" fuses.
    """

    def __init__(self, name: str, source: Source, fuse: bool | str, total: int) -> None:
        self.source, self._held = source, Held()
        self._arguments = source, self._held, name
        self._calls: Calls | None = None
        options = Options.decode(fuse)
        self._reason = TOO_SHORT if options.traces else "fuse=False"
        if options.insists or (options.traces and total >= ACCELERATOR_UPDATES):
            options = replace(options, set_up=SetUp.AT_ONCE)
            self._calls = calls_for(name, {}, options, total)

    @property
    def plan(self) -> Plan:
        return Plan("stock", self._reason) if self._calls is None else self._calls.plan

    def run(self, function: Callable[[TensorDictBase], Any], count: int) -> list[Row]:
        self._held.take(function)
        with torch.enable_grad():
            if self._calls is None:
                return [wrappers.learn(*self._arguments) for _ in range(count)]
            return self._calls.run(Call(wrappers.learn, self._arguments, {}), count)


def calls_for(name: str, state: dict[str, object], options: Options, total: int) -> Calls:
    """The pieces of a split function are compiled, which an exact one must not be."""
    kind = Calls if options.exact else SplittingCalls
    return kind(name, state, options, total)


class Epochs(Source):
    """Shuffled minibatches of frames that keep their shapes from batch to batch."""

    def __init__(self, frames: TensorDictBase) -> None:
        self._minibatches, self._inner = Minibatches(), tuple(frames.shape[1:])

    @staticmethod
    def shapes(frames: TensorDictBase) -> Hashable:
        return tuple((key, x.shape, x.dtype, x.device) for key, x in frames.items(True, True))

    def load(self, frames: TensorDictBase, epochs: int, minibatches: int) -> None:
        data = dict(frames.items(True, True))
        for key, values in data.items():
            if values.requires_grad:
                raise UsageError(
                    f"The entry {key!r} of the frames for fit needs a gradient, which a minibatch "
                    "does not carry. Compute it under torch.no_grad(), or inside the function."
                )
        self._minibatches.shuffle(data, epochs, minibatches)
        self._minibatches.rewind()

    def next(self) -> TensorDictBase:
        data = self._minibatches.next()
        return TensorDict(data, [len(next(iter(data.values()))), *self._inner])
