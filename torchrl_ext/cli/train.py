"""Train from a preset or a YAML file, or resume a run."""

from __future__ import annotations

import argparse
import textwrap

from torchrl_ext.schema import leaves
from torchrl_ext.training import yaml_text
from torchrl_ext.training.sources import load_config, parse_override, preset_names


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[PRESET | FILE.yaml] key=value",
        help="the preset is ppo by default",
    )
    parser.add_argument("--print-config", action="store_true", help="show every key and stop")
    keys = (
        f"  {f'{name}={yaml_text.flow(value)}':<38} {meaning}"
        for name, value, meaning in leaves(load_config("ppo"))
    )
    parser.epilog = "\n".join(
        [textwrap.fill(_presets()), "", "keys, with the defaults of ppo:", *keys]
    )


def run(options: argparse.Namespace) -> None:
    words = list(options.words)
    named = words and ("=" not in words[0] or words[0].lower().endswith((".yaml", ".yml")))
    config = load_config(words.pop(0) if named else "ppo", map(parse_override, words))
    if options.print_config:
        print(f"# {_presets()}\n{yaml_text.dump(config)}", end="")
        return
    from torchrl_ext.training import loop

    loop.run(config)


def _presets() -> str:
    return f"presets: {', '.join(preset_names())}"
