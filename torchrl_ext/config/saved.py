"""The settings that a run was trained with, and whether a config goes on with them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

from torchrl_ext.config import migrations, yaml_text
from torchrl_ext.config.custom import built_in_keys, section_with, take_saved
from torchrl_ext.config.loading import build_config, flat, keys_of
from torchrl_ext.config.places import code_in, is_same
from torchrl_ext.config.run import FREE_ON_RESUME, OF_THE_LAUNCH, Config
from torchrl_ext.config.schema import leaves, untyped
from torchrl_ext.errors import UsageError

# These make an env what it is, beside its arguments. The others say how many there are.
OF_THE_ENV = (
    *("env.name", "env.leave_out", "env.info_keys", "env.random_first_lengths", "env.groups"),
    *("env.agent_id", "env.global_state", "env.self_play", "env.self_play_pool"),
)
OF_THE_CRITICS = ("algo.atoms", "algo.normalize_values", "algo.normalize_rewards")


def read_saved(text: str | bytes, origin: str, overrides: Iterable[tuple[str, Any]] = ()) -> Config:
    """The config that a run has written. Reading it imports no code of the user's."""
    parsed = yaml_text.parse(text, origin)
    if not isinstance(parsed, dict):
        raise UsageError(f"{origin} does not hold a run's settings.")
    layer, algo = migrations.upgrade_saved(flat(parsed.items(), origin), origin), None
    name, last = str(layer.get("algo.name")), flat(overrides, "the overrides")
    if name.lower().startswith("py:"):
        values = {k.removeprefix("algo."): v for k, v in layer.items() if k.startswith("algo.")}
        built_in = built_in_keys(name, values)
        own = [key for key in values if key not in built_in]
        values = {key: untyped(f"algo.{key}", layer.pop(f"algo.{key}")) for key in own}
        moved = str(last.get("algo.name"))  # The user may say where its class is now.
        algo = section_with(moved if moved.lower().startswith("py:") else name, values, {})
    config = build_config([layer, last], algo)
    config.given = config.chosen = frozenset(keys_of(last))
    config.model.check()
    return config


def values_of(config: Config) -> dict[str, Any]:
    return {name: value for name, value, _ in leaves(config)}


def settings_of(config: Config) -> dict[str, Any]:
    """The values that belong to the run, wherever it is launched."""
    return {n: value for n, value in values_of(config).items() if not n.startswith(OF_THE_LAUNCH)}


def keys_of_weights(config: Config, earlier: Config) -> list[str]:
    """The keys that give weights their shapes and their meaning, of those that both runs have."""
    both = values_of(config).keys() & values_of(earlier).keys()
    return [name for name in both if name.startswith("model.") or name in OF_THE_CRITICS]


def keys_given(config: Config, earlier: Config) -> set[str]:
    """The keys that win over another run's checkpoint.

    A run's config.yaml lists every key, so one of those counts only if its value is new.
    """
    before, now = _with_arguments(earlier), _with_arguments(config)
    changed = {key for key, value in now.items() if not is_same(before.get(key), value)}
    return {".".join(key.split(".")[:3]) for key in config.chosen} | (changed & config.given)


def arguments_given(config: Config, earlier: Config) -> dict[str, bool]:
    """The env's arguments among `keys_given`, and whether each differs from the other run's."""
    before, now = earlier.env.kwargs, config.env.kwargs
    names = _argument_names(keys_given(config, earlier)) & now.keys()
    return {name: name not in before or not is_same(before[name], now[name]) for name in names}


def _with_arguments(config: Config) -> dict[str, Any]:
    return values_of(config) | {f"env.kwargs.{k}": v for k, v in config.env.kwargs.items()}


def _argument_names(keys: Iterable[str]) -> set[str]:
    return {key.split(".")[2] for key in keys if key.startswith("env.kwargs.")}


def refuse_untrusted(config: Config, *sections: str) -> None:
    """Stop if keys of these sections name code, and only a run from elsewhere says so."""
    if "model." in sections and hasattr(config.algo, "own_actor"):  # It is the model then.
        sections = (*sections, "algo.name")
    for key, value in code_in(config).items():
        if key in config.untrusted and key.startswith(sections):
            raise untrusted_code(key, value)


