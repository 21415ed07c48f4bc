"""Check an env's spaces, seeding and resets, and report whether it compiles and how fast it is."""

from __future__ import annotations

import argparse

from torchrl_ext.config.loading import build_config, flat, parse_override
from torchrl_ext.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", help="as for env.name, such as gym:CartPole-v1 or py:FILE.py:NAME"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="as for train, such as env.kwargs.g=9.81, env.num_envs=64 or device=cpu",
    )


def run(options: argparse.Namespace) -> int:
    if "=" in options.name.partition(":")[0]:
        raise UsageError(
            f"The env's name comes first, and {options.name!r} is a setting. "
            "Write, for example: torchrl-ext check-env gym:Pendulum-v1 env.kwargs.g=9.81"
        )
    settings = [("env.name", options.name), *map(parse_override, options.overrides)]
    config = build_config([flat(settings, "the arguments")])

    from torchrl_ext.training.env_check.checks import check_env
    from torchrl_ext.training.env_check.findings import Level

    problems = 0
    for finding in check_env(config):
        print(finding.line(), flush=True)
        problems += finding.level is Level.FAILED
    if problems:
        print(f"Found {problems} problem{'s' if problems > 1 else ''} in {config.env.name}.")
        return 1
    print(f"Found no problem in {config.env.name}.")
    return 0
