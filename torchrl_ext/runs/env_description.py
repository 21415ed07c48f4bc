"""An env's specs and spaces as plain data, so that a policy loads without its simulator."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.envs.adapter import SpacesEnv
from torchrl_ext.envs.spaces import action_entries, children, observation_entries
from torchrl_ext.envs.state import plain, restored
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.modules.inputs import observed_by


def describe(env: EnvBase) -> dict[str, Any]:
    base = innermost(env)
    if isinstance(base, DescribedEnv):
        return base.description
    found: dict[str, Any] = {
        "observations": [(key, _spec(spec)) for key, spec, _ in observed_by(env).values()],
        "actions": [(key, _spec(spec)) for key, spec in env.full_action_spec.items(True, True)],
        "spaces": None,
    }
    if isinstance(base, SpacesEnv):
        found |= {"spaces": list(map(_space, base.spaces)), "leave_out": list(base.leave_out)}
    return plain(found, "the env's spaces")


def summarize(env: EnvBase, names: list[str]) -> dict[str, dict[Any, str]]:
    """What weights depend on, of each "action" and of each "observation" that is named."""
    observed, actions = observed_by(env), env.full_action_spec.items(True, True)
    return {
        "observation": {n: _summary(observed[n].spec, False) for n in names if n in observed},
        "action": {key: _summary(spec, with_bounds=True) for key, spec in actions},
    }


class DescribedEnv(EnvBase):
    """An env of batch size 1 that has the specs of a description, and no simulator."""

    def __init__(self, described: dict[str, Any]) -> None:
        super().__init__(batch_size=[1])
        self.description, described = described, restored(described)
        self.observation_spec, self.full_action_spec = (
            Composite({key: _as_spec(spec) for key, spec in described[part]}, shape=(1,))
            for part in ("observations", "actions")
        )
        self.reward_spec = Unbounded((1, 1))
        if described["spaces"] is not None:
            self.spaces = observed, acted = tuple(map(_as_space, described["spaces"]))
            self.observation_entries = observation_entries(observed, described["leave_out"])
            self.action_entries = action_entries(acted)

    def _step(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("It only describes an env.")

    _reset = _set_seed = _step


def _spec(spec: Any) -> dict[str, Any]:
    def first(values: torch.Tensor) -> torch.Tensor:
        return values.expand(spec.shape)[0].cpu()

    found = {"shape": list(spec.shape[1:]), "dtype": torch.zeros(0, dtype=spec.dtype)}
    if isinstance(spec, MultiCategorical):
        return {**found, "counts": first(spec.nvec)}
    if isinstance(spec, Categorical) or type(spec) is OneHot:
        return {**found, "one_hot" if type(spec) is OneHot else "count": int(spec.n)}
    if isinstance(spec, Bounded):
        return {**found, "low": first(spec.low), "high": first(spec.high)}
    return found


def _as_spec(found: dict[str, Any]) -> Any:
    options = {"shape": torch.Size([1, *found["shape"]]), "dtype": found["dtype"].dtype}
    if "counts" in found:
        return MultiCategorical(found["counts"][None], remove_singleton=False, **options)
    if "count" in found:
        return Categorical(found["count"], **options)
    if "one_hot" in found:
        return OneHot(found["one_hot"], **options)
    if "low" in found:
        return Bounded(found["low"][None], found["high"][None], **options)
    return Unbounded(**options)


def _summary(spec: Any, with_bounds: bool) -> str:
    found = _spec(spec)
    names = ["count", "counts", "one_hot", *(("low", "high") if with_bounds else ())]
    details = (f", {n} {torch.as_tensor(found[n]).tolist()}" for n in names if n in found)
    return f"{str(spec.dtype).removeprefix('torch.')} {found['shape']}{''.join(details)}"


def _space(space: Any) -> tuple[Any, ...]:
    if (parts := children(space)) is not None:
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return kind, [(name, _space(part)) for name, part in parts]
    if isinstance(space, spaces.Box):
        bounds = [
            x.flat[0] if x.size and (x == x.flat[0]).all() else x for x in (space.low, space.high)
        ]
        return "Box", *bounds, space.shape, space.dtype.name
    if isinstance(space, spaces.MultiBinary):
        return "MultiBinary", space.shape
    if isinstance(space, spaces.Discrete):
        return "Discrete", int(space.n), int(space.start), np.dtype(space.dtype).name
    if isinstance(space, spaces.MultiDiscrete):
        return "MultiDiscrete", space.nvec, space.start, np.dtype(space.dtype).name
    return ("other",)


def _as_space(found: tuple[Any, ...]) -> spaces.Space:
    match found:
        case "Dict", parts:
            return spaces.Dict([(name, _as_space(part)) for name, part in parts])
        case "Tuple", parts:
            return spaces.Tuple([_as_space(part) for _, part in parts])
        case "Box", low, high, shape, dtype:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)
        case "MultiBinary", shape:
            return spaces.MultiBinary(shape)
        case "Discrete", count, start, dtype:
            space = spaces.Discrete(count, start=start)
            space.dtype = np.dtype(dtype)
            return space
        case "MultiDiscrete", counts, start, dtype:
            return spaces.MultiDiscrete(counts, dtype, start=start)
    return spaces.Space()
