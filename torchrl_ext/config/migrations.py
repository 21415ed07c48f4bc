"""The configs of earlier releases. `runs/migrations` has their checkpoints."""

from __future__ import annotations

import re
from typing import Any

from torchrl_ext.config import yaml_text
from torchrl_ext.config.run import VERSION
from torchrl_ext.errors import UsageError

# Format 1 lacks these keys, and its weights mean something else under their defaults.
IMPLIED_BY_FORMAT_1 = {"model.scale_actions": False, "model.action_mask": None}
UNKNOWN_PARTIAL = "functools:<partial>"


def version_of(text: str) -> int:
    return int(yaml_text.parse(text, "the checkpoint's config").get("version", 1))


def upgrade_file(keys: dict[str, Any], origin: str) -> dict[str, Any]:
    """The keys of any config file. What its `version` once chose is now in the checkpoint."""
    version = str(keys.get("version"))
    if version.isdecimal() and int(version) > VERSION:
        raise UsageError(f"{origin} has version {version}, from a newer torchrl_ext. Upgrade.")
    return keys | {"version": VERSION} if version in ("1", "2") else keys


def upgrade_saved(keys: dict[str, Any], origin: str) -> dict[str, Any]:
    """The keys that a run has written."""
    if keys.get("model.factory") == "functools:partial":  # Format 1 named every partial so.
        keys["model.factory"] = UNKNOWN_PARTIAL
    return IMPLIED_BY_FORMAT_1 | upgrade_file(keys, origin)


def is_former_name(saved: str | None, name: str | None) -> bool:
    """Whether format 1 saved this `model.factory` so: a partial, or an object by its class."""
    if name is None:
        return False
    return saved == (UNKNOWN_PARTIAL if name.endswith(")") else re.sub(r":<(\w+)>$", r":\1", name))


def is_former_draw(key: str, saved: Any, drawn: Any) -> bool:
    """A sweep of format 1 drew whole numbers between whole bounds, also for an env's arguments."""
    return key.startswith("env.kwargs.") and type(saved) is int and type(drawn) is float
