"""py-spy, which reads a process's stacks from outside.

A profiler inside the process would need the profile function that tracing uses, or a signal or a
thread, both of which `fuse` heeds. It would also slow Python down, but not compiled code.
py-spy pauses the process for each sample. With `--nonblocking` it loses a third of the samples of
deep Python code, and none of compiled code.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from pathlib import Path

from torchrl_ext.errors import UsageError
from torchrl_ext.explain.source import Frame, Stack

RATE = 100  # Samples in a second.
ATTACH_SECONDS = 3.0  # It cannot attach until the script's Python has started.
_REFUSED = re.compile("permission|requires root", re.IGNORECASE)
_FRAME = re.compile(r"(.+?) \((.*?)(?::(\d+))?\)(?:;|$)")


class Profiler:
    """Samples one process.

    Args:
        output: A file for py-spy.

    Attributes:
        failure: What py-spy said, if it could not attach.
    """

    def __init__(self, output: Path) -> None:
        folders = (
            sysconfig.get_path("scripts"),
            os.path.dirname(sys.executable),
            *os.get_exec_path(),
        )
        program = shutil.which("py-spy", path=os.pathsep.join(folders))
        if program is None:
            raise UsageError("explain needs the profiler py-spy. Run `pip install py-spy`.")
        self._command = [program, "record", "--format=raw", f"--output={output}"]
        self._command += [f"--rate={RATE}", "--idle", "--full-filenames"]
        self._output = output
        self._process: subprocess.Popen[str] | None = None
        self.failure: str | None = None

    def attach(self, script: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + ATTACH_SECONDS
        while script.poll() is None:
            process = subprocess.Popen(
                [*self._command, f"--pid={script.pid}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,  # Ctrl-C would stop it, though the script may go on.
            )
            assert process.stdout is not None
            greeting = process.stdout.readline()
            if greeting.startswith("py-spy>"):
                self._process = process
                return
            process.communicate()
            if time.monotonic() > deadline or _REFUSED.search(greeting):
                self.failure = greeting.strip() or "no answer"
                return
            time.sleep(0.02)

    def stop(self) -> None:
        if self._process is not None:
            self._process.send_signal(signal.SIGINT)
            self._process.communicate()
            self._process = None

    def stacks(self) -> Counter[Stack]:
        """How often the main thread was seen with each stack."""
        if not self._output.exists():
            return Counter()
        return parse(self._output.read_text(errors="replace"))


def parse(text: str) -> Counter[Stack]:
    """Read lines such as `<module> (a.py:9);main (a.py:4) 17`."""
    counts: Counter[Stack] = Counter()
    for row in text.splitlines():
        frames, _, count = row.rpartition(" ")
        found = _FRAME.findall(frames)
        stack = tuple(Frame(name, file, int(line or 0)) for name, file, line in found)
        if stack and stack[0].name == "<module>":  # Other threads begin in `threading`.
            counts[stack] += int(count)
    return counts
