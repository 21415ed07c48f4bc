"""`pettingzoo:` envs: a module's parallel env, or else its turn-based one."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.config.places import PETTINGZOO_FAMILIES
from torchrl_ext.devices import Device
from torchrl_ext.envs import factory
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import not_training


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    return portable(name, **kwargs)(num_envs, device)


def portable(name: str, /, **kwargs: Any) -> Callable[[int, Device], EnvBase]:
    return factory.batcher_of(partial(_make_one, _maker(name), name), **kwargs)


def _make_one(maker: Callable[..., Any], name: str, /, **kwargs: Any) -> Any:
    """PettingZoo's functions take any arguments, and hand them on."""
    try:
        return maker(**kwargs)
    except (TypeError, AssertionError) as error:
        if not kwargs:
            raise
        raise UsageError(f"pettingzoo:{name} does not take {kwargs}: {error}") from None


def _maker(name: str) -> Callable[..., Any]:
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UsageError(
            f"pettingzoo:{name} should name a module, as pettingzoo:classic.tictactoe_v3 does. "
            "Name a file or a function as py:FILE_OR_MODULE:NAME."
        )
    full = f"pettingzoo.{name}" if name.partition(".")[0] in PETTINGZOO_FAMILIES else name
    try:
        with not_training(full), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It recommends its registry.
            module = import_module(full)
    except ImportError as error:
        raise UsageError(
            f"pettingzoo:{name} cannot be imported: {error}. Check its name and version, and "
            "install what it needs, as in pip install 'pettingzoo[classic]' mpe2. An env of your "
            "own is py:FILE:NAME."
        ) from None
    makers = (getattr(module, each, None) for each in ("parallel_env", "env"))
    if (maker := next(filter(callable, makers), None)) is None:
        raise UsageError(
            f"{full} has neither parallel_env nor env. Name an env's own module, as in "
            "pettingzoo:mpe2.simple_spread_v4."
        )
    return maker
