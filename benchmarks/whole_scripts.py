"""Whole scripts of sota-implementations, from start to exit, with and without their `--stock` flag.

The settings are those of TorchRL's own scripts, in shorter runs. The kernel cache starts empty.
The two ways run in interleaved rounds, because the machine's speed drifts.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring.cores import confine

SCRIPTS = Path(__file__).parents[1] / "sota-implementations"
RUNS = {
    "ppo": "--env=HalfCheetah-v5 --num-envs=1 --steps=2048 --epochs=10 --minibatch-size=64 "
    "--lr=3e-4 --iterations=40",
    "sac": "--env=HalfCheetah-v5 --width=256 --lr=3e-4 --frames-per-batch=1000 "
    "--random-frames=5000 12000",
    "td3": "--env=HalfCheetah-v5 --width=256 --lr=3e-4 --frames-per-batch=1000 "
    "--random-frames=5000 12000",
    "dqn": "--env=CartPole-v1 --num-envs=1 --frames-per-batch=1000 --updates=100 --lr=2.5e-4 "
    "--buffer-size=10000 100000",
    "mappo": "--iterations=10",
}


def seconds(name, *flags):
    command = [sys.executable, SCRIPTS / name / f"{name}.py", *RUNS[name].split(), *flags]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "TORCHRL_EXT_CACHE": folder}
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scripts", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    confine(1)
    for name in options.scripts:
        device = f"--device={options.device}"
        ratios = []
        for _ in range(options.rounds):
            ours = seconds(name, device)
            stock = seconds(name, device, "--stock")
            ratios.append(stock / ours)
            print(f"  {name}: {ours:.0f} s, stock {stock:.0f} s", flush=True)
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(f"{name}: {statistics.median(ratios):.1f}x ({spread})", flush=True)


if __name__ == "__main__":
    main()
