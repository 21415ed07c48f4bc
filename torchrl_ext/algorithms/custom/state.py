"""The attributes of a user's algorithm in a checkpoint.

Data is saved whole. An object cannot be rebuilt, so its state goes into the one that `setup` has
made in its place.
"""

from __future__ import annotations

import copy
import enum
import random
import sys
import types
import warnings
from collections import deque, namedtuple
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_ext.algorithms.custom.weights import Adam
from torchrl_ext.envs.state import MAX_DEPTH
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import is_installed, is_library
from torchrl_ext.jit import Machinery

GIVEN = ("config", "agent", "ranks", "progress", "_optimizer_steps")
# Each is the only key of a dict that stands for such a value.
OBJECT, FIELDS, FRAMES, SET, LEFT = "an object", "its fields", "a TensorDict", "a set", "left out"
MEMBER, NAMED = "a member of an enum", "a named tuple"
# Beside the attributes: the names of those that were assigned anew, and changes to the config.
ASSIGNED, KEYS = "assigned anew", "changed keys"
_OPTIMISING = Adam | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler
_GENERATORS = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


class _NotMade(Exception):
    """A saved object has no counterpart."""


def save(algorithm: Any) -> dict[str, Any]:
    driver, found = algorithm._driver, _attributes(algorithm)
    state = _saved_items(found, _of_the_trainer(algorithm), 0)
    keys = vars(algorithm.config).items()
    changed = {name: x for name, x in keys if repr(x) != repr(driver.first_keys.get(name))}
    state[ASSIGNED] = [name for name in state if found[name] is not driver.first.get(name)]
    return state | {KEYS: _saved_items(changed, set(), 0)}


def load(algorithm: Any, state: dict[str, Any]) -> None:
    device, state = algorithm.ranks.device.torch, dict(state)
    assigned = state.pop(ASSIGNED, ())
    _Loader(device, "config")(vars(algorithm.config), state.pop(KEYS, {}))
    for name, saved in state.items():
        try:
            loader = _Loader(device, name, in_place=name not in assigned)
            vars(algorithm)[name] = loader(vars(algorithm).get(name), saved)
        except _NotMade:
            warnings.warn(
                f"torchrl_ext: self.{name} starts anew, as it held an object that setup() has not "
                "made. Make that there, or restore it in a load_state_dict of your own.",
                stacklevel=2,
            )


def weights_in(algorithm: Any) -> dict[tuple[Any, ...], Any]:
    """What it learns beside the agent, by path: networks, and tensors that need a gradient."""
    return {
        path: value
        for path, value in _walk(algorithm)
        if isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.requires_grad)
    }


def held_by(optimizer: Any) -> list[Tensor]:
    if isinstance(optimizer, Adam):
        return list(optimizer.flat.parameters)
    return [each for group in optimizer.param_groups for each in group["params"]]


def optimizers_in(algorithm: Any) -> list[Any]:
    return [x for _, x in _walk(algorithm) if isinstance(x, torch.optim.Optimizer | Adam)]


def load_learnt(algorithm: Any, state: dict[str, Any]) -> None:
    """For `init_from`: only its weights, and other objects but optimisers, such as normalisers."""
    device = algorithm.ranks.device.torch
    for path, own in list(_walk(algorithm)):
        is_weight = isinstance(own, Tensor) and own.requires_grad
        if is_weight or (_has_state(own) and not isinstance(own, _OPTIMISING)):
            saved = _at(state, path)
            if saved is not None:
                _Loader(device, _named(path))(own, saved)


def _attributes(algorithm: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(algorithm).items() if name not in GIVEN}


def _of_the_trainer(algorithm: Any) -> set[int]:
    """The ids of what is saved elsewhere, or belongs to the run's settings."""
    agent = algorithm.agent
    given = (algorithm, algorithm.config, algorithm.ranks, algorithm._driver.sizes)
    return set(map(id, (*given, *agent.modules(), *agent.parameters(), *agent.buffers())))


