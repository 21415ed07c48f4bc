"""Time, memory and compile time as the envs or the steps grow tenfold. Needs Linux."""

import argparse
import re
import tempfile
import time
from pathlib import Path

from measuring.cores import confine
from measuring.processes import call_in_fresh_process

SIZES = [(1024, 256), (10240, 256), (1024, 2560)]  # Envs, and steps in a batch.


def memory_bytes(field):
    status = Path("/proc/self/status").read_text()
    kibibytes = re.search(rf"{field}:\s+(\d+)", status)[1]
    return 1024 * int(kibibytes)


def measure(num_envs, steps):
    """One line of the results."""
    import workloads

    from torchrl_ext import SyncDataCollector

    def batches(num_envs, steps, fuse):
        env, policy = workloads.cartpole(num_envs), workloads.discrete_policy()
        options = {"frames_per_batch": num_envs * steps, "auto_register_policy_transforms": False}
        return iter(SyncDataCollector(env, policy, fuse=fuse, **options))

    next(batches(2, 64, "auto"))  # Loads the code that any first use of torch would.
    before = memory_bytes("VmRSS")
    marks = [time.perf_counter()]
    for _, batch in zip(range(4), batches(num_envs, steps, True), strict=False):
        size = batch.bytes()
        marks.append(time.perf_counter())
    each = (marks[-1] - marks[1]) / 3
    peak = memory_bytes("VmHWM") - before
    return (
        f"{num_envs:>6} envs, {steps:>5} steps: {each:.3f} s a batch, "
        f"start-up {marks[1] - marks[0] - each:.1f} s, "
        f"batch {size / 2**20:.0f} MiB, peak {peak / size:.2f}x that"
    )


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    confine(1)
    for num_envs, steps in SIZES:
        with tempfile.TemporaryDirectory() as cache:
            print(call_in_fresh_process(measure, num_envs, steps, cache=cache), flush=True)


if __name__ == "__main__":
    main()
