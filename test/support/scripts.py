"""Runs a script of sota-implementations in this process."""

import contextlib
import io
import re
import runpy
import sys
from unittest.mock import patch

from support.launch import ROOT


def returns_of(command, *flags):
    """Each return that it prints."""
    name, *words = command.split()
    script = str(ROOT / "sota-implementations" / name / f"{name}.py")
    with (
        patch.object(sys, "argv", [script, *words, *flags]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(script, run_name="__main__")
    return list(map(float, re.findall(r"return (\S+)", output.getvalue())))
