"""What the compiler assumes of an env, and no comparison from a row's state could show."""

from __future__ import annotations

import copy
import random
from collections import defaultdict
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.checks.verification import quietly
from torchrl_ext.envs.compiled.errors import Refusal
from torchrl_ext.envs.compiled.python.heap import is_pandas
from torchrl_ext.envs.compiled.samplers.stand_ins import GENERATORS
from torchrl_ext.envs.compiled.state.forms import readable
from torchrl_ext.envs.compiled.state.world import World, reachable

STEPS = 64


def check_numpy() -> None:
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        raise Refusal(
            f"Compiling an env needs NumPy 2, whose dtypes differ from those of {np.__version__}. "
            "Upgrade NumPy, or use make_env."
        )
    if "raise" in np.geterr().values():
        raise Refusal(
            "This env cannot be compiled while np.seterr makes NumPy raise. Leave that call out, "
            "and assert np.isfinite of your values."
        )


def check_views(world: World) -> None:
    """A DataFrame, or a view that NumPy's indexing cannot give, is taken for a constant."""
    changing = [x for x in world.places.values() if isinstance(x.owner, np.ndarray)]
    for value, path in world.owned.values() if changing else ():
        if is_pandas(value) and hasattr(value, "iloc"):
            value = value.to_numpy()
        elif not isinstance(value, np.ndarray) or world.is_state(value):
            continue
        for place in changing:
            if np.may_share_memory(value, place.owner):
                raise Refusal(
                    f"This env cannot be compiled. {readable(path)} views the memory of "
                    f"{readable(place.path)}, which changes. Index that array itself."
                )


def check_generators(spare: Any) -> None:
    """Compiled draws are independent, which those of two generators with one seed are not.

    It plays a real env, as they are often seeded in its first reset.
    """
    states: dict[str, list[Any]] = defaultdict(list)
    with quietly(), suppress(Exception):  # A random action may be illegal.
        spare.reset(seed=1)
        found = {path: x for x, path in reachable([spare], {}).values() if type(x) in GENERATORS}
        actions = copy.deepcopy(spare.action_space)
        for step in range(STEPS if len(found) > 1 else 0):
            for path, generator in found.items():
                states[path].append(_state(generator))
            if any(spare.step(actions.sample())[2:4]) or step == STEPS // 2:
                spare.reset()
    used = {path: {x for x, _ in each} for path, each in states.items() if len(set(each)) > 1}
    for a, b in combinations(used, 2):
        if used[a] & used[b]:
            raise Refusal(
                f"This env cannot be compiled. {readable(a)} and {readable(b)} have the same seed, "
                "so they draw the same numbers. Use one generator, and keep a draw that you need "
                "twice."
            )


def _state(generator: Any) -> tuple[Any, str]:
    """What tells its sequence from those of other seeds, and where in that it stands."""
    if isinstance(generator, random.Random):
        *key, position = generator.getstate()[1]
        return key[1], str(position)
    bits = getattr(generator, "bit_generator", None)
    state = (generator.get_state(legacy=False) if bits is None else bits.state)["state"]
    return str(state.get("inc", state.get("key", state))), str(state)
