"""Controls which cores a benchmark has, and how many threads."""

import os
import subprocess
import sys
from contextlib import contextmanager


def confine(threads):
    """Hold this process and its children to some cores. JAX obeys nothing else."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])


def on_threads(count, set_up):
    """A contender that has this many threads whenever it runs."""
    import torch

    def run():
        if torch.get_num_threads() != count:  # Setting it empties oneDNN's cache.
            torch.set_num_threads(count)
        return work()

    torch.set_num_threads(count)
    work = set_up()
    return run


@contextmanager
def busy_core():
    """Another program spins on a core meanwhile."""
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        spinner.kill()
        spinner.wait()
