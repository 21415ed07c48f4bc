"""Runs the checks in order, and turns the env's exceptions and warnings into findings."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch

from torchrl_ext.config.run import Config
from torchrl_ext.devices import resolve_device
from torchrl_ext.envs.registry import check_workers
from torchrl_ext.errors import SlowPathWarning, UsageError
from torchrl_ext.training.env_check.findings import Finding, Level, describe_error
from torchrl_ext.training.env_check.player import Subject
from torchrl_ext.training.env_check.random_play import RandomPlay
from torchrl_ext.training.env_check.reset_mask import check_reset_mask, has_own_reset
from torchrl_ext.training.env_check.seeding import check_seeding
from torchrl_ext.training.env_check.speed import check_speed

MOST_WARNINGS = 5

Check = Callable[[Subject], Iterator[Finding]]


def check_env(config: Config) -> Iterator[Finding]:
    """The findings, each as soon as it is known.

    Raises:
        UsageError: The name or a setting is wrong, so that there is no env to check.
    """
    subject = Subject(config, resolve_device(config.device))
    with warnings.catch_warnings(record=True) as caught, torch.no_grad(), subject.device.activate():
        # The report says all of this itself.
        warnings.filterwarnings("ignore", category=SlowPathWarning)
        warnings.filterwarnings("ignore", module="gymnasium.utils.passive_env_checker")
        yield from _findings(subject)
    texts = (str(each.message).removeprefix("torchrl_ext: ") for each in caught)
    for text in list(dict.fromkeys(texts))[:MOST_WARNINGS]:
        yield Finding("warnings", Level.WARNING, text)


def _findings(subject: Subject) -> Iterator[Finding]:
    config = subject.config.env
    checks: dict[str, Check] = {"seeding": check_seeding}
    with ExitStack() as stack:
        try:
            check_workers(config.name, config.kwargs, config.num_envs, config.num_workers)
            player = stack.enter_context(subject.built())
        except UsageError:
            raise
        except Exception as error:
            yield Finding("building", Level.FAILED, describe_error(error))
            return
        play = RandomPlay(player, subject)
        yield from play.run()
        if play.has_crashed:
            return
        if has_own_reset(player.env):
            checks["reset"] = check_reset_mask
    checks["rate"] = check_speed
    for name, check in checks.items():
        try:
            yield from check(subject)
        except Exception as error:
            yield Finding(name, Level.FAILED, describe_error(error))
