"""Runs a command's function in a fresh process, where nothing is imported or traced yet."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path


def call_in_fresh_process(function, *arguments, cache):
    """What the function returns there. That and the arguments must be Python literals.

    Args:
        function: One from the top level of a command's file.
        cache: The folder for compiled kernels. With an empty one, the start is cold.
    """
    script = Path(inspect.getfile(function))
    call = f"{script.stem}.{function.__name__}(*{arguments!r})"
    done = subprocess.run(
        [sys.executable, "-c", f"import {script.stem}; print(repr({call}))"],
        cwd=script.parent,
        env={**os.environ, "TORCHRL_EXT_CACHE": cache},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{call} ended with status {done.returncode}:\n{done.stderr}")
    return ast.literal_eval(done.stdout)