def _has_state(value: Any) -> bool:
    is_data = isinstance(value, type | TensorDictBase)
    return not is_data and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _items(value: Any) -> dict[Any, Any] | None:
    """What a container holds, or an object that is the user's or has arrays."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    fields = getattr(value, "__dict__", None)
    is_opaque = isinstance(
        value,
        type | enum.Enum | types.ModuleType | Tensor | TensorDictBase | Machinery | _GENERATORS,
    )
    if not isinstance(fields, dict) or is_opaque or _has_state(value):
        return None
    module = sys.modules.get(type(value).__module__)
    is_users = not (is_library(type(value).__module__) or (module and is_installed(module)))
    has_arrays = any(isinstance(each, Tensor | np.ndarray) for each in fields.values())
    return fields if is_users or has_arrays else None


def _walk(algorithm: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    seen = _of_the_trainer(algorithm)
    waiting: deque[Any] = deque(((name,), x) for name, x in _attributes(algorithm).items())
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield path, value
            waiting += (((*path, key), item) for key, item in (_items(value) or {}).items())


def _saved_items(items: dict[Any, Any], outer: set[int], depth: int) -> dict[Any, Any]:
    saved = {key: _saved(item, outer, depth + 1) for key, item in items.items()}
    return {key: item for key, item in saved.items() if not _is(item, LEFT)}


def _saved(value: Any, outer: set[int], depth: int) -> Any:
    """`outer` has the ids of the containers around it, too."""
    if depth > MAX_DEPTH // 2:
        raise UsageError(f"An attribute of the algorithm is nested deeper than {MAX_DEPTH // 2}.")
    if id(value) in outer:
        return {LEFT: None}
    if isinstance(value, np.ndarray | np.generic):
        return value if value.dtype.kind in "biuf" else {LEFT: None}
    if value is None or isinstance(value, Tensor) or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return {MEMBER: value.name}
    if isinstance(value, TensorDictBase):
        return {FRAMES: (dict(value.items(True, True)), list(value.shape))}
    if isinstance(value, set) and all(type(each) in (int, float, str, tuple) for each in value):
        return {SET: list(value)}
    if isinstance(value, _GENERATORS):
        return {OBJECT: _generator_state(value)}
    if _has_state(value):
        return {OBJECT: value.state_dict()}
    items, outer = _items(value), outer | {id(value)}
    if items is None or not all(
        isinstance(k, int | float | str | tuple | np.generic) for k in items
    ):
        return {LEFT: None}
    if isinstance(value, list | tuple | deque):
        saved = [_saved(item, outer, depth + 1) for item in value]
        fields = getattr(value, "_fields", None)
        if fields is not None:
            return {NAMED: (type(value).__name__, fields, saved)}
        return tuple(saved) if isinstance(value, tuple) else saved
    named = _saved_items(items, outer, depth)
    return named if isinstance(value, dict) else {FIELDS: named}


class _Loader:
    """Loads one attribute.

    Args:
        device: For tensors that have no counterpart.
        name: The attribute's, for messages.
        in_place: False if it had been assigned anew. What `setup` has put there may then be a
            constant of the user's, which must stay as it is.
    """

    def __init__(self, device: torch.device, name: str, in_place: bool = True) -> None:
        self._device, self._name, self._in_place = device, name, in_place

    def __call__(self, own: Any, saved: Any) -> Any:
        """What takes the place of `own`."""
        if _is(saved, LEFT):
            return own
        if _has_state(own) and saved is not None:
            try:
                own.load_state_dict(saved[OBJECT] if _is(saved, OBJECT) else saved)
            except (RuntimeError, ValueError, KeyError) as error:
                raise _misfit(self._name, " ".join(str(error).split())) from error
            return own
        if _is(saved, OBJECT):
            return _loaded_generator(own, saved[OBJECT])
        if _is(saved, MEMBER) or _is(saved, FIELDS):
            return self._object(own, saved)
        if _is(saved, FRAMES):
            return TensorDict(*saved[FRAMES]).to(getattr(own, "device", None) or self._device)
        if _is(saved, SET):
            return set(saved[SET])
        if _is(saved, NAMED):
            name, fields, items = saved[NAMED]
            kind = (
                type(own) if getattr(own, "_fields", None) == fields else _named_tuple(name, fields)
            )
            return kind(*self._items(own, items))
        if isinstance(saved, Tensor):
            return self._tensor(own, saved)
        if isinstance(saved, dict):
            own = self._container(own, dict, {})
            own.update({key: self(own.get(key), item) for key, item in saved.items()})
            return own
        if isinstance(saved, tuple):
            return tuple(self._items(own, saved))
        if isinstance(saved, list):
            items, own = self._items(own, saved), self._container(own, list | deque, [])
            own.clear()
            own.extend(items)
            return own
        return saved

    def _container(self, own: Any, kind: Any, empty: Any) -> Any:
        if not isinstance(own, kind):
            return empty
        return own if self._in_place else copy.copy(own)

    def _items(self, own: Any, saved: Any) -> list[Any]:
        before = dict(enumerate(own)) if isinstance(own, list | tuple | deque) else {}
        return [self(before.get(i), item) for i, item in enumerate(saved)]

    def _object(self, own: Any, saved: dict[str, Any]) -> Any:
        if MEMBER in saved and isinstance(own, enum.Enum):
            return type(own)[saved[MEMBER]]
        if MEMBER in saved or _items(own) is None or not hasattr(own, "__dict__"):
            raise _NotMade
        own = own if self._in_place else copy.copy(own)
        vars(own).update(self(vars(own), saved[FIELDS]))
        return own

    def _tensor(self, own: Any, saved: Tensor) -> Tensor:
        if not isinstance(own, Tensor):
            return saved.to(self._device)
        is_weight = own.requires_grad and own.is_leaf
        if is_weight and own.shape != saved.shape:
            raise _misfit(self._name, f"it is {list(saved.shape)} there and {list(own.shape)} here")
        fits = own.shape == saved.shape and own.dtype == saved.dtype and 0 not in own.stride()
        if is_weight or (fits and self._in_place):
            own.detach().copy_(saved)
            return own
        return saved.to(own.device)


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _loaded_generator(own: Any, state: Any) -> Any:
    if isinstance(own, np.random.Generator):
        own.bit_generator.state = state
    elif isinstance(own, random.Random):
        own.setstate(state)
    elif isinstance(own, torch.Generator | np.random.RandomState):
        own.set_state(state)
    else:
        raise _NotMade
    return own


def _at(saved: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if _is(saved, FIELDS) or _is(saved, NAMED):
            saved = saved[FIELDS] if FIELDS in saved else saved[NAMED][-1]
        saved = (_items(saved) or {}).get(key)
    return saved


def _is(saved: Any, kind: str) -> bool:
    return isinstance(saved, dict) and saved.keys() == {kind}


def _named(path: tuple[Any, ...]) -> str:
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])


def _misfit(name: str, why: str) -> UsageError:
    return UsageError(
        f"What was saved of self.{name} does not fit it: {why:.400}. Give it the sizes that it was "
        "trained with, or another name so that it starts anew."
    )
