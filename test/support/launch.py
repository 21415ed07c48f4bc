"""Starts real processes, on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(folder, *arguments, **variables):
    folders = ROOT, ROOT / "test", ROOT / "test/support/startup", ROOT / "benchmarks"
    paths = os.pathsep.join(map(str, folders))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(folder, *arguments, ranks=2, port=None, **variables):
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        "--local-addr=127.0.0.1",
    ]
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return start(folder, *launcher, *address, *arguments, **variables)


def finish(process, status=0):
    """The output of a process. A status of None stands for any failure."""
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def wait_for(condition, process=None):
    """The deadline only ends a test that would otherwise hang."""
    deadline = time.monotonic() + 300
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)
