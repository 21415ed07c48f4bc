"""An env around one function, and its comparison with the compiled form."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from support.compare import assert_same
from torchrl_ext import compile_env, wrap_env

NUM_ENVS, STEPS, SHOWN = 8, 40, 12


class Case(gymnasium.Env):
    """It draws nothing. The observation has the numbers that `move` returns."""

    observation_space = spaces.Box(-np.inf, np.inf, (SHOWN,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)
    length = 9

    def begin(self):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.old, self.t = np.array([0.3, -0.2]), np.zeros(2), 0
        self.begin()
        return np.zeros(SHOWN), {}

    def step(self, action):
        self.t += 1
        shown = np.ravel(np.array(self.move(action), np.float64))
        observation = np.concatenate([shown, np.zeros(SHOWN - shown.size)])
        return observation, 0.0, action[1] > 0.9, self.t >= self.length, {}


def as_env(case):
    """A subclass of `Case`, or its method `move`."""
    return case if isinstance(case, type) else type(case.__name__, (Case,), {"move": case})


def play(env, actions):
    now, results = env.reset(), []
    for action in actions:
        result, now = env.step_and_maybe_reset(now.set("action", action.clone()))
        results.append(result.clone())
    return torch.stack(results)


def check_case(case, wrap=lambda env: env):
    """The compiled env gives the real one's episodes. Returns it."""
    cls = as_env(case)

    def make():
        return wrap(cls())

    ours, real = compile_env(make, NUM_ENVS, seed=0), wrap_env([make() for _ in range(NUM_ENVS)])
    actions = 2 * torch.rand(STEPS, NUM_ENVS, 2, generator=torch.Generator().manual_seed(0)) - 1
    assert_same(play(ours, actions), play(real, actions), 1e-6)
    return ours
