"""The states of torch's, NumPy's and Python's generators that all of VMAS's envs share.

VMAS swaps them in and out around each call. A graph draws from a generator of its own instead,
which has torch's part of them for as long as a run lasts.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import Recorder

_DECORATOR: type = type(contextmanager(iter)(()))


class Generators:
    """Those of one of VMAS's `Environment`s.

    Attributes:
        generator: What a graph draws from.
    """

    def __init__(self, simulator: Any) -> None:
        self._states: list[Any] = simulator.vmas_random_state
        self.generator = torch.Generator(CPU.torch)

    def own(self, value: object) -> bool:
        """Whether it is the states, or a decorator that swaps them in. A trace can run none."""
        if type(value) is _DECORATOR:
            return any(each is self._states for each in vars(value).get("args", ()))
        return value is self._states

    def take(self) -> None:
        self.generator.set_state(self._states[0])

    def give(self) -> None:
        self._states[0] = self.generator.get_state()

    @contextmanager
    def swapped_in(self, recorder: Recorder | None = None) -> Iterator[None]:
        """As VMAS's `local_seed`. A trace sees only the draws."""
        with unrecorded(recorder):
            outer, old = _get_states(), self._states[1:]
            _set_states(self._states)
            if recorder is not None:
                recorder.on_undo.append(partial(self._put_back, old))
        try:
            with nullcontext() if recorder is None else recorder.drawing_from(self.generator):
                yield
        finally:
            with unrecorded(recorder):
                self._states[:] = _get_states()
                _set_states(outer)
                if recorder is not None and _plain(old) != self.samplers():
                    recorder.refuse("the scenario's step draws from NumPy or `random`")

    def samplers(self) -> list[Any]:
        """The states for NumPy and `random`, as plain data."""
        return _plain(self._states[1:])

    def load_samplers(self, saved: list[Any]) -> None:
        (name, keys, *rest), (version, words, gauss) = saved
        self._put_back([(name, np.array(keys, np.uint32), *rest), (version, tuple(words), gauss)])

    def _put_back(self, samplers: list[Any]) -> None:
        self._states[1:] = samplers


def unrecorded(recorder: Recorder | None) -> AbstractContextManager[None]:
    return nullcontext() if recorder is None else recorder.paused()


def _plain(samplers: list[Any]) -> list[Any]:
    (name, keys, *rest), pythons = samplers
    return [(name, keys.tolist(), *rest), pythons]


def _get_states() -> list[Any]:
    return [torch.get_rng_state(), np.random.get_state(), random.getstate()]


def _set_states(states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
