"""Builds a config from a preset or a file, and overrides."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torchrl_ext.config import rsl_rl, yaml_text
from torchrl_ext.config.custom import custom_config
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
    preset, layers, own = _layers(name := os.fspath(source))
    last = flat(overrides, "the overrides")
    given = frozenset({*(own or ()), *last})
    layers += [own or {}]
    config = build_config([*layers, last])
    if config.settings_from is not None:
        config = build_config([*layers, rsl_rl.settings_of_task(config, given), last])
    config.given, config.overridden = given, frozenset(last)
    config.preset = preset
    config.source = None if own is None else expand(name).absolute()
    return config


def build_config(layers: list[dict[str, Any]], algo: Any = None) -> Config:
    """From dotted keys. The `algo` section is that of the last `algo.name`, unless it is given."""
    names = [layer["algo.name"] for layer in layers if "algo.name" in layer]
    config = Config(algo=algo or _algorithm(names[-1] if names else "ppo"))
    if (name := config.algo.name) in ALGORITHM_CONFIGS and (PRESETS / f"{name}.yaml").exists():
        layers = [flat(yaml_text.read_file(PRESETS / f"{name}.yaml").items(), name), *layers]
    for layer in layers:
        for key, value in layer.items():
            if key != "algo.name":
                assign(config, key, _with_names(key, value))
    config.check()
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


def _layers(source: str) -> tuple[str | None, list[dict[str, Any]], dict[str, Any] | None]:
    """The preset that is named, or is a file's `base`; what it sets; and what the file does."""
    if (preset := source.strip().lower()) in preset_names():
        layers = [{"algo.name": preset.partition("/")[0]}]
        if preset not in ALGORITHM_CONFIGS:
            layers += [flat(yaml_text.read_file(PRESETS / f"{preset}.yaml").items(), preset)]
        return preset, layers, None
    if not (preset.endswith((".yaml", ".yml")) or os.path.isfile(source)):
        raise _unknown_preset(source)
    own = flat(yaml_text.read_file(expand(source)).items(), source)
    if "base" not in own:
        return None, [], own
    if (base := str(own.pop("base"))).strip().lower() not in preset_names():
        raise _unknown_preset(base)
    return *_layers(base)[:2], own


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
