"""Builds a config from a preset or a file, and overrides."""

from __future__ import annotations

import operator
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torchrl_ext.config import rsl_rl, yaml_text
from torchrl_ext.config.custom import custom_config
from torchrl_ext.config.migrations import upgrade_file
from torchrl_ext.config.run import ALGORITHM_CONFIGS, Config
from torchrl_ext.config.schema import Typed, assign
from torchrl_ext.errors import UsageError, expand, nearest
from torchrl_ext.functions import name_function

PRESETS = Path(__file__).with_name("presets")


def preset_names() -> list[str]:
    tasks = (f"{path.parent.name}/{path.stem}" for path in PRESETS.glob("*/*.yaml"))
    return sorted([*ALGORITHM_CONFIGS, *tasks])


def load_config(
    source: str | os.PathLike[str], overrides: Iterable[tuple[str, Any]] = ()
) -> Config:
    """The checked config of a run.

    Later layers win: the schema's defaults, the algorithm's, the preset or file, the overrides.

    Args:
        source: The name of a preset, or the path of a YAML file.
        overrides: Pairs of a dotted key and its value, or of a section and a mapping.
    """
    name = os.fspath(source)
    preset, own = _layers(name)
    last = flat(overrides, "the overrides")
    layers = [preset, own or {}]
    given = (preset.keys() & {"env.name"}) | keys_of(layers[1]) | keys_of(last)
    config = build_config([*layers, last])
    if config.settings_from is not None:
        config = build_config([*layers, rsl_rl.settings_of_task(config, given), last])
    config.given, config.overridden = frozenset(given), frozenset(last)
    is_dump = "version" in layers[1]  # As a run or --print-config wrote it, with every key.
    config.chosen = frozenset(keys_of(last)) if is_dump else config.given
    config.source = None if own is None else expand(name).absolute()
    # A run that is resumed has values of its own, and is checked once it has taken those.
    resumed = os.path.expanduser(f"{config.run_dir}/config.yaml")
    is_new = not (config.run_dir and os.path.exists(resumed))
    if "algo.value_range" in preset.keys() - given and _has_other_returns(config, preset):
        config.algo.value_range = None
        if is_new and config.algo.atoms:
            warnings.warn(
                f"torchrl_ext: the preset's algo.value_range is for its own task, "
                f"{preset['env.name']}. Here the range is fitted to the returns.",
                stacklevel=2,
            )
    if is_new:
        config.check()
    return config


def _has_other_returns(config: Config, preset: dict[str, Any]) -> bool:
    own = build_config([preset])
    tasks = ((each.env.name, each.env.kwargs, each.algo.gamma) for each in (own, config))
    return operator.ne(*tasks) or config.init_from is not None


def keys_of(layer: Mapping[str, Any]) -> set[str]:
    """Its dotted keys, and those in its mappings, such as the section `algo.rnd`."""
    mappings = {key: value for key, value in layer.items() if isinstance(value, Mapping)}
    return {*layer, *(f"{key}.{inner}" for key, value in mappings.items() for inner in value)}


def build_config(layers: list[dict[str, Any]], algo: Any = None) -> Config:
    """From dotted keys. The `algo` section is that of the last `algo.name`, unless it is given."""
    names = [layer["algo.name"] for layer in layers if "algo.name" in layer]
    config = Config(algo=algo or _algorithm(names[-1] if names else "ppo"))
    name = getattr(config.algo, "extends", config.algo.name)
    if name in ALGORITHM_CONFIGS and (PRESETS / f"{name}.yaml").exists():
        layers = [_read_preset(name), *layers]
    for layer in layers:
        for key, value in layer.items():
            if key != "algo.name":
                assign(config, key, _with_names(key, value))
    return config


def _algorithm(name: Any) -> Any:
    name = f"py:{name_function(name)}" if callable(name) else str(name).strip()
    if name.lower().startswith("py:"):
        return custom_config(name)
    if name.lower() not in ALGORITHM_CONFIGS:
        known = ", ".join(ALGORITHM_CONFIGS)
        raise UsageError(f"algo.name must be one of {known} or py:FILE:CLASS, not {name!r}.")
    return ALGORITHM_CONFIGS[name.lower()]()


def _with_names(key: str, value: Any) -> Any:
    """The value with names in place of functions, where the key takes those."""
    if key in ("env.kwargs", "algo.symmetry") and isinstance(value, Mapping):
        return {name: _with_names(f"{key}.{name}", item) for name, item in value.items()}
    if key == "env.kwargs.wrappers" and isinstance(value, list | tuple):
        return [name_function(f, str(i)) if callable(f) else f for i, f in enumerate(value)]
    if key in ("model.factory", "algo.symmetry.mirror", "env.name") and callable(value):
        return ("py:" if key == "env.name" else "") + name_function(value)
    return value


def parse_override(argument: str) -> tuple[str, Any]:
    """Split `key=value`. A value is text unless it opens a list, a mapping or a quote."""
    key, equals, text = argument.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"{argument!r} is not key=value. Leave no space around the '='.")
    key, text = key.strip(), text.strip()
    structured = text.startswith(("[", "{", '"', "'")) and text.endswith(("]", "}", '"', "'"))
    return key, yaml_text.parse(text, key) if structured and key != "run_dir" else Typed(text)


def _layers(source: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """What the preset sets that is named or is a file's `base`, and what the file does."""
    name = source.strip().lower()
    if name in preset_names():
        keys = {"algo.name": name.partition("/")[0]}
        return keys if name in ALGORITHM_CONFIGS else keys | _read_preset(name), None
    if not (name.endswith((".yaml", ".yml")) or os.path.isfile(source)):
        raise _unknown_preset(source)
    own = upgrade_file(flat(yaml_text.read_file(expand(source)).items(), source), source)
    if "base" not in own:
        return {}, own
    base = str(own.pop("base"))
    if base.strip().lower() not in preset_names():
        raise _unknown_preset(base)
    return _layers(base)[0], own


def _read_preset(name: str) -> dict[str, Any]:
    return flat(yaml_text.read_file(PRESETS / f"{name}.yaml").items(), name)


def _unknown_preset(name: str) -> UsageError:
    known = preset_names()
    return UsageError(
        f"Unknown preset {name!r}.{nearest(name, known)} There are {', '.join(known)}."
    )


def flat(items: Iterable[tuple[str, Any]], origin: str) -> dict[str, Any]:
    """Sections spelt out as dotted keys. A key that is given twice is refused."""
    pairs = []
    for key, value in items:
        if isinstance(value, Mapping) and value and "." not in str(key):
            pairs += [(f"{key}.{inner}", item) for inner, item in value.items()]
        else:
            pairs.append((str(key), value))
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise UsageError(f"Duplicate key {key!r} in {origin}. Keep one of them.")
    return dict(pairs)
