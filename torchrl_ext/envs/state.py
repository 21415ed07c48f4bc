"""What an env has learnt or been told, apart from its episodes: for checkpoints and evaluation.

That is the running statistics of wrappers and transforms, and whatever the `state_dict` of an env
or a wrapper returns.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.envs import scaling
from torchrl_ext.envs.transform_state import load_transform
from torchrl_ext.envs.unwrapping import innermost, nested_envs
from torchrl_ext.errors import UsageError, nearest

MAX_DEPTH = 32
_NUMPY = "numpy value"  # The only key of a dict that stands for one.
_UNSAVED = "unsaved state"  # The only key of a dict that stands for a state which was refused.


def plain(value: Any, owner: str, depth: int = 0) -> Any:
    """A copy that a checkpoint can hold. `restored` turns it back."""
    if depth > MAX_DEPTH:
        raise UsageError(f"The state of {owner} is nested deeper than {MAX_DEPTH}.")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {_NUMPY: (torch.tensor(np.array(value)), isinstance(value, np.generic))}
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping | TensorDictBase):
        return {_plain_key(k, owner): plain(v, owner, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item, owner, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UsageError(
        f"The state of {owner} holds a {type(value).__name__}. A checkpoint takes numbers, text, "
        "arrays, tensors, and lists and dicts of them."
    )


def _plain_key(key: Any, owner: str) -> Any:
    return key.item() if isinstance(key, np.generic) else plain(key, owner)


def restored(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() != {_NUMPY}:
            return {name: restored(item) for name, item in value.items()}
        tensor, scalar = value[_NUMPY]
        array = tensor.numpy().copy()
        return array[()] if scalar else array
    if isinstance(value, list | tuple):
        return type(value)(map(restored, value))
    return value.clone() if isinstance(value, Tensor) else value


def own_state(state_dict: Callable[[], Any], owner: str) -> Any:
    """What a user's `state_dict` gives, as `plain` does. If it fails, the rest is still saved."""
    try:
        return plain(state_dict(), owner)
    except UsageError as error:
        return {_UNSAVED: (str(error), True)}
    except Exception as error:
        return {_UNSAVED: (f"The state_dict of {owner} raised {error!r}.", False)}


def load_own_state(load_state_dict: Callable[[Any], object], state: Any) -> None:
    if not _is_unsaved(state):
        load_state_dict(restored(state))


def unsaved_in(state: Any) -> Iterator[tuple[str, bool]]:
    """Why each `own_state` in it failed, and whether that was for what it held."""
    if _is_unsaved(state):
        yield state[_UNSAVED]
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from unsaved_in(item)


def _is_unsaved(state: Any) -> bool:
    return isinstance(state, dict) and _UNSAVED in state


def layers(env: Any) -> Iterator[Any]:
    """A Gymnasium env's wrappers from the outside in, and then the env."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from layers(env.env)
    elif hasattr(type(env), "inner_layers"):
        yield from env.inner_layers()


def save_layers(env: Any) -> dict[str, Any]:
    """The state of a simulator's own env and its wrappers, by their place and class."""
    saved, outer = {}, list[Any]()
    for name, layer in _named(env):
        owner, statistics = type(layer).__name__, _statistics(layer)
        state = plain({key: vars(each) for key, each in statistics.items()}, owner)
        if scaling.STATISTICS in statistics:
            state["scaling"] = plain(scaling.around_wrapper(layer, outer), owner)
        if hasattr(type(layer), "state_dict"):
            state["own"] = own_state(layer.state_dict, owner)
        if state:
            saved[name] = state
        outer.insert(0, layer)
    return saved


def has_state(env: Any) -> bool:
    """Whether `save_layers` gives anything."""
    return any(_statistics(layer) or hasattr(type(layer), "state_dict") for layer in layers(env))


