"""TorchRL's `VmasEnv` against TorchRL's collector."""

import io
import random

import numpy as np
import pytest
import torch
from support.compare import assert_same, collect
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import RewardSum, StepCounter, TransformedEnv, VmasEnv
from vmas.simulator.core import Agent, Landmark, Line, Sphere, World
from vmas.simulator.environment import Environment
from vmas.simulator.scenario import BaseScenario

from torchrl_ext import SyncDataCollector, rollout
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.devices import CPU
from torchrl_ext.fusion import Options

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")

UNCOMPILED = Options(compiles=False)
REWARD = ("agents", "reward")


class Crowd(BaseScenario):
    """Agents near the tips of a line, so that pairs are near in some steps and in others not."""

    def make_world(self, batch_dim, device, noise=0.0):
        world = World(batch_dim, device, substeps=2)
        for i in range(3):
            agent = Agent(f"agent_{i}", shape=Sphere(0.05), u_noise=noise)
            agent.collision_filter = lambda other, i=i: (i, other.name) != (0, "agent_2")
            world.add_agent(agent)
        world.add_landmark(Landmark("line", Line(0.2), movable=True, rotatable=True))
        return world

    def reset_world_at(self, env_index=None):
        rows = self.world.batch_dim if env_index is None else 1
        for agent, x in zip(self.world.agents, (0.153, 0.256, -0.153), strict=True):
            agent.set_pos(torch.tensor([x, 0.0]) + 0.002 * torch.rand(rows, 2), env_index)

    def reward(self, agent):
        reward = torch.zeros(self.world.batch_dim)
        for other in self.world.agents:
            if self.world.collides(agent, other):
                distance = self.world.get_distance(agent, other)
                reward[distance <= 0.05] -= 1
        return reward

    def observation(self, agent):
        return torch.cat([agent.state.pos, agent.state.vel], -1)

    def done(self):
        return self.world.agents[0].state.pos[:, 1].abs() > 0.03


class CountsContacts(Crowd):
    """What follows its test has an effect however far apart the two are."""

    def reward(self, agent):
        reward = torch.zeros(self.world.batch_dim)
        if self.world.collides(*self.world.agents[:2]):
            reward += 1
        return reward


class DrawsFromNumpy(Crowd):
    def reward(self, agent):
        return torch.rand(self.world.batch_dim) + np.random.rand()


class CountsSteps(Crowd):
    steps = 0

    def reward(self, agent):
        self.steps += 1
        return torch.full((self.world.batch_dim,), float(self.steps))


class ResetsFromNumpy(Crowd):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.world.agents[0].set_vel(torch.tensor([np.random.rand(), random.random()]), env_index)


class ResetsFromItsOwn(ResetsFromNumpy):
    def make_world(self, *args, **kwargs):
        self.own = np.random.default_rng(1), np.random.RandomState(1), random.Random(1)
        return super().make_world(*args, **kwargs)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        speed = sum(each.random() for each in self.own)
        self.world.agents[1].set_vel(torch.tensor([speed, 0]).float(), env_index)


class Large(Crowd):
    def make_world(self, *args, **kwargs):
        self.map = [[float(i)] for i in range(4000)]
        return super().make_world(*args, **kwargs)

    def reward(self, agent):
        return super().reward(agent) + self.map[1][0]


class Stiffer(World):
    def update_env_forces(self, entity_a, f_a, t_a, entity_b, f_b, t_b):
        super().update_env_forces(entity_a, f_a + 1, t_a, entity_b, f_b, t_b)


def make(scenario, num_envs=4, **options):
    scenario = scenario if isinstance(scenario, str) else scenario()
    return VmasEnv(scenario, num_envs=num_envs, seed=0, **{"max_steps": 9, **options})


def generator_states():
    ours, numpys, pythons = Environment.vmas_random_state
    private = ours.tolist(), numpys[1].tolist(), numpys[2:], pythons
    return private, torch.rand(3).tolist(), np.random.rand(), random.random()


def check(build, path="fused", fuse=UNCOMPILED, steps=12, tolerance=1e-5, between=None):
    _, expected = collect(Collector, lambda: (build(), None), 4, steps, between)
    states = generator_states()
    ours, actual = collect(SyncDataCollector, lambda: (build(), None), 4, steps, between, fuse=fuse)
    for mine, theirs in zip(actual, expected, strict=True):
        assert_same(mine, theirs, tolerance)
    assert generator_states() == states
    assert path in (None, ours.plan.path), ours.plan.reason
    return ours, torch.cat(expected, 1)


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ("navigation", {"n_agents": 2}),
        ("transport", {"n_agents": 2}),
        ("simple_crypto", {}),  # Several groups, which communicate.
        ("simple_spread", {"continuous_actions": False}),
        ("simple_spread", {"continuous_actions": False, "categorical_actions": False}),
    ],
)
def test_scenarios(scenario, options):
    check(lambda: make(scenario, **options))


