"""Trains several agents on seeds that nothing was tuned on, and tables what they reach.

The PettingZoo policies are loaded with `load_policy` and play in PettingZoo's own envs, beside
random actions. Times are the CPU seconds of `train`, with any compiling and its last evaluation.
"""

import argparse
import io
import os
import re
import statistics
from contextlib import redirect_stdout
from pathlib import Path

import torch

from torchrl_ext import load_policy, train
from torchrl_ext.runs.tables import read_rows

SEEDS = (101, 102, 103)
EPISODES, GAMES = 200, 2000
AS_TORCHRLS_SCRIPT = {"env.kwargs.n_agents": 3, "total_frames": 240_000}


def spread(run_dir, seed):
    from mpe2 import simple_spread_v4

    env, policy = simple_spread_v4.parallel_env(), load_policy(run_dir)

    def at_random(observations):
        return {agent: env.action_space(agent).sample() for agent in observations}

    def mean_return(act):
        total = 0.0
        for episode in range(EPISODES):
            observations, _ = env.reset(seed=1000 * seed + episode)
            while env.agents:
                observations, rewards, *_ = env.step(act(observations))
                total += statistics.fmean(rewards.values())
        return total / EPISODES

    for place, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(10 * seed + place)
    return f"{mean_return(policy):.1f}, and at random {mean_return(at_random):.1f}"


def tictactoe(run_dir, seed):
    from pettingzoo.classic import tictactoe_v3

    env, policy = tictactoe_v3.env(), load_policy(run_dir)

    def is_lost(side):
        env.reset()
        for agent in env.agent_iter():
            seen, reward, terminated, truncated, _ = env.last()
            if agent == side and (terminated or truncated):
                return reward < 0
            if terminated or truncated:
                env.step(None)
            elif agent == side:
                env.step(policy({agent: seen})[agent])
            else:
                env.step(env.action_space(agent).sample(seen["action_mask"]))

    for place, agent in enumerate(env.possible_agents):
        env.action_space(agent).seed(10 * seed + place)
    lost = {side: sum(is_lost(side) for _ in range(GAMES)) for side in env.possible_agents}
    return ", ".join(f"loses {count / GAMES:.2%} as {side}" for side, count in lost.items())


def vmas(run_dir, seed):
    """As TorchRL's script reports it: of the policy that explores, in the last episodes."""
    rows = [row for row in read_rows(run_dir / "metrics.csv") if row["episode_return"]][-4:]
    returns, counts = ([float(row[key]) for row in rows] for key in ("episode_return", "episodes"))
    return f"{statistics.fmean(returns, counts):.2f}"


TASKS = {
    "navigation": ("ppo/vmas", {"env.name": "vmas:navigation", **AS_TORCHRLS_SCRIPT}, vmas),
    "balance": ("ppo/vmas", {"env.name": "vmas:balance", **AS_TORCHRLS_SCRIPT}, vmas),
    "simple_spread": (
        "ppo",
        {"env.name": "pettingzoo:mpe2.simple_spread_v4", "total_frames": 300_000},
        spread,
    ),
    "tictactoe": ("ppo/tictactoe", {}, tictactoe),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the runs")
    parser.add_argument("--tasks", default="", help="a pattern that their names must contain")
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.folder.mkdir()
    print("| Task | Seed | Seconds | Result |\n|---|---|---|---|")
    for name, (preset, keys, judge) in TASKS.items():
        for seed in SEEDS if re.search(options.tasks, name) else ():
            run_dir, started = options.folder / f"{name}-{seed}", sum(os.times()[:4])
            with redirect_stdout(io.StringIO()):
                train(preset, {**keys, "seed": seed, "device": "cpu", "run_dir": run_dir})
            seconds = sum(os.times()[:4]) - started
            print(f"| {name} | {seed} | {seconds:.0f} | {judge(run_dir, seed)} |", flush=True)


if __name__ == "__main__":
    main()
