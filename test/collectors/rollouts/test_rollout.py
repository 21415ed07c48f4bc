"""`torchrl_ext.rollout` against `env.rollout`."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import workloads
from support.compare import assert_same
from support.envs import Drift, Ticking, gaussian_policy, linear_policy
from tensordict import LazyStackedTensorDict
from torch import nn
from torchrl import envs
from torchrl.envs import ExplorationType, GymEnv, SerialEnv, TransformedEnv, set_exploration_type

from torchrl_ext import SyncDataCollector, UsageError, make_env, rollout
from torchrl_ext.collectors.rollouts import function as rollouts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:torchrl_ext")]

UNTIL = {"any": {}, "all": {"break_when_all_done": True}, "never": {"break_when_any_done": False}}


def runners(env):
    return list(vars(env)[rollouts._ATTRIBUTE].kept.values())


def check(build, path, steps=30, calls=3, fuse="exact", between=None, options=dict, **fixed):
    """Equal results in call after call, and equal envs and generators after the last."""
    results = []
    for run in (lambda env, *a, **k: env.rollout(*a, **k), partial(rollout, fuse=fuse)):
        torch.manual_seed(0)
        env, policy = build()
        env.set_seed(0)
        results.append(made := [])
        for _ in range(calls):
            with torch.no_grad():
                given = {} if options is dict else options(env)
                made.append(run(env, steps, policy, **given, **fixed))
            if between is not None:
                between(policy, made[-1])
        with torch.no_grad():  # A step too many would show here, as no reset comes first.
            start = envs.step_mdp(made[-1][..., -1]).exclude("_step")
            made.append(env.step(env.rand_action(start)))
            made.append(env.reset())
    for theirs, ours in zip(*results, strict=True):
        assert type(ours) is type(theirs)
        if isinstance(theirs, LazyStackedTensorDict):
            assert ours.names == theirs.names
            for pair in zip(ours.tensordicts, theirs.tensordicts, strict=True):
                assert_same(*pair, 0)
        else:
            assert_same(ours, theirs, 0 if fuse == "exact" else 1e-4)
    for runner in runners(env) if path else ():
        plan = runner.planner.plan(None)
        assert plan.path == path, plan.reason
    return env, policy


class Longer(Drift):
    def setup(self):
        self.limit = self.limit * 3


def drift():
    transforms = envs.Compose(envs.StepCounter(50), envs.RewardSum())
    return TransformedEnv(Longer(), transforms), gaussian_policy()


def cartpole():
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    return TransformedEnv(env, envs.StepCounter()), workloads.discrete_policy()


ENVS = {
    "tensors": (drift, "fused"),
    "gym": (cartpole, "split"),
    "serial": (lambda: (SerialEnv(2, partial(GymEnv, "CartPole-v1")), None), "split"),
    "adapter": (lambda: (make_env("gym:CartPole-v1", 3), None), "split"),
}


@pytest.mark.filterwarnings("ignore:.*You are calling 'step")
@pytest.mark.parametrize("until", UNTIL)
@pytest.mark.parametrize("name", ENVS)
def test_equals_stock(name, until):
    check(*ENVS[name], **UNTIL[until])


@pytest.mark.parametrize("until", UNTIL)
def test_compiled_and_not_traced_again_after_training(until):
    def train(policy, data):
        policy.zero_grad()
        policy(data.select("observation"))["action"].sum().backward()
        torch.optim.SGD(policy.parameters(), 1e-3).step()

    env, _ = check(drift, "fused", calls=12, fuse=True, between=train, **UNTIL[until])
    (runner,) = runners(env)
    assert runner.planner.plan(None).compiled
    assert runner.planner._loop._account._traces <= 10


@pytest.mark.parametrize("steps", [1, 2, 9])  # The first env ends at the ninth.
@pytest.mark.parametrize("until", UNTIL)
def test_short_limits(until, steps):
    check(drift, None, steps, calls=2, **UNTIL[until])


def test_auto_begins_in_python_and_a_long_rollout_comes_in_parts():
    check(drift, "fused", 600, calls=1, fuse="auto", break_when_any_done=False)


OPTIONS = {
    "going on": lambda env: {"auto_reset": False, "tensordict": env.reset()},
    "an entry of the caller's": lambda env: {
        "auto_reset": False,
        "tensordict": env.reset().set("goal", torch.rand(5, 2)),
    },
    "the rest": lambda _: {"set_truncated": True, "storing_device": "cpu", "return_contiguous": 1},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_option(name):
    check(drift, "fused", 7, options=OPTIONS[name])


def test_a_limit_far_beyond_the_episode_takes_no_memory():
    check(drift, "fused", 10**12, calls=2)


def test_a_first_step_with_other_keys_gives_a_lazy_stack():
    def policy(data):
        memory = data.get("memory", torch.zeros(5, 3)) + data["observation"]
        return data.set("action", memory.tanh()).set(("next", "memory"), memory)

    check(lambda: (Longer(), policy), "fused", trust_policy=True)


def test_a_module_over_tensors_is_wrapped_and_traced_once():
    env, _ = check(lambda: (Longer(), nn.Linear(3, 3)), "fused")
    assert len(runners(env)) == 1


def test_an_env_with_python_state_is_split():
    check(lambda: (Ticking(), linear_policy()), "split", break_when_any_done=False)


@torch.no_grad()
def test_exploration_types_may_alternate():
    (env, policy), (twin, _) = drift(), drift()
    for kind in [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC] * 10:
        with set_exploration_type(kind):
            torch.manual_seed(0)
            expected = twin.rollout(6, policy)
            torch.manual_seed(0)
            assert_same(rollout(env, 6, policy, fuse="exact"), expected, 0)
    assert [runner.planner._loop._account._traces <= 4 for runner in runners(env)] == [True, True]


def test_gradients_and_callbacks_go_to_stock():
    env, policy = drift()
    assert rollout(env, 5, policy, fuse=True)["next", "reward"].requires_grad
    env, seen = drift()[0], []
    with torch.no_grad():
        rollout(env, 5, policy, lambda *given: seen.append(given), fuse=True)
    assert len(seen) == 4
    assert rollouts._ATTRIBUTE not in vars(env)


@torch.no_grad()
def test_bad_arguments():
    with pytest.raises(UsageError, match="fuse must be"):
        rollout(Drift(), 5, fuse="yes")
    with pytest.raises(TypeError, match="Cannot have both"):
        rollout(Drift(), 5, break_when_all_done=True, break_when_any_done=True)


@torch.no_grad()
def test_the_env_can_be_copied_collected_from_and_freed():
    env, policy = Longer(), linear_policy()
    rollout(env, 8, policy, fuse="exact")
    for twin in (copy.deepcopy(env), pickle.loads(pickle.dumps(env)), copy.copy(env)):
        rollout(twin, 8, policy, fuse="exact")
        assert runners(twin)[0].planner.step.env is twin
    collector = SyncDataCollector(env, policy, frames_per_batch=40, fuse="exact")
    next(iter(collector))
    assert collector.plan.path == "fused"
    alive = weakref.ref(env), weakref.ref(policy)
    del env, policy, twin, collector
    gc.collect()
    assert [each() for each in alive] == [None, None]


@torch.no_grad()
def test_only_the_latest_policies_are_kept():
    env = Drift()
    for _ in range(rollouts.KEPT + 2):
        rollout(env, 2, linear_policy())
    assert len(runners(env)) == rollouts.KEPT