def loading(env: Any, saved: dict[str, Any], frozen: bool) -> tuple[list[Any], list[Any]]:
    """What `load_layers` does: owners, names and values to set, and methods with their argument."""
    attributes, loaders = list[Any](), []
    for name, layer in _named(env):
        state = saved.get(name, {})
        for key, statistics in _statistics(layer).items():
            if key in state:
                attributes += ((statistics, *pair) for pair in restored(state[key]).items())
                if frozen and hasattr(layer, "update_running_mean"):
                    attributes.append((layer, "update_running_mean", False))
        if "own" in state and not _is_unsaved(state["own"]):
            loaders.append((layer.load_state_dict, restored(state["own"])))
    return attributes, loaders


def load_layers(env: Any, saved: dict[str, Any], frozen: bool) -> None:
    """Load what `save_layers` gave. With `frozen`, running statistics then stay as they are."""
    attributes, loaders = loading(env, saved, frozen)
    for owner, name, value in attributes:
        setattr(owner, name, value)
    for load, state in loaders:
        load(state)


def layer_with(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute."""
    for layer in layers(env):
        if name in vars(layer) or hasattr(type(layer), name):
            return layer
    raise UsageError(
        f"{type(layer).__name__} has no attribute {name!r} to set.{nearest(name, dir(layer))}"
    )


def set_on_layers(env: Any, name: str, value: Any) -> None:
    """Set an attribute on the outermost layer that has it, to a copy of its own."""
    setattr(layer_with(env, name), name, copy.deepcopy(value))


def save_state(env: EnvBase) -> dict[str, Any]:
    """The state of a batched env. Its "envs" has one item for each env, or one for all."""
    *outer, base = nested_envs(env)
    with warnings.catch_warnings(action="ignore"):  # Of statistics that are still empty.
        transforms = [each.transform.state_dict() for each in outer]
    state = {"transforms": plain(transforms, "a transform")}
    if hasattr(type(base), "save_envs"):
        state["envs"] = base.save_envs()
    if _keeps_state(base):
        state["own"] = own_state(base.state_dict, type(base).__name__)
    wrapped = restored(state.get("envs", []))
    return state | {"scaling": plain(scaling.of_env(env, wrapped), "a transform")}


def load_state(env: EnvBase, state: dict[str, Any], frozen: bool = False) -> None:
    """Into an env of any batch size. With `frozen`, running statistics then stay as they are."""
    *outer, base = nested_envs(env)
    transforms = [each.transform for each in outer]
    if "own" in state and _keeps_state(base):
        load_own_state(base.load_state_dict, state["own"])
    each = state.get("envs")
    if each and hasattr(type(base), "load_envs"):
        base.load_envs([each[i % len(each)] for i in range(env.batch_size.numel())], frozen)
    for transform, saved in zip(transforms, restored(state["transforms"]), strict=False):
        load_transform(transform, saved, frozen)


def set_attribute(env: EnvBase, name: str, value: Any) -> None:
    """On every env of the batch, in whichever process it is."""
    base = innermost(env)
    if hasattr(type(base), "set_on_envs") or "set_on_envs" in vars(base):
        base.set_on_envs(name, value)
    elif not hasattr(base, name):
        set_on_layers(base, name, value)
    elif isinstance(getattr(base, name), Tensor):
        with torch.no_grad():  # In place, so that a fused env needs no new trace.
            getattr(base, name).copy_(torch.as_tensor(value))
    else:
        setattr(base, name, copy.deepcopy(value))


def _keeps_state(env: EnvBase) -> bool:
    """Every TorchRL env has a `state_dict`. Only one that the user has written counts."""
    methods = type(env).state_dict, type(env).get_extra_state
    return not all(method.__module__.startswith(("torch.", "torchrl.")) for method in methods)


def _named(env: Any) -> Iterator[tuple[str, Any]]:
    """Rendering adds wrappers, so a layer is counted only among those of its class."""
    kinds: list[str] = []
    for layer in layers(env):
        kind = type(layer).__name__
        kinds.append(kind)
        yield f"{kind}.{kinds.count(kind)}", layer


def _statistics(layer: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(layer).items() if type(v).__name__ == "RunningMeanStd"}