def untrusted_code(key: str, value: str) -> UsageError:
    return UsageError(
        f"This run would import code: {key} is {value}. It is not known as a run of yours on this "
        "machine. If you trust it, add --trust, or in Python trust=True."
    )


def inherit(config: Config, earlier: Config, names: Iterable[str]) -> None:
    """Take over these keys of another run, unless they are given."""
    before = values_of(earlier)
    taken = {name: before[name] for name in names if name not in config.given}
    refuse_untrusted(earlier, *taken)
    adopt(config, taken)


def take_env(config: Config, earlier: Config) -> bool:
    """Take over the env of another run, with any keys that are given, unless another is named.

    Returns:
        Whether it is that env, as its curriculum left it.
    """
    if "env.name" in config.given and not is_same(earlier.env.name, config.env.name):
        return False
    inherit(config, earlier, OF_THE_ENV)
    own, given = config.env.kwargs, _argument_names(config.given)
    if wants_plain_env(config):
        return False
    refuse_untrusted(earlier, *(f"env.kwargs.{n}" for n in earlier.env.kwargs.keys() - given))
    config.env.kwargs = own | _under(earlier.env.kwargs, {n: own[n] for n in given & {*own}})
    return True


def wants_plain_env(config: Config) -> bool:
    """`env.kwargs={}` asks for none of another run's arguments, nor for its curriculum."""
    return "env.kwargs" in config.chosen and not _argument_names(config.given)


def resume(config: Config, saved: Config, with_code: bool) -> None:
    """Give each key that the user has not given its saved value. It then counts as given."""
    if config.algo.name != saved.algo.name and not is_same(saved.algo.name, config.algo.name):
        return
    now, before = values_of(config), settings_of(saved)
    left_out = config.given | {"algo.name"} | (set() if with_code else code_in(saved).keys())
    arguments = saved.env.kwargs.items()
    before["env.kwargs"] = {k: v for k, v in arguments if f"env.kwargs.{k}" not in left_out}
    for name, value in now.items():  # A mapping of the user's has its defaults beside those given.
        if name.startswith("algo.") and isinstance(value, dict):
            now[name] = {k: v for k, v in value.items() if f"{name}.{k}" in config.given}
    names = (before.keys() & now.keys()) - left_out
    taken = {n: _under(before[n], now[n]) for n in names if not is_same(before[n], now[n])}
    adopt(config, taken)
    take_saved(
        config.algo, {n[len("algo.") :]: x for n, x in taken.items() if n.startswith("algo.")}
    )
    config.given |= keys_of(taken) - {"env.kwargs"}


def _under(saved: Any, value: Any) -> Any:
    """The saved value. Of a mapping, some entries may have been given."""
    if not (isinstance(saved, dict) and isinstance(value, dict)):
        return saved
    inner = [k for k, v in value.items() if isinstance(v, dict) and isinstance(saved.get(k), dict)]
    return saved | value | {k: _under(saved[k], value[k]) for k in inner}


def refuse_differences(config: Config, saved: Config, where: object) -> None:
    """Stop if a config differs from a run's in a key that changes what is learnt."""
    before = values_of(saved)
    if migrations.is_former_name(saved.model.factory, config.model.factory):
        del before["model.factory"]
    for name, value in sorted(values_of(config).items(), key=lambda pair: pair[0] != "algo.name"):
        if not name.startswith(FREE_ON_RESUME) and not is_same(before.get(name, value), value):
            raise UsageError(
                f"{where} holds a run with {name}={before[name]}, not {value}. Resume it with the "
                "same settings, or choose another run_dir; init_from starts one from its weights."
            )


def adopt(config: Config, values: dict[str, Any]) -> None:
    """Take values that another config has, and so were checked already."""
    for name, value in values.items():
        *sections, key = name.split(".")
        setattr(reduce(getattr, sections, config), key, value)
