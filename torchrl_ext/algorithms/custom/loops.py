"""Calls a function of the user's on minibatch after minibatch, with no Python in between."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.custom.metrics import as_metrics, not_one_number
from torchrl_ext.algorithms.minibatches import Minibatches
from torchrl_ext.algorithms.updates import ACCELERATOR_UPDATES
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import TOO_SHORT, Options, Plan, SetUp
from torchrl_ext.jit import Calls, SplittingCalls

MOST_SHAPES = 4  # Of the frames for one function. Any further one runs plainly.
# What one call has logged: the names of its tensors, those stacked, and its plain numbers.
Row = tuple[tuple[str, ...], Tensor | None, dict[str, Any]]


class Source:
    """Gives minibatches inside a fused loop, and takes them back after each call."""

    def next(self) -> TensorDictBase:
        raise NotImplementedError

    def finish(self, frames: TensorDictBase) -> None:
        pass


class Loop:
    """The calls of one function on one source.

    If no graph can hold a whole call, Python draws the minibatches, and the function is split.

    Args:
        name: The function's, for messages.
        source: Gives its argument.
        fuse: The run's key.
        total: About how many calls the whole run makes, which decides whether "auto" fuses.
    """

    def __init__(self, name: str, source: Source, fuse: bool | str, total: int) -> None:
        self.source, self._call = source, _Call(name, source)
        self._calls: Calls | None = None
        self._in_pieces: Calls | None = None
        options = Options.decode(fuse)
        self._reason = TOO_SHORT if options.traces else "fuse=False"
        if options.insists or (options.traces and total >= ACCELERATOR_UPDATES):
            options = replace(options, set_up=SetUp.AT_ONCE)
            self._calls = Calls(name, {name: self._call}, options, total)
            if not options.exact:
                self._in_pieces = SplittingCalls(name, {name: self._call.user}, options, total)
                self._calls.warns, self._calls.on_refusal = False, self._split

    @property
    def plan(self) -> Plan:
        return Plan("stock", self._reason) if self._calls is None else self._calls.plan

    def run(self, function: Callable[[TensorDictBase], Any], count: int) -> list[Row]:
        if function != self._call.user.function:
            self._call.user.function = function
        with torch.enable_grad():
            if self._calls is None:
                return [self._call.make() for _ in range(count)]
            if self._calls is self._in_pieces:
                return [self._call.make(self._calls) for _ in range(count)]
            return self._calls.repeat(self._call.make, count)

    def _split(self, refusal: Exception) -> None:
        self._calls = self._in_pieces


class _Call:
    def __init__(self, name: str, source: Source) -> None:
        self.name, self.source = name, source
        self.user = SimpleNamespace(function=None)

    def make(self, calls: Calls | None = None) -> Row:
        frames, function = self.source.next(), self.user.function
        logged = function(frames) if calls is None else calls.call(function, (frames,), {})
        self.source.finish(frames)
        return _row(logged, self.name)


def _row(logged: Any, name: str) -> Row:
    if not isinstance(logged, Mapping | None):
        raise UsageError(f"{name} gave a {type(logged).__name__}, not metrics by name.")
    tensors, numbers = {}, {}
    for key, value in (logged or {}).items():
        if not torch.is_tensor(value):
            numbers[key] = value
        elif value.numel() == 1:
            tensors[key] = value.detach().float().reshape(())
        else:
            raise not_one_number(key, name)
    device = max(
        (each.device for each in tensors.values()), key=lambda x: x.type != "cpu", default=None
    )
    stacked = torch.stack([each.to(device) for each in tensors.values()]) if tensors else None
    return tuple(tensors), stacked, numbers


def means(rows: Iterable[Row], name: str) -> dict[str, float]:
    """Of each metric, over the calls that gave a finite number for it."""
    values: dict[str, list[Any]] = defaultdict(list)
    stacks: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
    for names, stacked, numbers in rows:
        if stacked is not None:
            stacks[names].append(stacked)
        for key, number in as_metrics(numbers, name).items() if numbers else ():
            values[key].append(math.nan if number is None else number)
    for names, each in stacks.items():
        for key, column in zip(names, torch.stack(each, 1).tolist(), strict=True):
            values[key] += column
    finite = {key: list(filter(math.isfinite, each)) for key, each in values.items()}
    return {key: statistics.fmean(each) if each else math.nan for key, each in finite.items()}


def identity(function: Any) -> tuple[str, Hashable]:
    """Its name, and what stays the same if it is made anew for each batch, as a closure is."""
    if not callable(function):
        raise UsageError(f"fit takes a function first, and was given a {type(function).__name__}.")
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return name, getattr(function, "__code__", type(function))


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
