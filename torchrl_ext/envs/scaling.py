"""How an env scales observations by statistics of its own, so that a policy can do without it.

A *scaling* is plain data. Under "entries" it has the "mean", "std", "low" and "high" of each
observation that is scaled, by its key. Its "obstacle" says why that is not the whole story.
"""

from __future__ import annotations

import copy
import math
import re
import weakref
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers
from torchrl import envs
from torchrl.envs import EnvBase, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_ext.envs.spaces import as_key
from torchrl_ext.envs.unwrapping import innermost, transforms_of

STATISTICS = "obs_rms"  # Gymnasium's name for them.
_FAR = 1e30  # Beyond any bound that observations are clipped to.
_NORMALIZERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_OBSERVING = (gymnasium.ObservationWrapper, gymnasium.vector.VectorObservationWrapper)
_SCALING = (envs.VecNorm, envs.VecNormV2, envs.ObservationNorm)
_HARMLESS = (envs.DTypeCastTransform, envs.DeviceCastTransform, envs.ExcludeTransform)
_KEEPS_STATISTICS = re.compile(r"NormalizeObservation|VecNorm(?![^()]*\([^()]*keys=\['reward'\])")

_bounds: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def around_wrapper(layer: Any, outer: list[Any]) -> dict[str, Any]:
    """What a scaling needs beside a wrapper's statistics. `outer` has the wrappers around it."""
    name, low, high = type(layer).__name__, -math.inf, math.inf
    if type(layer) not in _NORMALIZERS:
        return {"obstacle": f"{name} keeps statistics, and is not Gymnasium's NormalizeObservation"}
    for each in outer:
        if each not in _bounds:  # Once, as the user's wrapper may draw from the env's generator.
            _bounds[each] = _clipping(each)
        if _bounds[each] is None:
            return {"obstacle": f"{type(each).__name__} changes what {name} gives"}
        low, high = max(low, _bounds[each][0]), min(high, _bounds[each][1])
    return {"epsilon": layer.epsilon, "low": low, "high": high}


def of_env(env: EnvBase, saved_envs: list[dict[str, Any]]) -> dict[str, Any]:
    """The scaling of a batched env, whose wrappers have saved this."""
    if (hidden := out_of_reach(env)) is not None:
        return _obstacle(hidden)
    entries: dict[Any, dict[str, Any]] = {}
    specs = {as_key(key): spec for key, spec in env.observation_spec.items(True, True)}
    for wrapper in holders(pooled(saved_envs)[:1]):
        around, statistics = wrapper["scaling"], wrapper[STATISTICS]
        if "obstacle" in around or ("observation",) not in specs:
            return _obstacle(around.get("obstacle", "a transform renames what a wrapper scales"))
        shape = specs["observation",].shape[1:]  # Stacked frames repeat the statistics.
        mean, std = statistics["mean"], np.sqrt(statistics["var"] + around["epsilon"])
        entries["observation",] = _entry(np.resize(mean, shape), np.resize(std, shape))
        entries["observation",] |= {"low": around["low"], "high": around["high"]}
    for transform in transforms_of(env):
        if (obstacle := _follow(transform, entries)) is not None:
            return _obstacle(obstacle)
    entries = {key: each for key, each in entries.items() if key in specs}
    if any(each["mean"].ndim >= specs[key].ndim for key, each in entries.items()):
        return _obstacle("a transform scales each env in its own way")
    return {"entries": entries, "obstacle": None}


def out_of_reach(env: EnvBase) -> str | None:
    """What keeps statistics inside one of TorchRL's own envs, where they cannot be saved."""
    base, printed = innermost(env), ""
    if isinstance(base, envs.GymWrapper):
        printed = str([base._env, *getattr(base._env.unwrapped, "envs", ())[:1]])
    elif isinstance(base, BatchedEnvBase):
        each = base.meta_data if isinstance(base.meta_data, list) else [base.meta_data]
        printed = each[0].env_str
    found = _KEEPS_STATISTICS.search(printed)
    return found and f"{found[0]} lies inside a {type(base).__name__}"


def is_scaled(scaling: dict[str, Any]) -> bool:
    return bool(scaling["entries"] or scaling["obstacle"])


def holders(saved: Any) -> Iterator[dict[str, Any]]:
    """The saved state of each wrapper that keeps statistics of observations."""
    if isinstance(saved, dict) and "mean" in saved.get(STATISTICS, ()):
        yield saved
    elif isinstance(saved, dict | list):
        named = saved.items() if isinstance(saved, dict) else enumerate(saved)
        for name, item in named:
            if name != "own":
                yield from holders(item)


