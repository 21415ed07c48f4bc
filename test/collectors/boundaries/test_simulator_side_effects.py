"""Simulators that write into what they are given, or change what the rest of the step uses."""

import threading
from collections import OrderedDict
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from support.compare import assert_same, check_against_stock
from support.envs import Ticking, actor, gaussian_policy, linear_policy
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import envs
from torchrl.envs import ExplorationType, GymWrapper, SerialEnv, TransformedEnv

from torchrl_ext import rollout, wrap_env
from torchrl_ext.envs.unwrapping import innermost

LATE = 9  # A step that is replayed, and the first at which an episode ends.


def exactly(build, path=None, **options):
    return check_against_stock(build, path, 2, 12, fuse="exact", tolerance=0, **options)


class Point(gymnasium.Env):
    """Calls `meddle(step, action)` in each step."""

    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (3,), np.float32)

    def __init__(self, meddle=lambda *_: None):
        self.meddle, self.steps = meddle, 0

    def reset(self, seed=None, options=None):
        self.x = np.ones(3, np.float32)
        return self.x.copy(), {}

    def step(self, action):
        self.steps += 1
        self.meddle(self.steps, action)
        self.x = 0.9 * self.x + 0.1 * action
        return self.x.copy(), float(self.x.sum()), self.steps % LATE == 0, False, {}


def always(step, action):
    action *= 0.5


def seldom(step, action):
    if step in (6, LATE):
        action *= 0.5


def doubling(env):
    """The simulator gets another tensor than the one that is stored."""
    keys = {"in_keys": [], "in_keys_inv": ["action"], "out_keys_inv": ["action"]}
    return TransformedEnv(env, envs.ObservationNorm(0.0, 2.0, **keys))


WRAPPERS = {
    "GymWrapper": lambda make: GymWrapper(make()),
    "transformed": lambda make: TransformedEnv(GymWrapper(make()), envs.StepCounter()),
    "inverse transform": lambda make: doubling(GymWrapper(make())),
    "vector": lambda make: GymWrapper(
        gymnasium.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep")
    ),
    "SerialEnv": lambda make: SerialEnv(2, lambda: GymWrapper(make())),
    "wrap_env": lambda make: wrap_env(make()),
}


@pytest.mark.parametrize("meddle", [always, seldom])
@pytest.mark.parametrize("name", WRAPPERS)
def test_an_action_that_is_scaled_in_place(name, meddle):
    exactly(lambda: (WRAPPERS[name](lambda: Point(meddle)), linear_policy()), "split")


@pytest.mark.parametrize("meddle", [always, seldom])
def test_an_action_that_is_scaled_in_place_in_a_rollout(meddle):
    policy, options = linear_policy(), {"break_when_any_done": False}
    with torch.no_grad():
        expected = GymWrapper(Point(meddle)).rollout(12, policy, **options)
        actual = rollout(GymWrapper(Point(meddle)), 12, policy, fuse="exact", **options)
    assert_same(actual, expected, 0)


EDITS = {
    "writes": lambda data: data["action"].mul_(0.5),
    "writes unseen": lambda data: data["action"].data.mul_(0.5),
    "sets": lambda data: data.set("action", data["action"] / 2),
    "writes and sets": lambda data: data.set("action", data["action"].mul_(0.5) + 1),
    "writes another entry": lambda data: data["loc"].numpy().fill(0),
}


class Whole(TransformedEnv):
    def step_and_maybe_reset(self, tensordict):
        return super().step_and_maybe_reset(tensordict)


@pytest.mark.parametrize("wrap", [lambda env: env, TransformedEnv, Whole])
@pytest.mark.parametrize("edit", EDITS)
def test_an_env_that_python_steps_edits_its_argument(edit, wrap):
    class Edits(Ticking):
        def _step(self, tensordict):
            if self.ticks % LATE == 7:
                EDITS[edit](tensordict)
            return super()._step(tensordict)

    exactly(lambda: (wrap(Edits()), gaussian_policy()), "split")


