"""Lets a base class finish an env once the `__init__` of its subclass has returned."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

from torchrl.envs import EnvBase


class _Finishing(ABCMeta):
    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        env = super().__call__(*arguments, **options)
        env._after_init()
        return env


class AfterInit(type(EnvBase), _Finishing):  # type: ignore[misc]
    """A metaclass that calls the env's `_after_init`, before TorchRL checks and locks the specs."""
