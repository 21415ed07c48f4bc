"""Settings that switch on every optional method at once, and small tasks that need one."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from support.tasks import Recall


def mirror_pendulum(observations, actions):
    observations["observation"][:, 1:] *= -1
    return observations, -actions


def mirror_cartpole(observations, actions):
    return {"observation": -observations["observation"]}, 1 - actions


PENDULUM = {"env.name": "torch:Pendulum", "env.random_first_lengths": True}
ALL_OF_PPO = {
    **PENDULUM,
    **{"algo.symmetry.mirror": "support.methods:mirror_pendulum", "algo.symmetry.loss_coef": 0.5},
    **{"algo.rnd.weight": 0.5, "algo.rnd.final_weight": 0, "algo.rnd.until_frames": 200},
    **{"algo.normalize_values": True, "algo.separate_grad_norms": True, "algo.rnd.hidden": [8]},
    **{"model.state_dependent_std": True, "model.critic_hidden": [6], "model.action_scale": 0.5},
    **{"model.action_range": 1.5, "algo.lr_schedule": "constant"},
    **{"model.std_type": "scalar", "model.init": "uniform"},
}
ALL_OFF_POLICY = {
    **PENDULUM,
    **{"algo.n_step": 3, "algo.atoms": 11},
    **{"model.critic_hidden": [6], "model.action_range": [-1, 1.5]},
}
EVERYTHING = {
    "ppo": ALL_OF_PPO,
    "sac": ALL_OFF_POLICY,
    "td3": ALL_OFF_POLICY,
    "dqn": {"env.name": "torch:CartPole", "algo.n_step": 3},
    "distill": {**PENDULUM, "model.recurrent": "gru", "algo.lr_schedule": "constant"},
}


class Hidden(Recall):
    """The group "secret" shows the cue at every step, and "policy" only at the first."""

    observation_space = spaces.Dict(policy=Recall.observation_space, secret=spaces.Discrete(2))

    def observe(self):
        return {"policy": super().observe(), "secret": self.cue}


class Corridor(gymnasium.Env):
    """Pays only at its far end, 24 places away, with 30 steps to get there.

    A step towards it costs a little. Otherwise a policy would often drift there by accident.
    """

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.age = max(0, self.place + 2 * int(action) - 1), self.age + 1
        there = self.place == 24
        reward = 100.0 * there - 0.01 * int(action)
        return np.float32([self.place / 24]), reward, there, self.age == 30, {}


def asymmetry(policy):
    """Of a policy for the pendulum: the mean size of what its mirror image does otherwise."""
    angle, spin = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    seen = torch.stack([(3 * angle).cos(), (3 * angle).sin(), 3 * spin], 1)
    return float((policy(seen) + policy(seen * torch.tensor([1, -1, -1]))).abs().mean())
