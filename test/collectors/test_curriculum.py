"""Numbers that the user changes between batches are read anew, and need one new trace in all."""

import math
import types

import gymnasium
import pytest
import torch
from support.compare import check_against_stock
from support.envs import actor, drift, linear_policy, total
from torch import nn
from torchrl.envs import GymWrapper

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")

FOLLOWED = {
    "a factor": lambda env: total(env) * env.level,
    "arithmetic": lambda env: total(env) / (1 + env.level * 2) - abs(env.level),
    "a branch": lambda env: total(env) + (env.level if env.level > 0.9 else -1),
    "a bound": lambda env: total(env).clamp(max=env.level),
    "a new tensor": lambda env: torch.full((5, 1), env.level),
    "a tuple": lambda env: total(env) * env.range[0] + env.range[1],
}


DRAWS = {
    "a distribution": lambda env: torch.distributions.Normal(total(env), env.level).rsample(),
    "uniform_": lambda env: total(env).uniform_(-env.level, env.level),
    "normal_": lambda env: total(env).normal_(1, env.level),
}


def keeping(env):
    env.kept = env.level
    return total(env) * env.kept


FROZEN = {
    "math": lambda env: total(env) * math.exp(env.level),
    "a size": lambda env: total(env) + torch.ones(1 + int(4 * env.level)).sum(),
    "its type": lambda env: total(env) * (env.level if type(env.level) is float else 9),
    "keeping it": keeping,
}


def raise_level(collector, index):
    collector.env.level = 0.13 * (index + 2)
    collector.env.range = (0.3 * index, 2.0)


def build(reward):
    env = drift(reward=reward)
    env.level, env.range, env.kept = 0.1, (0.5, 2.0), 0.1
    return env, linear_policy()


@pytest.mark.parametrize("fuse", [True, "exact"])
@pytest.mark.parametrize("use", FOLLOWED)
def test_a_number_is_followed_as(use, fuse):
    tolerance = 0 if fuse == "exact" else 1e-4
    ours, _ = check_against_stock(
        lambda: build(FOLLOWED[use]), "fused", 14, 12, raise_level, fuse, tolerance
    )
    assert ours._planner._loop._account._traces <= 16
    assert type(ours.env.level) is float


@pytest.mark.parametrize("draw", DRAWS)
def test_a_number_is_followed_as_the_scale_of(draw):
    ours, _ = check_against_stock(lambda: build(DRAWS[draw]), "fused", 6, 12, raise_level)
    assert "env.level" in ours._planner._loop._numbers.paths


@pytest.mark.parametrize("use", FROZEN)
def test_a_number_is_a_constant_again_if_it_is_used_for(use):
    ours, _ = check_against_stock(lambda: build(FROZEN[use]), "fused", 4, 12, raise_level, "exact")
    assert type(ours.env.kept) is float


def test_a_number_may_change_its_type():
    def between(collector, index):
        collector.env.level = [1, 2, 2.5, 3, torch.tensor(4.0), 0.5][index]

    check_against_stock(lambda: build(FOLLOWED["a factor"]), "fused", 6, 8, between, "exact")


@pytest.mark.parametrize("step", [9, 10, 11, 37])  # In a traced step, and in a replayed one.
def test_a_simulator_sees_the_real_number_and_may_change_it(step):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.settings.gain

    class Raises(gymnasium.Wrapper):
        def step(self, action):
            assert type(self.settings.gain) is float
            self.steps += 1
            if self.steps == step:
                self.settings.gain += 1
            return super().step(action)

    def make():
        simulator, network = Raises(gymnasium.make("Pendulum-v1")), Noisy(3, 1)
        simulator.settings = network.settings = types.SimpleNamespace(gain=1.0)
        simulator.steps = 0
        (env := GymWrapper(simulator)).set_seed(0)
        return env, actor(network)

    def between(collector, index):
        collector.policy.module.settings.gain *= 0.9

    ours, stock = check_against_stock(make, "split", 7, 8, between, "exact", 0)
    assert ours.policy.module.settings == stock.policy.module.settings
