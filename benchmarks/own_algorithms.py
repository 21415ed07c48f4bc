"""PPO and SAC as users write them, beside the built-in ones: CPU rates, and launches on a GPU.

Both sides have the same env, networks, minibatches and updates. Rates are of whole iterations, in
interleaved rounds of CPU time. Launches are those of one update, counted as in kernel_launches.py.
"""

import argparse
import logging
import statistics
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from measuring.launches import count, last_schedule
from measuring.rounds import interleave_calls

from torchrl_ext.config.loading import load_config
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

EXAMPLES = Path(__file__).parents[1] / "sota-implementations/own"
OFF_POLICY = {"env.num_envs": 4, "rollout_steps": 16, "model.normalize_observations": False}
# The settings of both, and those of the built-in and of the user's alone.
PAIRS = {
    "ppo": ({"algo.epochs": 10, "algo.minibatches": 8}, {}, {}),
    "sac": (
        {**OFF_POLICY, "model.hidden": [64, 64], "algo.buffer_frames": 100_000},
        {"algo.random_frames": 0},
        {"algo.first_frames": 0},
    ),
}


def learner(name, is_own):
    both, built_in, own = PAIRS[name]
    if is_own:
        own = {**own, "algo.name": f"py:{EXAMPLES / name}.py:{name.upper()}"}
    settings = {
        "env.name": "torch:Pendulum",
        "device": "cpu",
        **both,
        **(own if is_own else built_in),
    }
    return Learner(load_config(name, settings.items()), Ranks(CPU))


def iterate(learner, iterations):
    for _ in range(iterations):
        learner.iterate(StopRequest())
    return iterations * learner.batch_frames


def run_briefly(name, is_own):
    with closing(learner(name, is_own)) as each:
        iterate(each, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print("| | Built-in frames/s | Own | Share | Built-in launches | Own | Share |")
    print("|---|---|---|---|---|---|---|")
    for name in PAIRS:
        with closing(learner(name, False)) as ours, closing(learner(name, True)) as own:
            runs = {"built-in": partial(iterate, ours, 20), "own": partial(iterate, own, 20)}
            found = interleave_calls(runs, 1, options.rounds, time.process_time).values()
            assert own.algorithm.update_plan().path == "fused"
        rates = " | ".join(f"{statistics.median(each):,.0f}" for each in found)
        share = statistics.median(second / first for first, second in zip(*found, strict=True))
        first, second = (
            count(last_schedule(partial(run_briefly, name, each)), len).total()
            for each in (False, True)
        )
        launches = f"{first} | {second} | {first / second:.0%}"
        print(f"| {name.upper()} | {rates} | {share:.0%} | {launches} |")


if __name__ == "__main__":
    main()
