"""Run a script, and say where its time went, what was not fused, and what to change first."""

from __future__ import annotations

import argparse
import math
import os

from torchrl_ext.errors import UsageError, nearest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [-h] [--seconds N] SCRIPT [ARGS ...]"
    parser.add_argument(
        "--seconds", type=float, metavar="N", help="interrupt it after so long, imports included"
    )
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS]",
        help="as after `python`; all that follows SCRIPT is the script's",
    )


def run(options: argparse.Namespace) -> int:
    from torchrl_ext.explain import report, run_script

    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        raise UsageError("explain needs a script, as in `torchrl-ext explain train.py --lr 3e-4`.")
    _check_script(command[0])
    if options.seconds is not None and not 0 < options.seconds < math.inf:
        raise UsageError(
            f"--seconds takes a time above 0, and was given {options.seconds:g}. "
            "Leave it out to run the script to its end."
        )
    result = run_script(command, options.seconds)
    print(f"\n{report(result)}")
    return result.status


def _check_script(script: str) -> None:
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise UsageError(f"{script} is a folder. Name the script in it.")
    if os.path.exists(script):
        return
    if os.path.basename(script).startswith("python") and not script.endswith(".py"):
        raise UsageError(f"Leave out {script!r}: explain starts Python itself.")
    folder, name = os.path.split(script)
    names = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    raise UsageError(f"There is no script {script}.{nearest(name, names) or ' Give its path.'}")
