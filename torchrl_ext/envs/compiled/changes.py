"""What the trainer does to envs between steps. The compiler reads it like their own code."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from torch.utils._pytree import tree_flatten, tree_unflatten

from torchrl_ext.envs import state
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import DOUBLE
from torchrl_ext.envs.compiled.graph.program import Key
from torchrl_ext.envs.compiled.python.context import reason
from torchrl_ext.envs.compiled.python.dispatch import call
from torchrl_ext.envs.compiled.python.heap import is_numeric, lift
from torchrl_ext.envs.compiled.python.objects import Array
from torchrl_ext.envs.compiled.python.values import Number, Opaque, storage
from torchrl_ext.envs.compiled.rules.written import boundary as written
from torchrl_ext.envs.compiled.state.layout import as_value
from torchrl_ext.envs.compiled.state.rows import MAX_STORED
from torchrl_ext.envs.first_lengths import no_time_limit

GIVEN: Key = ("_given",)  # The input of a change.


class Change(NamedTuple):
    """Something that is done to all envs.

    Attributes:
        make: Does it, while the compiler reads.
        given: A row of floats for each env, which `make` reads from `GIVEN`.
        setting: The attribute that it sets, if that is likely to be set again.
    """

    make: Callable[[], Any]
    given: np.ndarray
    setting: str | None = None


def setting(env: Any, count: int, name: str, value: Any) -> Change:
    layer, own = state.layer_with(env, name), copy.deepcopy(value)

    def make() -> None:
        call(setattr, lift(layer), name, as_value(own, name, {}, _unusable))

    return Change(make, np.zeros((count, 1)), name)


def aging(env: Any, shares: np.ndarray) -> Change:
    limits = tuple(x for x in state.layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit))
    if not limits:
        raise no_time_limit(env.unwrapped)
    return Change(lambda: call(written.age, lift(limits), _given(0, 0.0)), shares.reshape(-1, 1))


def loading(env: Any, saved: list[dict[str, Any]], frozen: bool) -> Iterator[Change]:
    """One for each statistic or `load_state_dict`, and for each structure that its values have."""
    groups: dict[Any, tuple[Any, Any, dict[int, list[Any]]]] = {}
    for row, each in enumerate(saved):
        attributes, loaders = state.loading(env, each, frozen)
        loads: list[Any] = [(setattr, (owner, name), value) for owner, name, value in attributes]
        loads += [(loader, (), value) for loader, value in loaders]
        for function, args, value in loads:
            leaves, structure = tree_flatten(value)
            key = function, id(args[0]) if args else None, args[1:], repr(structure)
            new = partial(_load, function, args), structure, dict[int, list[Any]]()
            groups.setdefault((key, *map(_kind, leaves)), new)[2][row] = leaves
    for load, structure, rows in groups.values():
        yield _loading_rows(load, structure, rows, len(saved))


def _loading_rows(load: Any, structure: Any, rows: dict[int, list[Any]], count: int) -> Change:
    """Numbers in which these envs differ are given, so that one reading serves them all."""
    first = next(iter(rows.values()))
    columns, starts = [np.ones((len(rows), 1))], {}
    for i, leaf in enumerate(first):
        if _fits_floats(leaf):
            values = np.array([np.ravel(leaves[i]) for leaves in rows.values()], float)
            if (values != values[0]).any():
                starts[i] = sum(each.shape[1] for each in columns)
                columns.append(values)
    given = np.zeros((count, sum(each.shape[1] for each in columns)))
    given[list(rows)] = np.concatenate(columns, 1)

    def make() -> None:
        leaves = [object() if i in starts else leaf for i, leaf in enumerate(first)]
        known = {id(leaves[i]): _given(start, first[i]) for i, start in starts.items()}
        value = as_value(tree_unflatten(leaves, structure), "the saved state", known, _unusable)
        load(len(rows) == count or _given(0, True), value)

    return Change(make, given)


def _load(function: Any, args: tuple[Any, ...], is_meant: Any, value: Any) -> None:
    call(written.load, is_meant, lift(function), (*map(lift, args), value))


def _unusable(name: str, value: Any) -> Opaque:
    return Opaque(
        reason(
            f"The {type(value).__name__} in {name} cannot be given to a compiled env. Give it "
            "numbers, text, NumPy arrays or plain objects of those, with integers below 2^53."
        )
    )


def _fits_floats(leaf: Any) -> bool:
    if not (is_numeric(leaf) or isinstance(leaf, int | float | np.number | np.bool_)):
        return False
    return np.asarray(leaf).dtype.kind == "f" or bool(np.all(np.abs(leaf) <= MAX_STORED))


def _kind(leaf: Any) -> Any:
    """Equal for values that the same columns can hold."""
    if _fits_floats(leaf):
        return type(leaf), np.asarray(leaf).dtype, np.shape(leaf)
    return leaf if isinstance(leaf, str | int | None) else id(leaf)


def _given(start: int, like: Any) -> Any:
    """The number or the array that lies in the given columns from `start` on."""
    dtype = np.asarray(like).dtype
    node = build.cast(build.read(GIVEN, start, np.size(like), DOUBLE), storage(dtype))
    return Array.of(node, dtype, like.shape) if is_numeric(like) else Number(node, type(like))
