"""An env that shows the same few observations in every episode, and notes what is done there."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torchrl import envs

from torchrl_ext import wrap_env

STEPS = 4
DONE = []  # The step and the flat action, in the order in which any env was stepped.
STILL = False  # Whether new transforms keep their statistics as they are.

OBSERVATIONS = {
    "flat": {"": spaces.Box(-np.inf, np.inf, (3,))},
    "pair": {"left": spaces.Box(-9, 9, (2,)), "right": spaces.Box(-9, 9, (2,))},
    "mixed": {"gear": spaces.Discrete(3, start=1), "speed": spaces.Box(-9, 9, (2,), np.float64)},
    "picture": {"": spaces.Box(0, 255, (8, 8, 3), np.uint8)},
    "legal": {"place": spaces.Box(-9, 9, (2,)), "legal": spaces.MultiBinary(4)},
}
ACTIONS = {
    "unit": spaces.Box(-1, 1, (2,)),
    "wide": spaces.Box(-3, 7, (1,)),
    "choice": spaces.Discrete(4),
    "choices": spaces.MultiDiscrete([2, 2]),
    "both": spaces.Dict(push=spaces.Box(-2, 2, (1,)), pick=spaces.Discrete(4)),
}


class World(gymnasium.Env):
    """A step costs the wind, so a return tells which wind an env has had."""

    def __init__(self, sees="flat", acts="unit", wind=0.0, backwards=False, camera=False):
        entries = OBSERVATIONS[sees] | ({"camera": spaces.Box(0, 1, (2,))} if camera else {})
        listed = list(entries.items())[:: -1 if backwards else 1]
        self.observation_space = entries[""] if "" in entries else spaces.Dict(listed)
        self.action_space, self.wind = ACTIONS[acts], wind
        self.seen = [{n: _drawn(n, space, t) for n, space in entries.items()} for t in range(5)]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        DONE.append((self.t, flat(self.action_space, action)))
        self.t += 1
        return self._observe(), -self.wind, self.t == STEPS, False, {}

    def _observe(self):
        return self.seen[self.t].get("", self.seen[self.t])


class Stormy(World):
    """It keeps its wind in checkpoints."""

    def state_dict(self):
        return {"wind": self.wind}

    def load_state_dict(self, state):
        self.wind = state["wind"]


class Masked(World):
    def action_masks(self):
        return np.arange(4) != self.t % 4


def flat(space, action):
    return spaces.flatten(space, action).astype(float).tolist()


def _drawn(name, space, step):
    random = np.random.default_rng([step, *name.encode()])
    if isinstance(space, spaces.Discrete):
        return space.start + step % space.n
    if isinstance(space, spaces.MultiBinary):
        return (np.arange(4) != step % 4).astype(np.int8)
    low, high = (0, 255) if space.shape[1:] else (max(space.low[0], -5), min(space.high[0], 9))
    return random.uniform(low, high, space.shape).astype(space.dtype)


def clipped(env):
    return gymnasium.wrappers.TransformObservation(env, lambda x: x.clip(-1, 1), None)


def stacked(env):
    return gymnasium.wrappers.FrameStackObservation(env, 2)


def batched(num_envs, device, kind, scaler, **arguments):
    """A vector env, with statistics around it."""
    vector = gymnasium.vector.SyncVectorEnv([lambda: globals()[kind](**arguments)] * num_envs)
    if scaler == "NormalizeObservation":
        return gymnasium.wrappers.vector.NormalizeObservation(vector)
    transform = getattr(envs, scaler)(in_keys=["observation", "reward"])
    return envs.TransformedEnv(wrap_env(vector), transform.freeze() if STILL else transform)


class Joined(nn.Sequential):
    def forward(self, *inputs):
        return super().forward(torch.cat([each.reshape(each.shape[0], -1) for each in inputs], 1))


def networks(role, shapes, outputs):
    width = sum(int(np.prod(shape)) for shape in shapes.values())
    return Joined(nn.Linear(width, 8), nn.GELU(), nn.Linear(8, outputs))
