"""`make` with too old a Python says so before it installs anything."""

import re
import subprocess
import sys
import tomllib

from support.launch import ROOT


def test_an_old_python_is_named_with_the_remedy(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    least = int(re.fullmatch(r">=3\.(\d+)", project["requires-python"])[1])
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exec "{sys.executable}" -c '
        f'"import sys; sys.version_info = (3, {least - 1}, 9); $2"\n'
    )
    python.chmod(0o755)

    command = ["make", "demo", f"PYTHON={python}", f"VENV={tmp_path / 'venv'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode and "-m venv" not in done.stdout
    assert f"needs Python 3.{least} or later" in done.stderr
    assert "make demo PYTHON=" in done.stderr
