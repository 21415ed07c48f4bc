import numpy as np
import pytest
import torch
from support.envs import Drift
from tensordict import TensorDict
from torchrl.envs import (
    CatFrames,
    Compose,
    EnvBase,
    PendulumEnv,
    RewardSum,
    StepCounter,
    TransformedEnv,
    VecNormV2,
)

from torchrl_ext.config.loading import build_config
from torchrl_ext.devices import CPU
from torchrl_ext.envs.torch_tasks import CartPole
from torchrl_ext.training.env_check.findings import Level
from torchrl_ext.training.env_check.player import Subject
from torchrl_ext.training.env_check.reset_mask import check_reset_mask


def findings(kind, num_envs=6, ends_apart=True):
    config = build_config([{"env.name": lambda num_envs, device: kind(num_envs, device)}])
    config.env.num_envs = num_envs
    with torch.no_grad():
        return list(check_reset_mask(Subject(config, CPU, steps=20, ends_apart=ends_apart)))


class Scratch(Drift):
    """Keeps its draw for all rows."""

    def restart(self, mask):
        self.fresh = torch.rand_like(self.state)
        self.state = torch.where(mask[:, None], self.fresh, self.state)


class DrawnAhead(Drift):
    def setup(self):
        self.upcoming = torch.zeros_like(self.state)

    def restart(self, mask):
        self.state = torch.where(mask[:, None], self.upcoming, self.state)
        self.upcoming = torch.rand_like(self.state)


class Noisy(Drift):
    """How many numbers it draws depends on the mask and on the state."""

    def restart(self, mask):
        self.state[mask] = torch.rand(int(mask.sum()), 3)

    def push(self, action):
        super().push(action + torch.randn_like(action))
        high = self.state > 0.5
        self.state[high] -= 0.1 * torch.rand(int(high.sum()))


class Counting(Drift):
    def setup(self):
        self.resets, self.ticks = 0, torch.zeros(())
        self.level = torch.zeros(len(self.age), 1)

    def restart(self, mask):
        self.resets += 1
        super().restart(mask)

    def reward(self):
        self.ticks += 1
        return super().reward() + self.ticks + self.resets


class TimeMajor(Drift):
    """Both dimensions of its history are as long as the batch."""

    def setup(self):
        self.history = torch.zeros(len(self.age), len(self.age))

    def restart(self, mask):
        super().restart(mask)
        self.history[:, mask] = 0

    def reward(self):
        self.history = torch.cat([self.history[1:], self.state[None, :, 0]])
        return self.history.sum(0)[:, None]


class Memoryless(Drift):
    def restart(self, mask):
        self.state = torch.rand_like(self.state)

    def push(self, action):
        self.state = action + torch.rand_like(action)


class Stateless(PendulumEnv):
    """TorchRL's own, with a batch size."""

    def __init__(self, num_envs, device):
        single = PendulumEnv()
        EnvBase.__init__(self, batch_size=[num_envs])
        for kind in ("observation", "state", "action", "reward", "done"):
            name = f"full_{kind}_spec"
            setattr(self, name, getattr(single, name).expand(num_envs).clone())


def transformed(num_envs, device):
    frames = CatFrames(3, dim=-1, in_keys=["observation"])
    normalizer = VecNormV2(in_keys=["observation"], reduce_batch_dims=True)
    return TransformedEnv(Drift(num_envs), Compose(StepCounter(), RewardSum(), normalizer, frames))


SOUND = [Drift, CartPole, Scratch, DrawnAhead, Noisy, Counting, TimeMajor, Memoryless]


@pytest.mark.parametrize("kind", [*SOUND, Stateless, transformed])
def test_a_sound_reset_passes(kind):
    assert [each.level for each in findings(kind)] == [Level.OK]


class Everything(Drift):
    def restart(self, mask):
        self.state = torch.rand_like(self.state)


class InPlace(Drift):
    def restart(self, mask):
        self.state.zero_()


class Goal(Drift):
    def restart(self, mask):
        super().restart(mask)
        self.task = {"goal": np.random.rand(len(mask), 1).astype(np.float32)}

    def reward(self):
        return super().reward() - torch.from_numpy(self.task["goal"])


class Ages(Drift):
    def restart(self, mask):
        super().restart(mask)
        self.age.zero_()


class DistantLimit(CartPole):
    """Random actions never reach the time limit."""

    def _reset(self, tensordict=None, **kwargs):
        self.steps = torch.zeros_like(self.steps)
        return super()._reset(tensordict)


class OutOfSight(Drift):
    def setup(self):
        kept = torch.zeros_like(self.state)
        self.hidden = lambda: kept

    def restart(self, mask):
        self.hidden().zero_()

    def push(self, action):
        self.state = self.hidden().add_(action).clone()


class SharedClock(Drift):
    def restart(self, mask):
        super().restart(mask)
        self.clock = 0

    def reward(self):
        self.clock += 1
        return super().reward() * self.clock


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (Everything, "resets self.state of the others"),
        (InPlace, "resets self.state of the others"),
        (Goal, "resets self.task['goal'] of the others"),
        (Ages, "resets self.age of the others"),
        (DistantLimit, "resets self.steps of the others"),
        (OutOfSight, "also resets the others"),
        (SharedClock, "All envs share self.clock"),
    ],
)
def test_a_reset_that_ignores_its_mask_fails(kind, named):
    (finding,) = findings(kind)
    assert finding.level is Level.FAILED and named in finding.text


def test_a_shared_clock_is_no_failure_if_all_envs_end_together():
    assert [each.level for each in findings(SharedClock, ends_apart=False)] == [Level.WARNING]


class Curriculum(Counting):
    def restart(self, mask):
        super().restart(mask)
        self.level = torch.full_like(self.level, self.resets)

    def reward(self):
        return self.state[:, :1] * self.level


class CounterBasedNoise(Drift):
    def setup(self):
        self.keys = torch.arange(len(self.age))

    def restart(self, mask):
        super().restart(mask)
        self.keys = self.keys + 7

    def reward(self):
        return self.keys.sin()[:, None]


class OnlyAtFirst(Drift):
    def _reset(self, tensordict=None, **kwargs):
        if tensordict is None:
            return super()._reset()
        self.age[tensordict["_reset"].squeeze(-1)] = 0
        return TensorDict(observation=self.state.clone(), batch_size=self.batch_size)


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (Curriculum, "changes self.level"),
        (CounterBasedNoise, "changes self.keys"),
        (OnlyAtFirst, "in the mask keep"),
    ],
)
def test_what_may_be_meant_is_a_warning(kind, named):
    (finding,) = findings(kind)
    assert finding.level is Level.WARNING and named in finding.text


class Unseeded(Scratch):
    def push(self, action):
        super().push(action + np.random.default_rng().random())


def test_it_says_when_it_cannot_tell():
    for found in (findings(Unseeded), findings(Everything, num_envs=1)):
        assert [each.level for each in found] == [Level.INFO] and "Not checked" in found[0].text