def pooled(saved_envs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each env has statistics of its own. In this copy, all have those of all their frames."""
    saved_envs = copy.deepcopy(saved_envs)
    for wrappers_alike in zip(*map(holders, saved_envs), strict=True):
        each = [wrapper[STATISTICS] for wrapper in wrappers_alike]
        means, variances, counts = (
            np.array([x[n] for x in each]) for n in ("mean", "var", "count")
        )
        mean = np.average(means, 0, counts)
        variance = np.average(variances + (means - mean) ** 2, 0, counts)
        pool = {"mean": mean.astype(means.dtype), "var": variance.astype(variances.dtype)}
        for statistics in each:
            statistics |= pool | {"count": float(counts.mean())}
    return saved_envs


def pool_transforms(env: EnvBase) -> None:
    """As `pooled`, for an env's transforms, whose statistics may have a row for other envs."""
    for transform in transforms_of(env):
        if isinstance(transform, envs.VecNormV2) and getattr(transform, "_loc", None) is not None:
            _pool_rows(transform, env.batch_size)


def _pool_rows(transform: Any, batch: tuple[int, ...]) -> None:
    """A `VecNormV2` keeps the means of the values and of their squares, by default for each env."""
    if not transform.reduce_batch_dims:
        transform._loc, transform._var = (
            means.apply(lambda x: x.mean(0).expand(*batch, *x.shape[1:]).clone(), batch_size=[])
            for means in (transform._loc, transform._var)
        )


def _follow(transform: Transform, entries: dict[Any, dict[str, Any]]) -> str | None:
    """Add what a transform does to the entries. Returns any obstacle."""
    name = type(transform).__name__
    if isinstance(transform, _HARMLESS):
        return None
    pairs = zip(
        transform.in_keys or (), transform.out_keys or transform.in_keys or (), strict=False
    )
    keys = {as_key(read): as_key(written) for read, written in pairs}
    touched = [key for key in map(as_key, transform.in_keys or ()) if key in entries]
    if isinstance(transform, envs.ClipTransform) and all(keys[key] == key for key in touched):
        for key in touched:
            if transform.low is not None:
                entries[key]["low"] = max(entries[key]["low"], float(transform.low))
            if transform.high is not None:
                entries[key]["high"] = min(entries[key]["high"], float(transform.high))
    elif touched:
        return f"{name} changes observations that are scaled"
    elif isinstance(transform, _SCALING):
        for key, written in keys.items():
            if key[-1] == "reward":
                continue
            if written != key or not getattr(transform, "stateful", True):
                return f"{name} keeps its results or its statistics under other keys"
            if (moments := _moments(transform, key)) is not None:
                entries[key] = _entry(*moments)
    return None


def _moments(transform: Any, key: Any) -> tuple[Any, Any] | None:
    """The mean and the standard deviation. None before the first observation."""
    if isinstance(transform, envs.ObservationNorm):
        if not transform.initialized:
            return None
        loc, scale = transform.loc, transform.scale
        return (loc, scale) if transform.standard_normal else (-loc / scale, 1 / scale)
    if isinstance(transform, envs.VecNormV2):
        is_begun = transform._loc is not None and transform._loc.get(key, None) is not None
        if not is_begun:
            return None
        twin = copy.copy(transform)
        _pool_rows(twin, ())
        return twin.loc[key], twin.scale[key]
    if transform._td is None:
        return None
    # Its `loc` needs the statistics of all keys, and a reward's come only with the first step.
    total, squares, count = (
        transform._td[(*key[:-1], f"{key[-1]}_{name}")] for name in ("sum", "ssq", "count")
    )
    mean = total / count
    return mean, (squares / count - mean**2).clamp_min(transform.eps).sqrt().clamp_min(
        transform.eps
    )


def _entry(mean: Any, std: Any) -> dict[str, Any]:
    mean, std = (torch.as_tensor(each).detach().cpu().float() for each in (mean, std))
    return {"mean": mean, "std": std, "low": -math.inf, "high": math.inf}


def _obstacle(reason: str) -> dict[str, Any]:
    return {"entries": {}, "obstacle": reason}


def _clipping(wrapper: Any) -> tuple[float, float] | None:
    """The bounds to which a wrapper clips. None if it does more than clip, reshape or stack."""
    inner, unbounded = wrapper.env.observation_space, (-math.inf, math.inf)
    if isinstance(wrapper, wrappers.FrameStackObservation):
        return unbounded if wrapper.padding_type == "reset" else None
    if not isinstance(wrapper, _OBSERVING):
        return unbounded if wrapper.observation_space.shape == inner.shape else None
    if hasattr(wrapper, STATISTICS) and STATISTICS in vars(wrapper):
        return None
    try:
        twin: Any = copy.copy(wrapper)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(twin).items() if k != "env"}))
        observe = getattr(twin, "observation", None) or twin.observations
        low, high = (np.max(observe(np.full(inner.shape, x, inner.dtype))) for x in (-_FAR, _FAR))
        for scale in (0.1, 3, 1000):
            probe = np.random.default_rng(0).normal(0, scale, inner.shape).astype(inner.dtype)
            expected = probe.clip(low, high).ravel()
            np.testing.assert_allclose(np.ravel(observe(probe)), expected, rtol=1e-6)
    except Exception:
        return None
    return float(low), float(high)
