"""Cuts a simulator out of the step, so that Python calls it and a graph runs all the rest."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, cast

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform, VecGymEnvTransform

from torchrl_ext.collectors.boundaries.arguments import applying_changes, reporting_changes
from torchrl_ext.collectors.boundaries.restarts import allow_restart
from torchrl_ext.collectors.boundaries.shortcuts import find_shortcut, fingerprint
from torchrl_ext.envs.gym.provenance import is_gymnasiums_own
from torchrl_ext.envs.unwrapping import innermost, transforms_of
from torchrl_ext.fusion import (
    FusedLoop,
    HostCallback,
    Key,
    Shortcut,
    Snapshot,
    Step,
    Unfusable,
    is_library,
    locate,
    quiet_subclass,
)

ENGINES = frozenset({"jax", "jaxlib", "mujoco", "mujoco_warp", "newton", "warp"})


class Boundary:
    """An env whose state stays in Python, and the methods through which a step may use it.

    While Python runs a step, the env is of a subclass that turns those methods into callbacks,
    and that reports any other use of its state, which a graph would freeze.

    Attributes:
        specs: What the step may read of the env, as of the last `refresh`.
    """

    def __init__(self, env: EnvBase, helper: Transform | None = None) -> None:
        self.env = env
        self.helper = helper  # A transform that belongs to the simulator.
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._loop: FusedLoop
        self._interface = _interface()
        self._plain = cast(Any, type(env))
        self._watched = _watched(self._plain)  # Made here, where no trace is watching.
        self.specs: list[Composite] = []
        self.refresh()

    def refresh(self) -> bool:
        """Catch up with the env. Says whether it has other specs, as when it was started again."""
        specs = [self.env.input_spec, self.env.output_spec]
        if list(map(id, specs)) == list(map(id, self.specs)):
            return False
        self.specs[:] = specs
        _ = self.env._step_mdp  # It is cached, so only one trace would have the ops that make it.
        allow_restart(innermost(self.env))
        return True

    @property
    def sealed(self) -> tuple[object, ...]:
        """Copies of the helper, in other transforms' parents, share its memo."""
        return (self.env,) if self.helper is None else (self.env, self.helper, self.helper._memo)

    def attach(self, loop: FusedLoop) -> None:
        self._loop = loop
        loop.callbacks_reach = functools.partial(reachable_tensors, [self.env])

    def call(self, callback: HostCallback, data: TensorDictBase) -> TensorDictBase:
        return applying_changes(functools.partial(self._loop.call, callback), data)

    def seals(self, value: object) -> bool:
        return value is self.env or (
            self.helper is not None and (value is self.helper or value is self.helper._memo)
        )

    def fingerprint(self) -> Hashable:
        """Changes when the user changes what traces assume about the env."""
        return *map(id, self.specs), fingerprint(self.env)

    def around(self, step: Step) -> Step:
        """The step, with the env's methods turned into callbacks."""

        def hooked(carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
            self.hook()
            try:
                return step(carry)
            finally:
                self.unhook()

        return hooked

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lift the hooks, if they are on, while the simulator itself runs."""
        hooked = "_boundary" in vars(self.env)
        if hooked:
            self.unhook()
        try:
            yield
        finally:
            if hooked:
                self.hook()

    def hook(self) -> None:
        vars(self.env)["_boundary"] = self
        object.__setattr__(self.env, "__class__", self._watched)
        if self.helper is not None:
            vars(self.helper).update(_step=_second, _reset=_second)

    def unhook(self) -> None:
        object.__setattr__(self.env, "__class__", self._plain)
        del vars(self.env)["_boundary"]
        if self.helper is not None:
            del vars(self.helper)["_step"], vars(self.helper)["_reset"]

    def look_up(self, name: str) -> Any:
        """What the step gets when it asks the env for an attribute."""
        if name in self._hooks:
            return self._hooks[name]
        caller, member = sys._getframe(2), getattr(self._plain, name, None)
        if name == "__dict__":
            foreign = not is_library(caller.f_globals.get("__name__"))
        elif name not in self._interface:
            own = vars(self.env)
            stores = (own, own["_buffers"], own["_parameters"], own["_modules"])
            foreign = member is not None or any(name in store for store in stores)
        elif isinstance(member, property) and is_library(member.fget.__module__):
            with self.opened():  # Such as a spec, which may be kept in a private attribute.
                return getattr(self.env, name)
        else:
            foreign = False
        if foreign:
            self._loop.refuse(f"{locate(caller)} uses {name!r} of an env that Python steps")
        return self._plain.__getattribute__(self.env, name)


class Simulator(Boundary):
    """The env under the transforms, reached through `_step` and `_reset`."""

    def __init__(self, env: EnvBase) -> None:
        nearest = next(iter(transforms_of(env)), None)
        super().__init__(innermost(env), nearest if type(nearest) is VecGymEnvTransform else None)
        self._hooks = {name: _Method(self, name).hook for name in ("_step", "_reset")}


class WholeEnv(Boundary):
    """The env with its transforms, reached through `step_and_maybe_reset`."""

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        self._hooks = {"step_and_maybe_reset": _Transition(self, "step_and_maybe_reset").hook}


class _EnvCallback(HostCallback):
    """A method of the env that Python calls. A step gets a subclass's `hook` in its place."""

    def __init__(self, boundary: Boundary, name: str) -> None:
        self._boundary, self._name = boundary, name

    def __str__(self) -> str:
        return f"{type(self._boundary.env).__name__}.{self._name}"

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        return reporting_changes(self._invoke, data)

    def _invoke(self, data: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError

    def shortcut(self, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]) -> Shortcut | None:
        boundary = self._boundary
        return find_shortcut(boundary.env, self._name, boundary.helper, inputs, outputs, self)


class _Method(_EnvCallback):
    def hook(self, data: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        if data is None or options:
            self._boundary._loop.refuse(f"a transform calls {self} in an unusual way")
            return self._invoke(data, **options)
        return self._boundary.call(self, data)

    def _invoke(self, data: TensorDictBase | None, **options: Any) -> TensorDictBase:
        env, helper = self._boundary.env, self._boundary.helper
        with self._boundary.opened():
            result = getattr(env, self._name)(data, **options)
            if helper is None:
                return result
            env._complete_done(env.full_done_spec, result)
            return getattr(helper, self._name)(result.empty() if data is None else data, result)

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        with self._boundary.opened():
            return _zeros(self._boundary.env, with_reward=self._name == "_step")


class _Transition(_EnvCallback):
    def hook(self, data: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        result = self._boundary.call(self, data)
        stepped = result["stepped"]
        if "in place" in result:
            stepped = data.clear().update(stepped)
        return stepped, result["following"]

    def _invoke(self, data: TensorDictBase) -> TensorDictBase:
        own = data.copy()  # The result has all of its entries, so only writes are left to report.
        with self._boundary.opened():
            stepped, following = self._boundary.env.step_and_maybe_reset(own)
        result = TensorDict({"stepped": stepped, "following": following}, data.batch_size)
        return result.set("in place", data.empty()) if stepped is own else result

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        with self._boundary.opened():
            stepped = data.copy().set("next", _zeros(self._boundary.env, with_reward=True))
        return TensorDict({"stepped": stepped, "following": data}, data.batch_size)


class KeptTraces:
    """The base of what holds traces. Like a collector, it is no state of any step."""


def is_collector(value: object) -> bool:
    bases = type(value).__mro__  # `issubclass` is slow for abstract classes, and a walk asks often.
    return BaseCollector in bases or KeptTraces in bases


def reachable_tensors(envs: list[EnvBase]) -> list[Tensor] | None:
    """Where the envs' attributes and the globals of their methods lead. None if too far."""
    methods = [
        member
        for cls in dict.fromkeys(cls for env in envs for cls in type(innermost(env)).__mro__)
        for member in vars(cls).values()
        if type(member) is FunctionType and not is_library(member.__module__)
    ]
    try:
        found = Snapshot.of({"envs": envs}, _leads_nowhere)
        for method in methods:
            found.include(method.__code__, method.__globals__)
    except Unfusable:
        return None
    return found.tensors


def _leads_nowhere(value: object) -> bool:
    """An engine's objects lead to all of its code, and to none of the step's."""
    is_definition = issubclass(type(value), type | FunctionType)
    module = str((value if is_definition else type(value)).__module__)
    if module.startswith("gymnasium.") and is_gymnasiums_own(value):
        return True
    return is_collector(value) or module.partition(".")[0] in ENGINES


def _zeros(env: EnvBase, with_reward: bool) -> TensorDictBase:
    data = env.full_observation_spec.zero().update(env.full_done_spec.zero())
    return data.update(env.full_reward_spec.zero()) if with_reward else data


def _second(_: TensorDictBase, result: TensorDictBase) -> TensorDictBase:
    return result


@functools.cache
def _watched(plain: Any) -> type:
    def __getattribute__(env: EnvBase, name: str) -> Any:
        boundary = object.__getattribute__(env, "__dict__").get("_boundary")
        return boundary.look_up(name) if boundary else plain.__getattribute__(env, name)

    members = {"__getattribute__": __getattribute__, "__module__": plain.__module__}
    return quiet_subclass(plain, members)


@functools.cache
def _interface() -> frozenset[str]:
    """The attributes that every env has. They describe it, and hold none of its state."""
    methods = dict.fromkeys(("_step", "_reset", "_set_seed"), _second)
    bare = quiet_subclass(EnvBase, methods)()
    return frozenset({*dir(bare), *vars(bare), "_boundary", "_inplace_update", "__getattr__"})
