"""The settings that a run was trained with, and whether a config goes on with them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import reduce
from typing import Any

from torchrl_ext.config import migrations, yaml_text
from torchrl_ext.config.custom import section_with
from torchrl_ext.config.loading import build_config, flat
from torchrl_ext.config.run import FREE_ON_RESUME, OF_THE_LAUNCH, Config
from torchrl_ext.config.schema import leaves, untyped
from torchrl_ext.errors import UsageError

# Weights mean something else under other values of these, so they follow them unless given.
WITH_THE_WEIGHTS = ("model.scale_actions", "model.action_mask", "model.action_scale")


def read_saved(text: str | bytes, origin: str, overrides: Iterable[tuple[str, Any]] = ()) -> Config:
    """The config that a run has written. Reading it imports no code of the user's."""
    parsed = yaml_text.parse(text, origin)
    if not isinstance(parsed, dict):
        raise UsageError(f"{origin} does not hold a run's settings.")
    layer, algo = migrations.upgrade_saved(flat(parsed.items(), origin), origin), None
    name = str(layer.get("algo.name"))
    if name.lower().startswith("py:"):
        keys = [key for key in layer if key.startswith("algo.") and key != "algo.name"]
        values = {key.removeprefix("algo."): untyped(key, layer.pop(key)) for key in keys}
        algo = section_with(name, values, dict.fromkeys(values, Any))
    config = build_config([layer, flat(overrides, "the overrides")], algo)
    config.check()
    return config


def values_of(config: Config) -> dict[str, Any]:
    return {name: value for name, value, _ in leaves(config)}


def settings_of(config: Config) -> dict[str, Any]:
    """The values that belong to the run, wherever it is launched."""
    return {n: value for n, value in values_of(config).items() if not n.startswith(OF_THE_LAUNCH)}


def inherit(config: Config, earlier: Config, names: Iterable[str] = WITH_THE_WEIGHTS) -> None:
    """Take over these keys of another run, unless they are given."""
    before = values_of(earlier)
    adopt(config, {name: before[name] for name in names if name not in config.given})


def take_env(config: Config, earlier: Config) -> None:
    """Take over the env of another run, with any arguments that are given.

    The range of actions goes with the env, as that run's policy was never tried beyond it.
    """
    config.env.kwargs = earlier.env.kwargs | config.env.kwargs
    inherit(config, earlier, ("env.name", "env.leave_out", "model.action_range"))


def resume(config: Config, saved: Config) -> None:
    """Give each key that the user has not given its saved value.

    What names code has to be given again, as only the user can vouch for that.
    """
    if config.algo.name != saved.algo.name:
        return
    now, before = values_of(config), settings_of(saved)
    before["env.kwargs"] = {k: v for k, v in saved.env.kwargs.items() if k != "wrappers"}
    names = (before.keys() & now.keys()) - config.given - code_in(saved).keys()
    adopt(config, {n: _under(before[n], now[n]) for n in names if not _same(before[n], now[n])})


def _under(saved: Any, value: Any) -> Any:
    """The saved value. Of a mapping, some entries may have been given."""
    if not (isinstance(saved, dict) and isinstance(value, dict)):
        return saved
    inner = [k for k, v in value.items() if isinstance(v, dict) and isinstance(saved.get(k), dict)]
    return saved | value | {k: _under(saved[k], value[k]) for k in inner}


def _same(saved: Any, value: Any) -> bool:
    """A tuple is saved as a list."""
    return saved == value or yaml_text.flow(saved) == yaml_text.flow(value)


def refuse_differences(config: Config, saved: Config, where: object) -> None:
    """Stop if a config differs from a run's in a key that changes what is learnt."""
    before = values_of(saved)
    if migrations.is_former_name(saved.model.factory, config.model.factory):
        del before["model.factory"]
    for name, value in sorted(values_of(config).items(), key=lambda pair: pair[0] != "algo.name"):
        if not name.startswith(FREE_ON_RESUME) and not _same(before.get(name, value), value):
            raise UsageError(
                f"{where} holds a run with {name}={before[name]}, not {value}. Resume it with the "
                "same settings, or choose another run_dir; init_from starts one from its weights."
            )


def adopt(config: Config, values: dict[str, Any]) -> None:
    """Take values that another config has, and so were checked already."""
    for name, value in values.items():
        *sections, key = name.split(".")
        setattr(reduce(getattr, sections, config), key, value)


def code_in(config: Config) -> dict[str, str]:
    """The keys that name Python to import, and their values."""
    names = {
        "model.factory": config.model.factory,
        "env.kwargs.wrappers": config.env.kwargs.get("wrappers"),
        "algo.symmetry.mirror": values_of(config).get("algo.symmetry.mirror"),
    }
    if re.match(r"\s*py:|.*:.*:", config.env.name, re.IGNORECASE | re.DOTALL):
        names["env.name"] = config.env.name
    return {
        name: value if isinstance(value, str) else yaml_text.flow(value)
        for name, value in names.items()
        if value
    }
