"""Traces through a VMAS env, and leaves only its resets to Python.

VMAS resets one env at a time, in loops that draw until a position is free. So the traced step
leaves the reset out and stops the run, as that of a `SerialEnv` does. What is put into VMAS's
objects is there only while a step is traced: plain steps and audits run its own code.
Uses the wrapper's private `_env`.
"""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, VmasEnv, VmasWrapper

from torchrl_ext.collectors.stops import (
    mark_stop,
    resets_as_usual,
    with_or_without_stop,
)
from torchrl_ext.collectors.vmas.collisions import Collisions
from torchrl_ext.collectors.vmas.sources import Sources
from torchrl_ext.devices import CPU
from torchrl_ext.envs.unwrapping import innermost, nested_envs, overrides
from torchrl_ext.fusion import FusedLoop, Recorder, SavedState, Step

_ENVIRONMENT = "vmas.simulator.environment.environment"
_INSIDE = "._env."  # In the path of all that belongs to VMAS.
_DECORATOR = type(contextmanager(lambda: (yield))())


class Vmas:
    """A VMAS env whose step is traced. It serves the planner as a `Boundary` does.

    VMAS draws from generator states of its own, which it swaps in and out around each call. A
    graph draws from a generator that has torch's part of those for as long as a run lasts.

    Args:
        env: The env with its transforms.
        resets: Whether the step calls `step_and_maybe_reset`.

    Attributes:
        specs: What the step uses besides the env.
    """

    def __init__(self, env: EnvBase, resets: bool) -> None:
        self._outermost, self._resets = env, resets
        self._simulator = innermost(env)._env
        self._states: list[Any] = sys.modules[_ENVIRONMENT].Environment.vmas_random_state
        self._generator = torch.Generator(CPU.torch)
        self._sources = Sources(self._simulator)
        self._collisions = Collisions(self._simulator)
        self._loop: FusedLoop
        self.specs = [self._generator]
        for each in nested_envs(env):  # Otherwise the first reset fills these, and ends all traces.
            _ = each.reset_keys, each.done_keys_groups, each._simple_done

    @staticmethod
    def is_in(env: EnvBase) -> bool:
        return type(innermost(env)) in (VmasEnv, VmasWrapper)

    @staticmethod
    def obstacle(env: EnvBase, exact: bool) -> str | None:
        """Why the step of a VMAS env is not to be traced, if there is a reason."""
        base = innermost(env)
        if exact:  # torch rounds an element by its place in a tensor, and that holds all pairs.
            return "VMAS's traced collisions are not bit-equal to its own"
        if base._env.device != CPU.torch:
            return "VMAS is traced only on the CPU"
        if not resets_as_usual(env) or overrides(base, VmasWrapper, "_step", "_reset"):
            return f"{type(base).__name__} is stepped or reset in a way of its own"
        return Sources(base._env).obstacle()

    def attach(self, loop: FusedLoop) -> None:
        self._loop = loop
        loop.other_ending = with_or_without_stop if self._resets else None

    def refresh(self) -> bool:
        return False

    def fingerprint(self) -> Hashable:
        return None

    def seals(self, value: object) -> bool:
        """VMAS's states, and the decorators that swap them in. A step that runs one is refused."""
        if type(value) is _DECORATOR:
            return any(each is self._states for each in vars(value).get("args", ()))
        return value is self._states

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the generator has VMAS's state."""
        self._take_state()
        try:
            yield
        finally:
            self._give_state()

    def save(self, state: SavedState, wanted: Callable[[str, Tensor], bool]) -> dict[str, Any]:
        """`state.save`, with what only resets use: VMAS's other generators, and Python's values."""
        with self.running():
            saved = state.replacing(_INSIDE).save(wanted)
        (name, keys, *rest), python = self._states[1:]
        samplers = [(name, keys.tolist(), *rest), python]
        return {**saved, "vmas": {"samplers": samplers, "digest": state.digest(_INSIDE)}}

    def restore(self, state: SavedState, saved: dict[str, Any]) -> bool:
        """Says whether it could. It cannot if a reset has left other values in Python."""
        if saved.get("vmas", {}).get("digest") != state.digest(_INSIDE):
            return False
        with self.running():
            state.restore(copy.deepcopy(saved))  # The env keeps these tensors, and writes them.
        (name, keys, *rest), (version, words, gauss) = saved["vmas"]["samplers"]
        self._states[1:] = (name, np.array(keys, np.uint32), *rest), (version, tuple(words), gauss)
        return True

    def around(self, step: Step) -> Step:
        """The step with a stop in place of a reset, and in a form that traces while it is traced."""
        env = self._outermost

        def hooked(carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
            recorder = self._loop.recording
            with ExitStack() as stack:
                with ExitStack() if recorder is None else recorder.paused():
                    stops = self._hook(stack, recorder)
                try:
                    row, following = step(carry)
                finally:
                    with ExitStack() if recorder is None else recorder.paused():
                        stack.close()
            if stops:
                flags = (following.get(key, None) for key in env.done_keys)
                ended = torch.zeros((), dtype=torch.bool, device=CPU.torch)
                for each in flags:
                    ended = ended if each is None else ended | each.any()
                if ended:
                    mark_stop(following)
            return row, following

        return hooked

    def _hook(self, stack: ExitStack, recorder: Recorder | None) -> bool:
        """Prepare a step, until the stack is closed. Says whether it leaves its reset out."""
        env, simulator = self._outermost, self._simulator
        self._give_state()
        stack.callback(self._take_state)
        is_usual = resets_as_usual(env)
        if recorder is not None:
            is_same = innermost(env)._env is simulator and self._sources.are_unchanged()
            if is_usual and is_same:
                stack.enter_context(_given(simulator, step=partial(self._step, recorder)))
                stack.enter_context(_given(simulator.world, **self._collisions.methods()))
            else:
                recorder.refuse("a part of the VMAS env has been replaced")
        if self._resets and is_usual:
            stack.enter_context(_given(env, maybe_reset=_unchanged))
        return self._resets and is_usual

    def _step(self, recorder: Recorder, actions: Any) -> Any:
        """VMAS's step. Its generators are swapped in as ever, but the trace sees only the draws."""
        with recorder.paused():
            recorder.on_undo.append(partial(self._put_back, self._states[1:]))
            outer = _generator_states()
            _set_generator_states(self._states)
        try:
            with recorder.drawing_from(self._generator):
                return type(self._simulator).step.__wrapped__(self._simulator, actions)
        finally:
            with recorder.paused():
                old, self._states[:] = self._states[:], _generator_states()
                _set_generator_states(outer)
                if old[2] != self._states[2] or not all(
                    map(np.array_equal, old[1], self._states[1])
                ):
                    recorder.refuse("the scenario's step draws from NumPy or `random`")

    def _put_back(self, samplers: list[Any]) -> None:
        self._states[1:] = samplers

    def _take_state(self) -> None:
        self._generator.set_state(self._states[0])

    def _give_state(self) -> None:
        self._states[0] = self._generator.get_state()


@contextmanager
def _given(owner: object, **methods: Any) -> Iterator[None]:
    """Inside, the object has these in place of its class's methods."""
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(owner)[name]


def _unchanged(data: TensorDictBase) -> TensorDictBase:
    return data


def _generator_states() -> list[Any]:
    return [torch.get_rng_state(), np.random.get_state(), random.getstate()]


def _set_generator_states(states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
