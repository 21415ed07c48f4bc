"""However a step reaches a value and whatever changes, it is noticed. Unread ones cost nothing."""

import dataclasses
import importlib
import operator
import sys
import types
from collections import OrderedDict

import numpy as np
import pytest
import torch
from support.compare import check_against_stock
from support.envs import Drift, actor, after, drift, linear_policy, total
from torch import nn
from torchrl.envs import RewardScaling, RewardSum, TransformedEnv
from torchrl.modules import TruncatedNormal

from torchrl_ext.fusion.safety_net import SafetyNet

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
GAIN = 1.0


@pytest.fixture(autouse=True)
def _guards_alone(monkeypatch):
    monkeypatch.setattr(SafetyNet, "begin", lambda *_: None)


@dataclasses.dataclass
class Weights:
    gain: float = 1.0


class Doubled(Weights):
    gain = property(lambda self: 2.0)


def imports():
    import reward_settings

    return reward_settings.gain


def settings():
    return sys.modules["reward_settings"]


def set_module(env):
    settings().gain = 2.0


def set_weights(env):
    env.weights.gain = 2.0


def set_code(env):
    type(env).factor.__code__ = (lambda self: 2.0).__code__


# How the step reads a factor, and how the user changes it.
WAYS = {
    "computed name": (lambda env: getattr(env.config, "GAIN".lower()), set_module),
    "vars of a module": (lambda env: vars(env.config)["GAIN".lower()], set_module),
    "new in a module": (
        lambda env: getattr(env.config, "extra", 1.0),
        lambda env: setattr(settings(), "extra", 2.0),
    ),
    "import": (lambda env: imports(), set_module),
    "import_module": (
        lambda env: importlib.import_module("REWARD_settings".lower()).gain,
        set_module,
    ),
    "sys.modules": (lambda env: settings().gain, set_module),
    "eval": (lambda env: eval("GAIN"), lambda env: globals().update(GAIN=2.0)),
    "attrgetter": (lambda env: operator.attrgetter("GAIN".lower())(env.weights), set_weights),
    "astuple": (lambda env: dataclasses.astuple(env.weights)[0], set_weights),
    "class by type()": (lambda env: env.level, lambda env: setattr(type(env), "level", 2.0)),
    "code": (lambda env: env.factor(), set_code),
    "__class__": (
        lambda env: env.weights.gain,
        lambda env: setattr(env.weights, "__class__", Doubled),
    ),
    "__dict__": (
        lambda env: env.weights.gain,
        lambda env: setattr(env.weights, "__dict__", {"gain": 2.0}),
    ),
    "special method": (
        lambda env: float(env),
        lambda env: setattr(type(env), "__float__", lambda _: 2.0),
    ),
    "requires_grad": (
        lambda env: 1 + env.bias.requires_grad,
        lambda env: env.bias.requires_grad_(),
    ),
    "tensor's attribute": (
        lambda env: getattr(env.bias, "scale", 1.0),
        lambda env: setattr(env.bias, "scale", 2.0),
    ),
    "order": (
        lambda env: next(iter(env.stages.values())),
        lambda env: env.stages.move_to_end("first"),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_is_noticed(way, monkeypatch):
    read, change = WAYS[way]

    def setup(env):
        env.config, env.weights, env.bias = settings(), Weights(), torch.zeros(())
        env.stages = OrderedDict(first=1.0, second=2.0)

    def build():
        monkeypatch.setitem(sys.modules, "reward_settings", types.ModuleType("reward_settings"))
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        settings().gain = 1.0
        members = {"level": 1.0, "factor": eval("lambda self: 1.0"), "__float__": lambda _: 1.0}
        env = drift(setup=setup, reward=lambda env: total(env) * read(env), **members)
        if "module" in way.replace("a module", "") or way == "import":
            del env.config
        return env, linear_policy()

    between = after(0, lambda c: change(c.env))
    ours, _ = check_against_stock(build, "fused", 2, 6, between, "auto")
    assert read(ours.env) == 2


@pytest.mark.parametrize(
    ("key", "named"),
    [
        (lambda w: w._version, "_version"),
        (lambda w: w.data_ptr(), "data_ptr"),
        (lambda w: id(w), "id()"),
    ],
)
def test_a_cache_keyed_by_a_tensors_bookkeeping_is_left_to_python(key, named):
    class Caches(nn.Linear):
        seen = None

        def forward(self, x):
            if self.seen != key(self.weight):
                self.seen, self.squared = key(self.weight), self.weight.square()
            return x @ self.squared

    def train(collector, index):
        collector.policy.module.weight.detach().add_(0.1)

    ours, _ = check_against_stock(
        lambda: (Drift(), actor(Caches(3, 3))), "stock", 3, 4, train, "auto"
    )
    assert named in ours.plan.reason


def many_batches(build, between, **options):
    """More than the changes after which a collector stops tracing again."""
    return check_against_stock(build, "fused", 12, 8, between, "auto", **options)


def test_an_attribute_that_the_step_never_reads_may_change_and_grow():
    def between(collector, index):
        collector.env.iteration, collector.policy.loss = index, 1 / (1 + index)
        collector.env.log.append({"return": torch.rand(index)})

    many_batches(
        lambda: (drift(setup=lambda env: setattr(env, "log", [])), linear_policy()), between
    )


def test_an_attribute_is_followed_again_once_a_late_branch_reads_it():
    def reward(env):
        env.clock += 1
        return total(env) + (env.bonus() if env.clock > 26 else 0)

    def build():
        env = drift(reward=reward, bonus=lambda env: env.iteration)
        env.clock, env.iteration = torch.zeros(()), 0
        return env, linear_policy()

    check_against_stock(build, "fused", 6, 8, lambda c, i: setattr(c.env, "iteration", i), "auto")


def test_a_huge_attribute_that_the_step_never_reads_is_not_walked():
    def build():
        policy = linear_policy()
        policy.memory = [(i, np.zeros(1)) for i in range(100_000)]
        return Drift(), policy

    ours, _ = check_against_stock(build, "fused", 2, fuse="auto")
    assert ours._planner._loop._state.walked < 20_000


@pytest.mark.parametrize("use", ["read", "written", "read while its table is written"])
def test_another_row_of_a_table_at_every_batch(use):
    def push(env, action):
        if use == "written":
            env.row.add_(action[0])
        elif use != "read":
            env.clock += 1
            env.table.add_(1) if env.clock == 30 else None
        env.state = action + env.row

    def build():
        env, tables[:] = drift(push=push), [*tables[-1:], torch.rand(50, 3)]
        env.row, env.clock = tables[-1][0], torch.zeros(())
        env.table = None if use == "written" else tables[-1]
        return env, linear_policy()

    tables, batches = [], 6 if "table" in use else 36
    between = lambda c, i: setattr(c.env, "row", tables[-1][i + 1])  # noqa: E731
    check_against_stock(build, "fused", batches, 8, between, "auto")
    torch.testing.assert_close(*tables)


def test_a_distribution_that_training_leaves_behind():
    class Keeps(nn.Linear):
        def forward(self, x):
            self.distribution = torch.distributions.Normal(super().forward(x), 1.0)
            return self.distribution.sample()

    def train(collector, index):
        collector.policy.module(torch.rand(7 + index, 3))

    check_against_stock(lambda: (Drift(), actor(Keeps(3, 3))), "fused", 12, 16, train, "auto")


def test_a_transform_that_is_added_later():
    def build():
        return TransformedEnv(Drift(), RewardSum()), linear_policy()

    between = after(0, lambda c: c.env.append_transform(RewardScaling(1.0, 2.0)))
    check_against_stock(build, "fused", 3, between=between, fuse="auto")


def test_the_policys_version_at_every_batch():
    def between(collector, index):
        collector.increment_version()

    ours, _ = many_batches(lambda: (Drift(), linear_policy()), between, track_policy_version=True)
    assert ours.rollout()["next", "policy_version"].unique().tolist() == [12]


def test_a_truncated_normal():
    policy = actor(lambda x: TruncatedNormal(x, torch.ones_like(x)).sample())
    check_against_stock(lambda: (Drift(), policy), "fused", 2, fuse="auto")
