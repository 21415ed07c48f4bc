"""Traces through a VMAS env, and leaves only its scenario's resets to Python.

A scenario resets one env at a time, often in loops that draw until a position is free. So the
traced step leaves the reset out and stops the run, as that of a `SerialEnv` does. Python resets the
envs that have ended, and the next step begins with the rest: new observations, and the transforms.
The collisions are changed only while a step is traced, so audits compare with VMAS's own.
Uses the wrapper's private `_env`, and a transform's `_reset_env_preprocess`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, Transform, TransformedEnv, VmasEnv, VmasWrapper

from torchrl_ext.collectors.parents import release_statistics_locks
from torchrl_ext.collectors.step import EnvStep
from torchrl_ext.collectors.stops import STOP, mark_stop, resets_as_usual, with_or_without_stop
from torchrl_ext.collectors.vmas.collisions import Collisions
from torchrl_ext.collectors.vmas.generators import Generators, unrecorded
from torchrl_ext.collectors.vmas.sources import Sources, is_known_reset
from torchrl_ext.devices import CPU
from torchrl_ext.envs.state import plain, restored
from torchrl_ext.envs.unwrapping import innermost, nested_envs, overrides, transforms_of
from torchrl_ext.fusion import FusedLoop, Recorder, SavedState, Step

_BEGUN = "_reset_begun"  # In the carry, once the scenario has reset the envs that ended.
_INSIDE = "._env."  # In the path of all that belongs to VMAS.


class Vmas:
    """A VMAS env whose step is traced. It serves the planner as a `Boundary` does.

    Args:
        step: The step.
        env: Its env, with any transforms.

    Attributes:
        specs: What the step uses besides the env.
        roots: The objects that get other methods during a trace. A walk that had left them out
            for their size would find them only then, and take those methods for their own.
    """

    def __init__(self, step: EnvStep, env: EnvBase) -> None:
        self._step, self._outermost, self._wrapper = step, env, innermost(env)
        self._simulator = simulator = self._wrapper._env
        self._generators, self._sources = Generators(simulator), Sources(simulator)
        self._collisions = Collisions(simulator)
        self._loop: FusedLoop
        self.specs = [self._generators.generator]
        self.roots = {"env._env.world": simulator.world, "env._env": simulator}
        for each in nested_envs(env):  # Otherwise the first reset fills these, and ends all traces.
            _ = each.reset_keys, each.done_keys_groups, each._simple_done

    @staticmethod
    def is_in(env: EnvBase) -> bool:
        return type(innermost(env)) in (VmasEnv, VmasWrapper)

    @staticmethod
    def obstacle(env: EnvBase, exact: bool) -> str | None:
        """Why the step of a VMAS env is not to be traced, if there is a reason."""
        base = innermost(env)
        if exact:  # How torch rounds an element depends on its place, and so on the other pairs.
            return "VMAS's traced collisions are not bit-equal to its own"
        if base._env.device != CPU.torch:
            return "VMAS is traced only on the CPU"
        if not resets_as_usual(env) or overrides(base, VmasWrapper, "_step", "_reset"):
            return f"{type(base).__name__} is stepped or reset in a way of its own"
        return Sources(base._env).obstacle()

    def attach(self, loop: FusedLoop) -> None:
        self._loop, loop.is_simulators = loop, lambda path: _INSIDE in path
        loop.other_ending = with_or_without_stop if self._step.resets else None

    def refresh(self) -> bool:
        return False

    def fingerprint(self) -> Hashable:
        return None

    def seals(self, value: object) -> bool:
        return self._generators.own(value)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the graph's generator has VMAS's state."""
        self._generators.take()
        try:
            yield
        finally:
            self._generators.give()

    def begin_reset(self, carry: TensorDictBase) -> TensorDictBase | None:
        """Have the scenario reset some envs after a stop. None if TorchRL is to do it all."""
        env, simulator = self._outermost, self._simulator
        data = carry.exclude(STOP)
        if not (self._step.resets and self._is_unchanged() and _resets_base_first(env)):
            return None
        if not env.any_done(marked := data.copy()):
            return None
        ended = marked.get("_reset").reshape(-1).nonzero().reshape(-1).tolist()
        if len(ended) == simulator.num_envs:  # VMAS has another way for that.
            return None
        with self._generators.swapped_in():
            for index in ended:
                type(simulator).reset_at.__wrapped__(simulator, index, return_observations=False)
        return data.set(_BEGUN, data.empty())

    def finish_reset(self, carry: TensorDictBase) -> TensorDictBase:
        """Do the rest of a reset, if one has begun."""
        if carry.get(_BEGUN, None) is None:
            return carry

        def observe(*_: object, **__: object) -> TensorDictBase:
            with _given(self._simulator, reset=lambda **_: None):
                return _own_reset()(self._wrapper)

        with _given(self._wrapper, _reset=observe):
            return self._step.resume(carry.exclude(_BEGUN))

    def save(self, state: SavedState, wanted: Callable[[str, Tensor], bool]) -> dict[str, Any]:
        """`state.save`, with what only resets use: the other generators, and Python's values."""
        with self.running():
            saved = state.replacing(_INSIDE).save(wanted)
        own = {"samplers": self._generators.samplers(), "digest": state.digest(_INSIDE)}
        own["scenario"] = plain(state.samplers(_INSIDE), "the scenario's generators")
        return {**saved, "vmas": own}

    def restore(self, state: SavedState, saved: dict[str, Any]) -> bool:
        """Says whether it could. It cannot if a reset has left other values in Python."""
        if saved.get("vmas", {}).get("digest") != state.digest(_INSIDE):
            return False
        with self.running():
            state.restore(copy.deepcopy(saved))  # The env keeps these tensors, and writes them.
        self._generators.load_samplers(saved["vmas"]["samplers"])
        state.restore_samplers(restored(saved["vmas"]["scenario"]))
        return True

    def around(self, step: Step) -> Step:
        """The step with a stop in place of a reset. A trace of it has no needless branch."""
        env = self._outermost

        def hooked(carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
            recorder, stack = self._loop.recording, ExitStack()
            try:
                with unrecorded(recorder):
                    self._hook(stack, recorder)
                    stops = self._step.resets and resets_as_usual(env)
                carry = self.finish_reset(carry)
                if not stops:
                    return step(carry)
                with _given(env, maybe_reset=lambda data: data):
                    row, following = step(carry)
            finally:
                with unrecorded(recorder):
                    stack.close()
            return row, mark_stop(following) if _any_done(env, following) else following

        return hooked

    def _hook(self, stack: ExitStack, recorder: Recorder | None) -> None:
        """Prepare a step, until the stack is closed."""
        self._generators.give()
        stack.callback(self._generators.take)
        if recorder is None:
            return
        stack.callback(release_statistics_locks, self._outermost)  # A refusal breaks a trace off.
        if not self._is_unchanged():
            recorder.refuse("a part of the VMAS env has been replaced")
            return
        names = ("step", "get_from_scenario")
        calls = {name: partial(self._call, recorder, name) for name in names}
        stack.enter_context(_given(self._simulator, **calls))
        stack.enter_context(_given(self._simulator.world, **self._collisions.methods()))

    def _call(self, recorder: Recorder, name: str, *args: Any, **kwargs: Any) -> Any:
        method = getattr(type(self._simulator), name).__wrapped__
        with self._generators.swapped_in(recorder):
            return method(self._simulator, *args, **kwargs)

    def _is_unchanged(self) -> bool:
        env, base = self._outermost, self._wrapper
        if innermost(env) is not base or base._env is not self._simulator:
            return False
        is_usual = resets_as_usual(env) and not overrides(base, VmasWrapper, "_step", "_reset")
        return is_usual and self._sources.are_unchanged()


def _any_done(env: EnvBase, data: TensorDictBase) -> bool:
    """With one guard, as `other_ending` needs."""
    ended = torch.zeros((), dtype=torch.bool, device=CPU.torch)
    for key in env.done_keys:
        if (flags := data.get(key, None)) is not None:
            ended = ended | flags.any().to(CPU.torch)
    return bool(ended)


def _resets_base_first(env: EnvBase) -> bool:
    """Whether a reset begins with that of the base env, for the envs that have ended."""
    *outer, base = nested_envs(env)
    return (
        env.reset_keys == ["_reset"]
        and is_known_reset(_own_reset())
        and not overrides(base, VmasWrapper, "reset")
        and not any(overrides(each, TransformedEnv, "reset", "_reset") for each in outer)
        and not any(map(_prepares_resets, transforms_of(env)))
    )


def _own_reset() -> Any:
    return vars(VmasWrapper)["_reset"]


def _prepares_resets(transform: Transform) -> bool:
    name = "_reset_env_preprocess"
    return getattr(getattr(transform, name), "__func__", None) is not getattr(Transform, name)


@contextmanager
def _given(owner: object, **methods: Any) -> Iterator[None]:
    """Inside, the object has these in place of its class's methods."""
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(owner)[name]
