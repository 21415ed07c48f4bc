"""Stand-ins for Isaac Lab's envs: they reuse their buffers, and leave old `extras` lying."""

import gymnasium
import numpy as np
import torch
from isaaclab.app import launches
from isaaclab.sim import SimulationContext

from torchrl_ext.envs.torch_tasks import CartPole

assert launches, "An env's code can be imported only after the launch."


class Manager(gymnasium.Env):
    single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = observation_space = single_action_space

    def __init__(self, cfg):
        assert cfg.sim.physics != "physx", "The launch has to settle each config's physics."
        SimulationContext.current = self
        self.cfg, self.scene, self.device = cfg, cfg.scene, cfg.sim.device
        self.num_envs = count = cfg.scene.num_envs
        self.physics, self.extras = CartPole(count, self.device), {}
        self.ages, self.reward = (torch.zeros(count, device=self.device) for _ in range(2))
        self.episode_length_buf, self.max_episode_length = self.ages, cfg.limit
        self.groups = {
            name: torch.zeros(count, size, device=self.device)
            for name, size in (("policy", 4), ("critic", 1))
        }

    def observe(self):
        self.groups["policy"][:], self.groups["critic"][:, 0] = self.physics.state, self.ages
        return self.groups

    def restart(self, ids):
        self.extras["log"] = {"Episode/length": self.ages[ids].mean(), "Episode/count": len(ids)}
        self.physics.state[ids] = torch.rand(len(ids), 4, device=self.device) * 0.1 - 0.05
        self.ages[ids] = 0

    def reset(self, env_ids=None, *, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.restart(torch.arange(self.num_envs) if env_ids is None else env_ids)
        return self.observe(), self.extras

    def step(self, action):
        data = self.physics.full_action_spec.zero().set("action", (action[:, 0] > 0).long())
        terminated = self.physics._step(data)["terminated"][:, 0]
        self.ages += 1
        time_outs = self.ages >= self.cfg.limit
        if len(ids := (terminated | time_outs).nonzero()[:, 0]):
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {n: v.clone() for n, v in self.observe().items()}
            self.restart(ids)
        return self.observe(), self.reward.fill_(1), terminated, time_outs, self.extras

    def close(self):
        SimulationContext.current = None


class Direct(Manager):
    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)
