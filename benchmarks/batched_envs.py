"""TorchRL's batched envs beside `make_env`'s, and `torchrl_ext.rollout` beside `env.rollout`.

It needs MuJoCo.
"""

import argparse
import statistics
import time
import warnings
from functools import partial

import torch
import workloads
from measuring.rounds import interleave_calls
from peers import stock
from torchrl import envs
from torchrl.envs import GymEnv, ParallelEnv, SerialEnv, TransformedEnv

from torchrl_ext import SyncDataCollector, make_env, rollout

NAME, SIZES = "HalfCheetah-v5", (17, 6)
STEPS = 1000  # Of each env in a round: one episode, so that every round has its resets.
WARM_UPS = 3
ROUNDS = 7

NORMALISERS = {
    "ObservationNorm": lambda: envs.ObservationNorm(0.1, 2.0, in_keys=["observation"]),
    "VecNormV2": lambda: envs.VecNormV2(["observation"], reduce_batch_dims=True),
}


def transformed(env, normaliser):
    usual = envs.StepCounter(), envs.RewardSum(), envs.DoubleToFloat(), envs.InitTracker()
    return TransformedEnv(env, envs.Compose(*usual, NORMALISERS[normaliser]()))


def cheetah(normaliser=None):
    env = GymEnv(NAME)
    if normaliser:
        return transformed(env, normaliser)
    return TransformedEnv(env, envs.DoubleToFloat())


def collecting(env, fuse=True, steps=STEPS):
    policy = workloads.continuous_policy(*SIZES)
    return stock.collect(env, policy, steps, "cpu", cls=SyncDataCollector, fuse=fuse)


def compare(runs, clock=time.process_time):
    """Print the median of each run's rate over the first run's, in interleaved rounds."""
    rates = interleave_calls(runs, WARM_UPS, ROUNDS, clock)
    baseline = next(iter(rates.values()))
    for name, own in rates.items():
        ratio = statistics.median(rate / base for rate, base in zip(own, baseline, strict=True))
        best = max(own)
        print(f"  {name:<48}{ratio:7.2f}x{best:12,.0f} frames/s at best", flush=True)


def serial():
    for count in (1, 8):
        print(f"{count} x {NAME}")
        runs = {"make_env": collecting(make_env(f"gym:{NAME}", count))}
        runs["SerialEnv, DoubleToFloat inside"] = collecting(SerialEnv(count, cheetah))
        for name in NORMALISERS:
            inside = SerialEnv(count, partial(cheetah, name))
            outside = transformed(SerialEnv(count, partial(GymEnv, NAME)), name)
            runs[f"SerialEnv, five inside with {name}"] = collecting(inside)
            runs[f"SerialEnv, five outside with {name}"] = collecting(outside)
        compare(runs)


def parallel():
    """By the wall clock, as other processes do the work."""
    print(f"2 x {NAME}")
    workers = partial(ParallelEnv, 2, cheetah, mp_start_method="fork")
    runs = {"ParallelEnv, stock path": collecting(workers(), fuse=False, steps=200)}
    runs["ParallelEnv"] = collecting(workers(), steps=200)
    runs["make_env"] = collecting(make_env(f"gym:{NAME}", 2), steps=200)
    compare(runs, time.perf_counter)


@torch.no_grad()
def evaluation():
    def compare_on(name, make, policy, steps):
        print(f"{name}, {steps} steps a call")
        theirs, ours = make(), make()
        runs = {"env.rollout": lambda: theirs.rollout(steps, policy).numel()}
        runs["torchrl_ext.rollout"] = lambda: rollout(ours, steps, policy, fuse=True).numel()
        compare(runs)

    policy = workloads.continuous_policy(*SIZES)
    compare_on(NAME, partial(cheetah, "ObservationNorm"), policy, STEPS)
    compare_on("16 pendulums", partial(workloads.pendulum, 16), workloads.continuous_policy(), 200)


PARTS = {"serial": serial, "parallel": parallel, "rollout": evaluation}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Support of VecNormV2")
    for part in options.parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main()
