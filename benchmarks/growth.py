"""Time, memory and compile time as the envs or the steps grow tenfold. Needs Linux."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed import confine

SIZES = [(1024, 256), (10240, 256), (1024, 2560)]


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(num_envs, steps):
    import workloads

    from torchrl_ext import SyncDataCollector

    def batches(num_envs, steps, fuse):
        env, policy = workloads.cartpole(num_envs), workloads.discrete_policy()
        options = {"frames_per_batch": num_envs * steps, "auto_register_policy_transforms": False}
        return iter(SyncDataCollector(env, policy, fuse=fuse, **options))

    next(batches(2, 64, "auto"))  # Loads the code that any first use of torch would.
    before, marks = resident("VmRSS"), [time.perf_counter()]
    for _, batch in zip(range(4), batches(num_envs, steps, True), strict=False):
        size = batch.bytes()
        marks.append(time.perf_counter())
    each = (marks[-1] - marks[1]) / 3
    print(
        f"{num_envs:>6} envs, {steps:>5} steps: {each:.3f} s a batch, "
        f"start-up {marks[1] - marks[0] - each:.1f} s, "
        f"batch {size / 2**20:.0f} MiB, peak {(resident('VmHWM') - before) / size:.2f}x that"
    )


if __name__ == "__main__":
    confine(1)
    for size in SIZES:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", f"import growth; growth.measure{size}"]
            environment = {**os.environ, "TORCHRL_EXT_CACHE": cache}
            subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
