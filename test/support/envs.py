"""Small envs and policies, written as users write them."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor, TanhNormal


class Drift(EnvBase):
    """A point that actions push about. Env `i` ends after `3 + i % 4` steps.

    Subclasses change one of `restart`, `push` and `reward`.
    """

    def __init__(self, num_envs=5, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        self.observation_spec = Composite(observation=Unbounded((num_envs, 3)), shape=(num_envs,))
        self.action_spec = Bounded(-1.0, 1.0, (num_envs, 3))
        self.reward_spec = Unbounded((num_envs, 1))
        self.limit = 3 + torch.arange(num_envs, device=device) % 4
        self.age = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.state = torch.zeros(num_envs, 3, device=device)
        self.setup()

    def setup(self):
        pass

    def restart(self, mask):
        self.state = torch.where(mask[:, None], torch.rand_like(self.state), self.state)

    def push(self, action):
        self.state = 0.9 * self.state + 0.1 * action

    def reward(self):
        return self.state.sum(-1, keepdim=True)

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, tensordict=None, **kwargs):
        mask = torch.ones_like(self.age, dtype=torch.bool)
        if tensordict is not None and "_reset" in tensordict:
            mask = tensordict["_reset"].squeeze(-1)
        self.age = torch.where(mask, 0, self.age)
        self.restart(mask)
        return TensorDict(observation=self.state.clone(), batch_size=self.batch_size)

    def _step(self, tensordict):
        self.age = self.age + 1
        self.push(tensordict["action"])
        done = (self.age >= self.limit).unsqueeze(-1)
        return TensorDict(
            observation=self.state.clone(),
            reward=self.reward(),
            done=done,
            terminated=done.clone(),
            batch_size=self.batch_size,
        )


def linear_policy(inputs=3, outputs=3, key="observation"):
    return TensorDictModule(nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh()), [key], ["action"])


def gaussian_policy(inputs=3, outputs=3):
    network = nn.Sequential(nn.Linear(inputs, 2 * outputs), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )


class Steady(Drift):
    """No random numbers, as each device draws its own. It also writes in place when it resets."""

    def restart(self, mask):
        self.state.mul_(~mask[:, None]).add_(0.25)


class Ticking(Steady):
    ticks = 0

    def reward(self):
        self.ticks += 1
        return super().reward() + self.ticks


class LateBranch(Steady):
    def setup(self):
        self.clock = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.table = torch.arange(30.0, device=self.device)

    def reward(self):
        self.clock += 1
        return super().reward() + (self.table[self.clock] if self.clock < 30 else -1)


class Counted(Steady):
    def restart(self, mask):
        self.state[mask] = torch.ones(int(mask.sum()), 3, device=self.device)


def drift(num_envs=5, **members):
    """A `Drift` with these members. Its class is new, so a test may change it."""
    return type("Variant", (Drift,), members)(num_envs)


def total(env):
    return env.state.sum(-1, keepdim=True)


def actor(module):
    return TensorDictModule(module, ["observation"], ["action"])


def after(batch, change):
    """What `check_against_stock` takes as `between`, for one change to the collector."""
    return lambda collector, index: change(collector) if index == batch else None
