"""TorchRL's batched envs beside `make_env`'s, and `torchrl_ext.rollout` beside `env.rollout`.

Name the parts to run: serial, parallel, rollout. By default all run. They need MuJoCo.
"""

import statistics
import sys
import time
import warnings
from functools import partial

import torch
import workloads
from peers import stock
from torchrl import envs
from torchrl.envs import GymEnv, ParallelEnv, SerialEnv, TransformedEnv

from torchrl_ext import SyncDataCollector, make_env, rollout

NAME, SIZES = "HalfCheetah-v5", (17, 6)
STEPS = 1000  # Of each env in a turn: one episode, so that every turn has its resets.
WARM_UP, ROUNDS = 3, 7

NORMALISERS = {
    "ObservationNorm": lambda: envs.ObservationNorm(0.1, 2.0, in_keys=["observation"]),
    "VecNormV2": lambda: envs.VecNormV2(["observation"], reduce_batch_dims=True),
}


def transformed(env, normaliser):
    usual = envs.StepCounter(), envs.RewardSum(), envs.DoubleToFloat(), envs.InitTracker()
    return TransformedEnv(env, envs.Compose(*usual, NORMALISERS[normaliser]()))


def cheetah(normaliser=None):
    env = GymEnv(NAME)
    return transformed(env, normaliser) if normaliser else TransformedEnv(env, envs.DoubleToFloat())


def collecting(env, fuse=True, steps=STEPS):
    policy = workloads.continuous_policy(*SIZES)
    return stock.collect(env, policy, steps, "cpu", cls=SyncDataCollector, fuse=fuse)


def compare(runs, clock=time.process_time):
    """The runs take turns. Prints the median of each one's rate over that of the first."""

    def rate(run):
        start = clock()
        return run() / (clock() - start)

    rates = [list(map(rate, runs.values())) for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    for i, name in enumerate(runs):
        ratio = statistics.median(turn[i] / turn[0] for turn in rates)
        best = max(turn[i] for turn in rates)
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
    runs = {"ParallelEnv, stock path": collecting(workers(), False, 200)}
    runs["ParallelEnv"] = collecting(workers(), True, 200)
    runs["make_env"] = collecting(make_env(f"gym:{NAME}", 2), True, 200)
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Support of VecNormV2")
    parts = {"serial": serial, "parallel": parallel, "rollout": evaluation}
    for part in sys.argv[1:] or parts:
        parts[part]()