def test_compiled_with_noise_transforms_and_early_ends():
    def build():
        env = TransformedEnv(make(Crowd, noise=0.1), RewardSum([REWARD], [("agents", "return")]))
        return env.append_transform(StepCounter(7))

    ours, data = check(build, fuse=True, tolerance=1e-3)
    assert ours.plan.compiled
    ended = data["next", "done"].squeeze(-1)
    assert (ended.any(0) & ~ended.all(0)).sum() > 5


def test_a_pair_that_is_near_in_no_env_has_no_effect():
    """The line would push, and the agents be punished, from where they start."""
    _, data = check(lambda: make(Crowd, num_envs=2))
    assert {0.0, -1.0} <= set(data["next", REWARD].flatten().tolist())


def test_a_test_with_other_effects_stays_a_branch():
    _, data = check(lambda: make(CountsContacts, num_envs=2))
    assert set(data["next", REWARD].flatten().tolist()) == {0.0, 1.0}


@pytest.mark.parametrize(
    ("scenario", "cause"), [(DrawsFromNumpy, "draws from NumPy"), (CountsSteps, "Python state")]
)
def test_what_cannot_be_replayed_is_split(scenario, cause):
    ours, _ = check(lambda: make(scenario), "split")
    assert cause in ours.plan.reason


def test_resets_may_do_anything():
    check(lambda: make(ResetsFromNumpy))


def test_a_scenario_with_many_objects():
    check(lambda: make(Large))


def test_a_goal_that_each_reset_picks_in_python_is_given_up():
    check(lambda: make("simple_reference", max_steps=5), "split")


def test_exact_is_bit_equal():
    check(lambda: make(Crowd), "split", fuse="exact", tolerance=0)


def test_a_world_with_other_code_is_split():
    def build():
        env = make(Crowd)
        env.world.__class__ = Stiffer
        return env

    ours, _ = check(build, "split")
    assert "update_env_forces" in ours.plan.reason


def test_changes_between_batches():
    def between(collector, index):
        env = collector.env
        if index == 0:
            own = {*vars(env.world), *vars(env._env), *vars(env)}
            assert own.isdisjoint({"collides", "step", "maybe_reset"})
            env.set_seed(5)
            env.world.agents[1].state.pos += 0.01
        elif index == 2:
            env.world.collides = lambda a, b: False

    check(lambda: make(Crowd, noise=0.1), "split", between=between)


@pytest.mark.parametrize("until", [{}, {"break_when_any_done": False}])
@torch.no_grad()
def test_rollout(until):
    torch.manual_seed(0)
    expected = make(Crowd, noise=0.1).rollout(20, **until)
    torch.manual_seed(0)
    assert_same(rollout(make(Crowd, noise=0.1), 20, fuse=UNCOMPILED, **until), expected)


def resumable(scenario, seed, **options):
    torch.manual_seed(0)
    env = make(scenario, **options)
    network = nn.Sequential(
        nn.Linear(env.observation_spec["agents", "observation"].shape[-1], 2), nn.Tanh()
    )
    policy = TensorDictModule(network, [("agents", "observation")], [("agents", "action")])
    collector = ResumableCollector(TransformedEnv(env, StepCounter()), policy, CPU, 10, True)
    collector.restart(seed)
    return collector


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_resumed_run_is_bit_equal():
    unbroken = resumable(ResetsFromItsOwn, 1, noise=0.1)
    unbroken.rollout()
    state = stored(unbroken.episode_state())
    expected = [unbroken.rollout() for _ in range(2)]
    resumed = resumable(ResetsFromItsOwn, 2, noise=0.1)
    assert resumed.load_episode_state(state)
    for batch in expected:
        assert_same(resumed.rollout(), batch, 0)


def test_a_state_is_not_loaded_if_resets_have_left_other_values_in_python():
    state = stored(resumable("het_mass", 1).episode_state())
    assert not resumable("het_mass", 2).load_episode_state(state)
    assert resumable("het_mass", 1).load_episode_state(state)
