"""Runs `python SCRIPT ARGS` under the profiler, to its end or to a time limit."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchrl_ext import plan_log
from torchrl_ext.explain.profiler import Profiler
from torchrl_ext.explain.signals import Relay
from torchrl_ext.explain.source import Stack

GRACE_SECONDS = 10.0  # After the time limit, for the script's clean-up.
_PR_SET_PDEATHSIG, _PR_SET_PTRACER = 1, 0x59616D61


@dataclass(frozen=True)
class Run:
    """What was seen of a script.

    Attributes:
        status: Its exit status as a shell gives it, or 0 if the time limit has ended it.
        timed_out: Whether the time limit has ended it.
        stacks: How often each stack was sampled.
        entries: The plans that it has logged, in order.
        failure: Why the profiler could not attach.
    """

    status: int
    timed_out: bool
    stacks: Counter[Stack]
    entries: list[plan_log.Entry]
    failure: str | None = None


def run_script(command: Sequence[str], seconds: float | None) -> Run:
    """Run a script with its arguments. At the time limit it is interrupted, as by Ctrl-C."""
    with tempfile.TemporaryDirectory() as folder, Relay(seconds is not None) as relay:
        log, marker = Path(folder, "plans"), Path(folder, "time is up")
        log.touch()
        profiler = Profiler(Path(folder, "stacks"))
        variables = {**os.environ, plan_log.VARIABLE: str(log)}
        if seconds is not None:
            variables |= _quiet_limit(marker)
        deadline = time.monotonic() + (seconds or math.inf)
        script = _start(command, variables)
        try:
            profiler.attach(script)
            timed_out = not _wait(script, relay, deadline)
            profiler.stop()
            if timed_out:
                marker.touch()
                script.send_signal(signal.SIGINT)
                _wait(script, relay, time.monotonic() + GRACE_SECONDS)
        finally:
            profiler.stop()
            script.kill()
        code = script.wait()
        if timed_out and code in (-signal.SIGINT, -signal.SIGKILL, 128 + signal.SIGINT):
            code = 0
        status = code if code >= 0 else 128 - code
        return Run(status, timed_out, profiler.stacks(), plan_log.read(log), profiler.failure)


def _quiet_limit(marker: Path) -> dict[str, str]:
    """The variables for `startup/sitecustomize.py`, which takes them away again."""
    folders = [str(Path(__file__).with_name("startup"))]
    if os.environ.get("PYTHONPATH"):
        folders.append(os.environ["PYTHONPATH"])
    return {"PYTHONPATH": os.pathsep.join(folders), "TORCHRL_EXT_TIME_IS_UP": str(marker)}


def _start(command: Sequence[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    prepare = functools.partial(_tie_to, os.getpid()) if sys.platform == "linux" else None
    return subprocess.Popen(
        [sys.executable, "--", *command], env=variables, close_fds=False, preexec_fn=prepare
    )


def _tie_to(parent: int) -> None:
    """End with the parent, and let its profiler in: Ubuntu's default admits only ancestors."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    prctl(_PR_SET_PTRACER, ctypes.c_ulong(parent), 0, 0, 0)


def _wait(script: subprocess.Popen[bytes], relay: Relay, deadline: float) -> bool:
    """Says whether the script has ended by the deadline."""
    while script.poll() is None and time.monotonic() < deadline:
        relay.pass_on(script)
        with suppress(subprocess.TimeoutExpired):
            script.wait(0.05)
    return script.returncode is not None
