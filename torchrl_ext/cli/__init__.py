"""The `torchrl-ext` command. Each subcommand is a module with `configure` and `run`."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from torchrl_ext.cli import check_env, compare, doctor, evaluate, explain, export, size, train, tune
from torchrl_ext.console import drop_unwritable_output, forgiving_output
from torchrl_ext.errors import RunError, UsageError
from torchrl_ext.training.signals import Interrupted

COMMANDS: dict[str, Any] = {
    "train": train,
    "eval": evaluate,
    "export": export,
    "compare": compare,
    "tune": tune,
    "size": size,
    "check-env": check_env,
    "doctor": doctor,
    "explain": explain,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 2 for a mistake of the user's, and 1 for a run that failed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may not fit the locale.
    launcher = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    launcher.add_argument("--local-rank", "--local_rank")  # Older launchers add it.
    words = list(sys.argv[1:] if arguments is None else arguments)
    # The arguments and the environment of a user's script have to reach it as they are.
    runs_script = next((word for word in words if word in COMMANDS), None) == "explain"
    end = words.index("explain") if runs_script else len(words)
    launched, rest = launcher.parse_known_args(words[:end])
    rest += words[end:]
    if launched.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", launched.local_rank)
    if not runs_script:
        _spin_briefly()

    parser = argparse.ArgumentParser(prog="torchrl-ext", description="Fast RL on top of TorchRL.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        layout = argparse.RawDescriptionHelpFormatter
        summary = module.__doc__
        module.configure(
            subparsers.add_parser(name, help=summary, description=summary, formatter_class=layout)
        )
    if rest[:1] == ["explain"]:
        command, options = rest[0], subparsers.choices[rest[0]].parse_args(rest[1:])
    elif rest and rest[0] in COMMANDS:  # Intermixed, so that flags may stand between overrides.
        command, options = rest[0], subparsers.choices[rest[0]].parse_intermixed_args(rest[1:])
    else:
        options = parser.parse_args(rest)
        command = options.command
    try:
        return _run(command, options)
    finally:
        drop_unwritable_output()


@forgiving_output()
def _run(command: str, options: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return COMMANDS[command].run(options) or 0
    except (UsageError, RunError) as error:
        print(f"torchrl-ext: {error}", file=sys.stderr)
        return _failed(error, 2 if isinstance(error, UsageError) else 1)
    except SystemExit as stop:
        print(
            f"torchrl-ext: the env, or other code of yours, called sys.exit({stop.code!r}).",
            file=sys.stderr,
        )
        return _failed(stop, 1)
    except Interrupted as stop:
        if os.environ.get("RANK", "0") == "0":
            print(stop, file=sys.stderr)
        return _failed(stop, 128 + stop.number)
    except KeyboardInterrupt as stop:
        return _failed(stop, 130)


def _failed(error: BaseException, status: int) -> int:
    """Note the error where Python notes an uncaught one.

    Isaac Sim ends the process itself at exit, and with the status 0 unless it finds one there.
    """
    vars(sys)["last_exc"] = error.with_traceback(None)
    return status


def _spin_briefly() -> None:
    """By default torch's threads spin for milliseconds, also for a thread that awaits their core.

    While another program keeps a core busy, small ops then take tens of times as long. OpenMP
    reads the variable when torch is loaded.
    """
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {str(message).removeprefix('torchrl_ext: ')}", file=sys.stderr)
