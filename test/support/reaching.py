"""Envs with goals, and buffers for them."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.off_policy.sac import SAC
from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import SACConfig
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks
from torchrl_ext.modules.agent import Explorer

GOALS = ("achieved_goal", "desired_goal")


class Walk(gymnasium.Env):
    """It walks from 0 to `length`, whatever the actions. The reward is 0 at the goal, else -1."""

    def __init__(self, length=3, goal=9.0):
        self.observation_space = spaces.Dict({name: spaces.Box(-99, 99, (1,)) for name in GOALS})
        self.action_space = spaces.Box(-1, 1, (1,))
        self.length, self.goal, self.place = length, goal, 0.0

    def observe(self):
        achieved, desired = np.array([self.place], np.float32), np.array([self.goal], np.float32)
        return {"achieved_goal": achieved, "desired_goal": desired}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0.0
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        reward = 0.0 if self.place == self.goal else -1.0
        return self.observe(), reward, self.ends(), self.place >= self.length, {}

    def ends(self):
        return False

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0


class Arriving(Walk):
    """Success ends its episodes. Its methods take a batch without an error, and get it wrong."""

    def ends(self):
        return self.place == self.goal

    def compute_reward(self, achieved, desired, info):
        return float(np.linalg.norm(achieved - desired) < 0.5) - 1

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)


class Point(EnvBase):
    """A point has ten steps to get near its goal in the plane, and to stay there. It fuses."""

    def __init__(self, num_envs, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        specs = {name: Unbounded((num_envs, 2)) for name in GOALS}
        self.observation_spec = Composite(specs, shape=[num_envs])
        self.action_spec = Bounded(-1, 1, (num_envs, 2))
        self.place, self.goal = (torch.zeros(num_envs, 2, device=device) for _ in GOALS)
        self.age = torch.zeros(num_envs, 1, device=device)

    def compute_reward(self, achieved, desired, info):
        return ((achieved - desired).abs().amax(-1) < 0.1).float() - 1

    def _observe(self, **more):
        seen = {"achieved_goal": self.place.clone(), "desired_goal": self.goal.clone()}
        return TensorDict(seen | more, self.batch_size, self.device)

    def _reset(self, data=None):
        mask = self.age >= 0 if data is None or "_reset" not in data else data["_reset"]
        self.goal = torch.where(mask, torch.rand_like(self.goal) * 2 - 1, self.goal)
        self.place, self.age = self.place * ~mask, self.age * ~mask
        return self._observe()

    def _step(self, data):
        self.place, self.age = self.place + 0.3 * data["action"], self.age + 1
        reward, done = self.compute_reward(self.place, self.goal, {}), self.age >= 10
        return self._observe(reward=reward[:, None], done=done, terminated=torch.zeros_like(done))

    def _set_seed(self, seed):
        pass


def buffer_for(env, ranks=None, model=None, **config):
    """A buffer, and the agent whose frames it holds."""
    ranks = ranks or Ranks(CPU)
    agent = SAC.make_agent(env, SACConfig(), model or ModelConfig(hidden=[4]))
    config = ReplayConfig(**{"buffer_frames": 1000, "batch_size": 4, **config})
    return Buffer(agent.to(ranks.device.torch), env, config, ranks), agent


def filled(env, steps, batches=1, **config):
    torch.manual_seed(0)
    buffer, agent = buffer_for(env, **config)
    try:
        collector = ResumableCollector(env, Explorer(agent), CPU, steps, fuse=False)
        for _ in range(batches):
            buffer.add(collector.rollout())
    finally:
        env.close()
    return buffer


def table(frames, *names):
    """A row for each frame, of its place, next place and goal, and then these entries."""
    names = ("now.achieved_goal", "next.achieved_goal", "now.desired_goal", *names)
    return list(zip(*(frames[name].flatten().tolist() for name in names), strict=True))


def save_walks(path, lengths, reward=-1.0):
    """A log of `Walk`, with the goal 9."""
    places = np.concatenate([np.arange(n, dtype=np.float32) for n in lengths])[:, None]
    arrays = {"observations.achieved_goal": places, "next_observations.achieved_goal": places + 1}
    for name in ("observations", "next_observations"):
        arrays[f"{name}.desired_goal"] = np.full_like(places, 9)
    timeouts = np.isin(np.arange(len(places)) + 1, np.cumsum(lengths))
    arrays |= {"timeouts": timeouts, "terminals": np.zeros_like(timeouts)}
    np.savez(path, **arrays, actions=0 * places, rewards=np.full(len(places), reward))
    return str(path)
