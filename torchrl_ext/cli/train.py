"""Train from a preset or a YAML file, or resume a run."""

from __future__ import annotations

import argparse
import textwrap

from torchrl_ext.api import launch
from torchrl_ext.config import yaml_text
from torchrl_ext.config.loading import load_config, parse_override, preset_names
from torchrl_ext.config.run import ALGORITHM_CONFIGS, Config
from torchrl_ext.config.schema import leaves


def add_words(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[PRESET | FILE.yaml] key=value",
        help="the preset is ppo by default",
    )


def read_words(words: list[str]) -> Config:
    named = bool(words) and ("=" not in words[0] or words[0].lower().endswith((".yaml", ".yml")))
    return load_config(words[0] if named else "ppo", map(parse_override, words[named:]))


def configure(parser: argparse.ArgumentParser) -> None:
    add_words(parser)
    parser.add_argument("--print-config", action="store_true", help="show every key and stop")
    lines = [textwrap.fill(_presets())]
    for algorithm in ALGORITHM_CONFIGS:
        every = algorithm == "ppo"
        lines += ["", f"{'keys, with the defaults' if every else 'algo keys'} of {algorithm}:"]
        lines += [
            f"  {f'{name}={yaml_text.flow(value)}':<38} {meaning}"
            for name, value, meaning in leaves(load_config(algorithm))
            if every or name.startswith("algo.")
        ]
    parser.epilog = "\n".join(lines)


def run(options: argparse.Namespace) -> None:
    config = read_words(options.words)
    if options.print_config:
        print(f"# {_presets()}\n{yaml_text.dump(config)}", end="")
    else:
        launch(config)


def _presets() -> str:
    return f"presets: {', '.join(preset_names())}"