def test_an_env_that_python_steps_removes_an_entry():
    class Removes(Ticking):
        def _step(self, tensordict):
            del tensordict["loc"]
            return super()._step(tensordict)

    policy, results = gaussian_policy(), []
    for run in (envs.EnvBase.rollout, partial(rollout, fuse="exact")):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append(run(Removes(), 12, policy, break_when_any_done=False))
    assert_same(*results, 0)


def in_thread(change):
    def run(model):
        thread = threading.Thread(target=change, args=[model])
        thread.start()
        thread.join()

    return run


def halve_outputs(model):
    def hook(module, _, output):
        return output / 2 if module is model[0] else None

    HOOKS.append(nn.modules.module.register_module_forward_hook(hook))


HOOKS = []
CHANGES = {
    "mode": lambda model: model.train(),
    "exploration": lambda _: envs.set_exploration_type(ExplorationType.DETERMINISTIC).__enter__(),
    "global hook": halve_outputs,
    "weights": lambda model: model[0].weight.data.mul_(0.5),
    "weights in a thread": in_thread(lambda model: model[0].weight.data.mul_(0.5)),
    "memory": lambda model: setattr(model[0].weight, "data", model[0].weight.data / 2),
    "parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(6))),
    "frozen": lambda model: model.requires_grad_(False),
    "a buffer that the step writes": lambda model: model[2].total.zero_(),
}


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x + self.total.add_(x.sum() / 100)


@pytest.mark.parametrize("when", [6, LATE])
@pytest.mark.parametrize("change", CHANGES)
def test_a_simulator_changes_the_policy_in_mid_batch(change, when):
    def build():
        policy = gaussian_policy()
        network = policy[0].module
        network[0] = model = nn.Sequential(network[0], nn.Dropout(), Total()).eval()
        point = Point(lambda step, _: step == when and CHANGES[change](model))
        return doubling(GymWrapper(point)), policy

    try:
        exactly(build)
    finally:
        while HOOKS:
            HOOKS.pop().remove()


@pytest.mark.parametrize("kind", [dict, OrderedDict, list])
@pytest.mark.parametrize("grows", [False, True])
def test_a_simulator_changes_a_container_that_has_long_stayed_the_same(kind, grows):
    def build():
        gains = kind() if grows else [1.0] if kind is list else kind({0: 1.0})

        def meddle(step, _):
            if step == 20 and kind is list and grows:
                gains.append(0.5)
            elif step == 20:
                gains[0] = 0.5

        return GymWrapper(Point(meddle)), actor(lambda x: x * (gains[0] if gains else 1.0))

    exactly(build, "split")


def test_a_simulator_is_later_handed_state_that_the_step_replaces():
    class Remembers(nn.Module):
        memory = None

        def forward(self, x):
            self.memory = x if self.memory is None else self.memory + x
            return self.memory.sin()

    def hand_over(collector, _):
        module = collector.policy.module
        collector.env.unwrapped.meddle = lambda step, _: step == 16 and module.memory.zero_()

    ours, _ = exactly(lambda: (GymWrapper(Point()), actor(Remembers())), between=hand_over)
    assert "the simulator can reach" in ours.plan.reason


def test_locks_and_specs_of_the_simulator_are_its_own():
    class Widens(Ticking):
        def reward(self):
            with self.lock:
                self.reward_spec.space.high.add_(1)
                return super().reward()

    def build():
        env, policy = Widens(), TensorDictModule(nn.Linear(3, 3), ["observation"], ["action"])
        env.lock, policy.module.lock = threading.Lock(), threading.Lock()
        return env, policy

    exactly(build, "split")


@pytest.mark.parametrize(
    "outside", [lambda env: env, lambda env: TransformedEnv(env, envs.RewardSum())]
)
@pytest.mark.parametrize("inside", ["GymWrapper", "transformed", "wrap_env"])
def test_a_serial_env_that_is_started_again(inside, outside):
    def restart(collector, _):
        collector.env.close()
        innermost(collector.env).start()
        collector.reset()

    def build():
        return outside(SerialEnv(2, lambda: WRAPPERS[inside](Point))), linear_policy()

    ours, _ = exactly(build, "split", between=restart)
    assert ";" not in ours.plan.reason
