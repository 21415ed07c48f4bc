"""Train from a preset or a YAML file, or resume a run."""

from __future__ import annotations

import argparse
import copy
import os
import re
import shlex
import textwrap

from torchrl_ext.api import launch
from torchrl_ext.config import yaml_text
from torchrl_ext.config.loading import load_config, parse_override, preset_names
from torchrl_ext.config.run import ALGORITHM_CONFIGS, Config
from torchrl_ext.config.saved import resume
from torchrl_ext.config.schema import leaves
from torchrl_ext.errors import UsageError, expand
from torchrl_ext.runs.launch_config import load_launch
from torchrl_ext.training.signals import Interrupted


def add_words(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[PRESET | FILE.yaml] key=value",
        help="the preset is ppo by default",
    )
    add_trust(parser)


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust", action="store_true", help="let a run from elsewhere import the code it names"
    )


def read_words(words: list[str], trust: bool) -> Config:
    named = bool(words) and ("=" not in words[0] or words[0].lower().endswith((".yaml", ".yml")))
    source, *overrides = words if named else ["ppo", *words]
    return load_launch(source, map(parse_override, overrides), trust)


def configure(parser: argparse.ArgumentParser) -> None:
    add_words(parser)
    parser.add_argument("--print-config", action="store_true", help="show every key and stop")
    parser.add_argument("--seeds", metavar="0,1,2", help="train these in turn, in run_dir/seed_N")
    lines = [textwrap.fill(_presets())]
    for place, algorithm in enumerate(ALGORITHM_CONFIGS):
        lines += ["", f"{'algo keys' if place else 'keys, with the defaults'} of {algorithm}:"]
        lines += [
            f"  {f'{name}={yaml_text.flow(value)}':<38} {meaning}"
            for name, value, meaning in leaves(load_config(algorithm))
            if name.startswith("algo.") or not place
        ]
    parser.epilog = "\n".join(lines)


def run(options: argparse.Namespace) -> None:
    config = read_words(options.words, options.trust)
    if options.print_config:
        print(f"# {_presets()}\n{yaml_text.dump(config)}", end="")
    elif options.seeds is None:
        launch(config)
    else:
        _train_seeds(config, options.seeds)


def _train_seeds(config: Config, listed: str) -> None:
    """The same command resumes: seeds that have finished are only evaluated again."""
    listed = listed.replace(" ", "")
    if not re.fullmatch(r"\d{1,18}(,\d{1,18})+,?|\d{1,18},", listed):
        raise UsageError(f"--seeds takes a list such as 0,1,2, not {listed!r}.")
    if "seed" in config.overridden:
        raise UsageError("Give either --seeds or seed=, not both.")
    from torchrl_ext.runs import config_file
    from torchrl_ext.runs.files import argument
    from torchrl_ext.training.run_dir import fresh_path

    folder = config.run_dir or str(fresh_path(config))
    if begun := sorted(expand(folder).glob(f"seed_*/{config_file.NAME}")):
        # A further seed is trained like those.
        resume(config, config_file.read(begun[0].parent), with_code=False)
    config.given |= {"seed"}
    for seed in dict.fromkeys(map(int, filter(None, listed.split(",")))):
        each = copy.deepcopy(config)
        each.seed, each.run_dir, each.source = seed, os.path.join(folder, f"seed_{seed}"), None
        try:
            launch(each)
        except Interrupted as stop:
            hint = f"Seed {seed} is saved. To resume, add {argument('run_dir', folder)}"
            raise Interrupted(stop.number, hint) from None
    if os.environ.get("RANK", "0") == "0":
        print(f"To compare them: torchrl-ext compare {shlex.quote(folder)}")


def _presets() -> str:
    return f"presets: {', '.join(preset_names())}"
