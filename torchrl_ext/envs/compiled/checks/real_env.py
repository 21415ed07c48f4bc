"""Makes one step or reset of the real env, from a row's state and with a row's draws."""

from __future__ import annotations

import threading
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS, Key
from torchrl_ext.envs.compiled.python.heap import LISTS, is_numeric, own_names, own_value
from torchrl_ext.envs.compiled.python.objects import CONTENTS
from torchrl_ext.envs.compiled.python.values import MISSING
from torchrl_ext.envs.compiled.samplers.stand_ins import FIRST_SEED, InThisThread
from torchrl_ext.envs.compiled.state.forms import readable
from torchrl_ext.envs.compiled.state.layout import Layout
from torchrl_ext.envs.compiled.state.placeholders import Unknown
from torchrl_ext.envs.compiled.state.rows import Misfit
from torchrl_ext.envs.compiled.state.world import World, holds_values, set_value
from torchrl_ext.envs.extras import OWN_REWARD
from torchrl_ext.envs.gym.single import GymnasiumEnv

Arrays = dict[Key, np.ndarray]
MAX_WATCHED_BYTES = 1 << 20
_SWAPPING = threading.RLock()


class RealEnv:
    """The world's env in `make_env`'s adapter, which converts actions and results as usual."""

    def __init__(self, world: World, adapter: GymnasiumEnv) -> None:
        self.world, self._adapter = world, adapter
        self._watched: list[tuple[Any, str, Any]] = []
        self._tables: list[tuple[Any, Any, Any]] = []  # Globals that can change in place.

    def run(
        self,
        source: Layout,
        target: Layout,
        inputs: Arrays,
        outputs: Arrays,
        unknowns: list[Unknown] | None = None,
    ) -> None:
        """Each array has one row. It is a step if the outputs have a reward.

        Raises:
            Misfit: The state that it leaves cannot be kept.
        """
        adapter = self._adapter
        results = {key: x for key, x in outputs.items() if key not in (FLOATS, INTEGERS, FAULT)}
        with _SWAPPING:
            source.restore(inputs[FLOATS][0], inputs[INTEGERS][0], unknowns)
            with self._drawing_from_the_stream(), np.errstate(all="ignore"):
                if ("reward",) in outputs:
                    actions = {entry.key: inputs[entry.key] for entry in adapter.action_entries}
                    adapter.step_into(actions.get(("action",), actions), results)
                else:
                    adapter.seed_each([None if source is target else FIRST_SEED])
                    adapter.reset_into(np.ones(1, bool), results)
                    if (OWN_REWARD,) in results:
                        results[OWN_REWARD,][:] = 0
                target.capture(outputs[FLOATS][0], outputs[INTEGERS][0])

    def watch(self) -> None:
        """Note all that is no state, for `check_unchanged`."""
        self.world.rewind()
        owned = self.world.owned.values()
        self._watched = [(x, path, _look(x)) for x, path in owned if holds_values(x)]
        shared = (x for x in self.world.shared_reads.values() if not self.world.owns(x[2]))
        self._tables = [
            (key, x, _look(x)) for _, key, x in shared if is_numeric(x) or type(x) in LISTS
        ]

    def check_unchanged(self) -> None:
        """Code that was left to the real env may write where the compiler has seen no write."""
        known = self.world.places.keys() | self.world.generators.keys()
        for owner, path, before in self._watched:
            after = _look(owner)
            for key in before.keys() | after.keys():
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if not (
                    old is new or (key is CONTENTS and old == new) or (id(owner), key) in known
                ):
                    name = "" if key is CONTENTS else f" ({key})"
                    raise Misfit(f"{readable(path)}{name} has changed, which was not foreseen")

    def changed_global(self) -> str | None:
        for holder, key, value in self.world.shared_reads.values():
            if _held(holder, key) is not value and not self.world.stand_ins.of(value):
                new = _held(holder, key)
                if not (
                    type(new) is type(value) in (int, float, str, tuple)
                    and repr(new) == repr(value)
                ):
                    return str(key)
        return next((str(key) for key, x, before in self._tables if _look(x) != before), None)

    @contextmanager
    def _drawing_from_the_stream(self) -> Iterator[None]:
        world = self.world
        with ExitStack() as swaps:
            for holder, key in world.generators.values():
                real = _held(holder, key)
                if (stand_in := world.stand_ins.of(real)) is not None:
                    is_own = world.owns(holder) or key == "_np_random"
                    set_value(holder, key, stand_in if is_own else InThisThread(stand_in, real))
                    swaps.callback(set_value, holder, key, real)
            yield


def _held(holder: Any, key: Any) -> Any:
    if isinstance(holder, list):
        return holder[key] if key < len(holder) else MISSING
    if isinstance(holder, type | types.ModuleType | types.CellType):
        return getattr(holder, key, MISSING)
    return own_value(holder, key)


def _look(owner: Any) -> dict[Any, Any]:
    if is_numeric(owner):
        is_watched = owner.base is None and owner.nbytes <= MAX_WATCHED_BYTES
        return {CONTENTS: owner.tobytes()} if is_watched else {}
    if isinstance(owner, dict) or not hasattr(owner, "__len__") or hasattr(owner, "__dict__"):
        return {name: own_value(owner, name) for name in own_names(owner)}
    return {CONTENTS: list(map(id, owner))}
