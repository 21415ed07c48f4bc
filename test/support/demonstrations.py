"""Logged episodes of toy envs, and small runs that clone them."""

import gymnasium
import numpy as np
from gymnasium import spaces

from support.runs import NUMBERS, Toy, box
from torchrl_ext import train
from torchrl_ext.cli import main

SMALL = {
    **{"env.num_envs": 2, "model.hidden": [16], "total_frames": 512, "device": "cpu"},
    **{"algo.batch_size": 32, "algo.updates_per_iteration": 4, "algo.sequence_steps": 4},
    **{"algo.demonstrations": "log.npz", "eval.episodes": 2, "eval.max_steps": 20, "fuse": False},
}


def steering():
    return Toy(box(3), spaces.Box(np.float32([0, -3]), np.float32([4, -1])))


def nested():
    image = spaces.Box(0, 255, (6, 6, 3), np.uint8)
    obs = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3, start=5), box(2)]), image=image)
    return Toy(obs, spaces.Dict(gear=spaces.Discrete(3, start=-1), push=box(1)))


class Masked(Toy):
    def __init__(self):
        super().__init__(box(2), spaces.Discrete(3))

    def action_masks(self):
        return np.arange(3) != self.t % 3


def normalised():
    env = gymnasium.wrappers.NormalizeObservation(
        gymnasium.make("Pendulum-v1", max_episode_steps=6)
    )
    return gymnasium.wrappers.NormalizeReward(env)


def steer(seen):
    return np.tanh(seen[:, :2] - seen[:, 2:]) * [2, 1] + [2, -2]


def log_steering(path="log.npz", steps=200):
    seen = np.random.default_rng(0).uniform(-1, 1, (steps, 3))
    np.savez(path, observations=seen, actions=steer(seen), terminals=np.arange(steps) % 5 == 4)
    return seen


def clone(env=steering, more=None, **options):
    named = {"env.name": env, "run_dir": f"clone{next(NUMBERS)}"}
    return train("bc", {**SMALL, **named, **(more or {})}, **options)


def record(summary, target, *words):
    """The exit status."""
    return main(["eval", summary["run_dir"], *words, "--record", target])
