"""What prioritized replay costs, and what it gains where rewards are rare.

python benchmarks/prioritized.py cost
python benchmarks/prioritized.py gain --seeds 5
"""

import argparse
import statistics
import time
from functools import partial

import gymnasium
import torch
from measuring.rounds import interleave_calls

from torchrl_ext import resolve_device
from torchrl_ext.config.loading import load_config
from torchrl_ext.distributed import Ranks
from torchrl_ext.training.learner import Learner

PRESETS = ("dqn/cartpole", "sac/pendulum", "td3/pendulum")
FULL = 1_000_000
STATES = 10
MOST_UPDATES = 20_000


class Cliff(gymnasium.Env):
    """The Blind Cliffwalk of Schaul et al. (2016). A wrong action ends the episode.

    The only reward follows the last state. Random actions find it once in 2,000 frames.
    """

    observation_space = gymnasium.spaces.Discrete(STATES)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action):
        is_right, is_last = bool(action == self.place % 2), self.place == STATES - 1
        self.place = min(self.place + 1, STATES - 1)
        return self.place, float(is_right and is_last), is_last or not is_right, False, {}


def iteration(preset, prioritized, device):
    """What learns from one batch, with a full buffer. It includes storing the batch."""
    settings = {"algo.prioritized": prioritized, "algo.buffer_frames": FULL, "device": device}
    settings |= {"algo.random_frames": 0, "total_frames": 10**7}
    config = load_config(preset, settings.items())
    learner = Learner(config, Ranks(resolve_device(device)))
    algorithm = learner.algorithm
    for _ in range(20):
        batch = learner.collector.rollout()
        algorithm.learn_from(batch, 0)
    buffer = algorithm.replay
    while buffer.count < FULL:
        buffer.storage.add({name: each.clone() for name, each in buffer.frames().items()})
    return lambda: sum(algorithm.learn_from(batch, 0)["updates"] for _ in range(4))


def cost(presets, device):
    print("| Preset | Uniform, µs an update | Prioritized | Ratio |\n|---|---|---|---|")
    clock = time.process_time if device == "cpu" else time.perf_counter
    for preset in presets:
        runs = {each: iteration(preset, each, device) for each in (False, True)}
        rates = interleave_calls(runs, 5, 40, clock)
        ratio = statistics.median(a / b for a, b in zip(*rates.values(), strict=True))
        times = " | ".join(f"{1e6 / statistics.median(each):,.0f}" for each in rates.values())
        print(f"| `{preset}` | {times} | {ratio:.2f} |", flush=True)


def updates_to_goal(prioritized, seed):
    """Until the Q-values have a mean squared error below 0.001. All actions are random."""
    algo = {"prioritized": prioritized, "batch_size": 32, "lr": 1e-3, "gamma": 0.9, "tau": 0.05}
    algo |= {"random_frames": 10_000, "epsilon_end": 1, "updates_per_frame": 1}
    settings = {"algo": algo, "env.name": Cliff, "model.hidden": [32], "seed": seed, "fuse": True}
    learner = Learner(load_config("dqn", settings.items()), Ranks(resolve_device("cpu")))
    agent, states, updates = learner.algorithm.agent, torch.arange(STATES), 0
    exact = torch.eye(2)[states % 2] * algo["gamma"] ** states.flip(0).unsqueeze(1)
    while updates < MOST_UPDATES:
        updates += learner.algorithm.learn_from(learner.collector.rollout(), 0)["updates"]
        values, _ = agent.actor(agent.preprocess({"observation": states}), None)
        if (values - exact).square().mean() < 1e-3:
            return updates
    return float("inf")


def gain(seeds):
    for prioritized in (False, True):
        counts = list(map(partial(updates_to_goal, prioritized), range(seeds)))
        median = statistics.median(counts)
        print(f"algo.prioritized={prioritized}: median {median} updates, of {counts}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["cost", "gain"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.what == "cost":
        cost(arguments.presets, arguments.device)
    else:
        gain(arguments.seeds)
