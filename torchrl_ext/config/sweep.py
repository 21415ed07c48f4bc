"""A sweep's file, and the trials that follow from it."""

from __future__ import annotations

import itertools
import math
import os
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from torchrl_ext.config import yaml_text
from torchrl_ext.config.loading import flat, load_config
from torchrl_ext.config.run import Config
from torchrl_ext.config.schema import Typed, assign, is_null, key, leaves
from torchrl_ext.errors import UsageError, expand, nearest

MAX_TRIALS = 10_000
KINDS = ("uniform", "loguniform", "randint", "choice", "grid")
RANGES = KINDS[:3]
SECTIONS = ("overrides", "space", "resources")
_PER_SWEEP = ("run_dir", "ray.address", "ray.timeout")


@dataclass(kw_only=True)
class Options:
    base: str = key("ppo", "A preset, or a config file")
    samples: int = key(1, "Draws for each point of the grid", low=1, high=MAX_TRIALS)
    scheduler: Literal["asha"] | None = key(None, "asha stops the worse trials early")
    seed: int = key(0, "For the draws", low=0)
    run_dir: str | None = key(None, "Where to write or resume; null makes a folder in sweeps/")


class Trial(NamedTuple):
    name: str
    settings: dict[str, Any]
    config: Config


class Sweep(NamedTuple):
    options: Options
    trials: list[Trial]


def load_sweep(
    source: str | os.PathLike[str] | Mapping[str, Any], load: Callable[..., Config] = load_config
) -> Sweep:
    """Draw every trial and check its config, before anything starts."""
    given = dict(source if isinstance(source, Mapping) else yaml_text.read_file(expand(source)))
    overrides, space, resources = (_section(given, n) for n in SECTIONS)
    options, known = Options(), [field.name for field in fields(Options)]
    for name, value in given.items():
        if name not in known:
            known += SECTIONS
            raise UsageError(
                f"A sweep has no key {name!r}.{nearest(name, known)} It has {', '.join(known)}."
            )
        assign(options, name, value)
    fixed = flat(
        [*overrides.items(), *((f"ray.resources.{n}", v) for n, v in resources.items())],
        "the sweep",
    )
    if "run_dir" in fixed:
        raise UsageError("Each trial gets a run_dir of its own. Set run_dir at the sweep's top.")
    space = _dimensions(space, "")
    if taken := [name for name in space if name in fixed or name in _PER_SWEEP]:
        raise UsageError(f"{taken[0]} is the same for all trials, so it cannot be in the space.")

    def configure(settings: dict[str, Any]) -> Config:
        config = load(options.base, {**fixed, **settings}.items())
        config.ray.learners = config.ray.learners or 1
        return config

    grid = {name: values for name, (kind, values) in space.items() if kind == "grid"}
    if (count := options.samples * math.prod(map(len, grid.values()))) > MAX_TRIALS:
        raise UsageError(f"This sweep has {count:,} trials, and the most is {MAX_TRIALS:,}.")
    for name, (_, values) in space.items():  # Also those that no trial happens to draw.
        for value in values:
            configure({**{other: each[0] for other, (_, each) in space.items()}, name: value})
    defaults = configure({name: values[0] for name, (_, values) in space.items()})
    trials = []
    points = itertools.product(range(options.samples), *grid.values())
    for index, (_, *point) in enumerate(points):
        drawn = {
            name: _draw(kind, values, _is_whole(defaults, name), f"{options.seed} {index} {name}")
            for name, (kind, values) in space.items()
        }
        config = configure(drawn | dict(zip(grid, point, strict=True)))
        trials.append(
            Trial(f"trial_{index:04d}", {name: value_at(config, name) for name in space}, config)
        )
    return Sweep(options, trials)


def _section(given: dict[str, Any], name: str) -> Mapping[str, Any]:
    value = given.pop(name, None)
    if is_null(value):
        return {}
    if not isinstance(value, Mapping):
        raise UsageError(f"A sweep's {name} is a mapping such as {{key: value}}, not {value!r}.")
    return value


def _dimensions(space: Mapping[str, Any], prefix: str) -> dict[str, tuple[str, list[Any]]]:
    """The kind and the values of each key. Keys may be dotted or nested."""
    found: list[tuple[str, Any]] = []
    for last, entry in space.items():
        name, inner = prefix + last, list(entry.items()) if isinstance(entry, Mapping) else []
        if inner and all(isinstance(value, Mapping) for _, value in inner):
            found += _dimensions(entry, f"{name}.").items()
            continue
        kind, values = inner[0] if len(inner) == 1 else ("", None)
        if kind not in KINDS or not isinstance(values, list | tuple) or not values:
            raise UsageError(
                f"In the space, {name} needs one of {', '.join(KINDS)} with a list, as in "
                f"{{uniform: [0.1, 0.3]}}.{nearest(kind, KINDS) if kind not in KINDS else ''}"
            )
        found.append((name, (kind, _range(name, kind, values) if kind in RANGES else list(values))))
    return flat(found, "the space")


def _range(name: str, kind: str, values: Any) -> list[Any]:
    ends = [Typed(value).parsed() for value in values]
    numbers = len(ends) == 2 and all(type(end) in (int, float) and abs(end) < 1e300 for end in ends)
    numbers = numbers and (kind != "randint" or all(type(end) is int for end in ends))
    if not (numbers and ends[0] < ends[1] and (kind != "loguniform" or ends[0] > 0)):
        more = {"loguniform": " above 0", "randint": ", both whole"}.get(kind, "")
        raise UsageError(f"The {kind} of {name} needs [low, high]: two rising numbers{more}.")
    return ends


def _is_whole(config: Config, name: str) -> bool:
    """Whether a key takes only whole numbers. Of an env's arguments, only one is known to."""
    free = name.startswith("env.kwargs.") and name != "env.kwargs.max_episode_steps"
    return not free and type(value_at(config, name)) is int


def _draw(kind: str, values: list[Any], whole: bool, seed: str) -> Any:
    """It uses only `random()`, whose numbers for a seed Python keeps from version to version."""
    share = random.Random(seed).random()
    if kind not in RANGES:
        return values[int(share * len(values))]
    whole |= kind == "randint"
    low, high = (values[0], values[1] + whole)
    value = low * (high / low) ** share if kind == "loguniform" else low + share * (high - low)
    return math.floor(value) if whole else min(max(float(f"{value:.4g}"), low), high)


def value_at(config: Config, name: str) -> Any:
    """What a dotted key holds. It may lead into a free mapping, such as `env.kwargs`."""
    value: Any = config
    for part in name.split("."):
        value = value[part] if isinstance(value, dict) else getattr(value, part)
    if hasattr(value, "__dataclass_fields__"):
        example = next(leaves(value, f"{name}."))[0]
        raise UsageError(f"{name} is a section. Put its keys in the space, such as {example}.")
    return value
