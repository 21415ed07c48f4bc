"""Joins a Ray cluster, or starts one that stays on this machine."""

from __future__ import annotations

import logging
import os
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torchrl_ext.errors import RunError, require

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system: listen on loopback alone.
}


@contextmanager
def connected(address: str | None) -> Iterator[bool]:
    """Says whether the cluster is our own. One that this process has joined is left as it is."""
    require("ray", "ray", "Running on Ray")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        if address:
            import ray

            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from None
        else:
            stack.enter_context(variables(_PRIVATE))
            import ray

            # Without this file in its home, Ray asks the clouds' metadata servers where it runs.
            home = stack.enter_context(tempfile.TemporaryDirectory())
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            # A process keeps its first token, so each of its clusters has to find the same one.
            usual, ours = (Path(folder, ".ray", "auth_token") for folder in (Path.home(), home))
            _offer(usual, ours)
            stack.enter_context(_on_loopback())
            # Ray's workers run at a low priority, so any busy program would starve the learners.
            eager = {"RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0")}  # noqa: SIM112
            with variables({"HOME": home, "PYTHONUSERBASE": site.getuserbase(), **eager}):
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
            _offer(ours, usual)
        stack.callback(ray.shutdown)
        yield not address


def _offer(source: Path, target: Path) -> None:
    with suppress(OSError):
        if source.exists() and not target.exists():
            target.parent.mkdir(mode=0o700, exist_ok=True)
            shutil.copy(source, target)


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Ray reads its variable when it is imported, and the user may have done that already."""
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
