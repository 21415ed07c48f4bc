"""Whatever an env or a policy does, the data are stock's, on the fastest path that is right."""

import copy
import itertools
import random
import sys
import threading
import time
import types
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from support.compare import assert_same, check_against_stock, collect
from support.envs import Drift, gaussian_policy, linear_policy
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import RewardScaling, Transform, TransformedEnv

from torchrl_ext import SyncDataCollector

SCALE = 1.0
CALLS = 0
TOTAL = torch.zeros(())
settings = types.ModuleType("settings")
Pair = namedtuple("Pair", "a b")


pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


def builder(cls, policy=gaussian_policy, **kwargs):
    def build():
        global SCALE, CALLS, TOTAL
        SCALE, CALLS, TOTAL, settings.gain, cls.gain = 1.0, 0, torch.zeros(()), 1.0, 1.0
        return cls(**kwargs), policy()

    return build


class MaskedConstant(Drift):
    def restart(self, mask):
        self.state[mask] = 0.5


class MaskedCopy(Drift):
    def restart(self, mask):
        self.state[mask] = torch.rand_like(self.state)[mask]


class CountedDraw(Drift):
    def restart(self, mask):
        if mask.any():
            self.state[mask] = torch.rand(int(mask.sum()), 3) / int(mask.sum())


class IndexedDraw(Drift):
    def restart(self, mask):
        index = mask.nonzero().squeeze(-1)
        if len(index) > 2:
            self.state = self.state + 1
        self.state[index] = torch.randn(len(index), 3)


class InPlaceViews(Drift):
    def setup(self):
        self.x, self.rest = self.state[:, 0], self.state[:, 1:]

    def restart(self, mask):
        self.state.mul_(~mask[:, None])

    def push(self, action):
        self.x += action[:, 0]
        self.rest.add_(self.x[:, None], alpha=0.1)


class AliasAfterReset(Drift):
    def restart(self, mask):
        super().restart(mask)
        self.previous = self.state

    def push(self, action):
        self.state += action  # Also moves `previous`, but only just after a reset.
        self.state = self.state * 0.5 + self.previous * 0.25


class Containers(Drift):
    def setup(self):
        self.box = {"inner": [torch.zeros(5, 3)]}
        self.pair = Pair(torch.zeros(5, 3), torch.ones(5, 3))
        self.history = deque([torch.zeros(5, 3) for _ in range(3)], maxlen=3)
        self.data = TensorDict(total=torch.zeros(5, 3), batch_size=[5])

    def push(self, action):
        self.box = {"inner": [self.box["inner"][0] * 0.5 + action]}
        self.pair = Pair(self.pair.b, self.pair.a)
        self.history.append(action.clone())
        self.data["total"] = self.data["total"] + 0.1 * action
        self.state = self.box["inner"][0] + self.pair.a + self.history[0] + self.data["total"]


class ClosureTensor(Drift):
    def setup(self):
        total = torch.zeros(5, 3)

        def add(action):
            nonlocal total
            total = total * 0.5 + action
            return total

        self.add = add

    def push(self, action):
        self.state = self.add(action) + 0


class GlobalTensor(Drift):
    def reward(self):
        global TOTAL
        TOTAL = TOTAL + 1
        return super().reward() + TOTAL


class CountsResetsInTensor(Drift):
    def setup(self):
        self.register_buffer("resets", torch.zeros(()))

    def restart(self, mask):
        self.resets += 1
        self.state = self.state * 0.5 + self.resets  # Moves the envs that go on, too.


class OwnGenerator(Drift):
    def setup(self):
        self.generator = torch.Generator().manual_seed(3)

    def push(self, action):
        self.state = action + torch.randn(5, 3, generator=self.generator)


class RandomBranch(Drift):
    def push(self, action):
        self.state = action + 10 if torch.rand(()) < 0.1 else action + 0


class LazyCache(Drift):
    def reward(self):
        if not hasattr(self, "weights"):
            self.weights = torch.tensor([1.0, 2.0, 3.0])
        return self.state @ self.weights[:, None] + torch.as_tensor(np.ones(1, dtype=np.float32))


class OpsLeftToTorch(Drift):
    def push(self, action):
        self.state = action.sort(-1).values + torch.poisson(action.abs()) + torch.rand(5, 3)


@pytest.mark.parametrize("fuse", [True, "auto"], ids=["compiled", "uncompiled"])
@pytest.mark.parametrize(
    "cls",
    [
        *(Drift, MaskedConstant, MaskedCopy, CountedDraw, IndexedDraw, InPlaceViews),
        *(AliasAfterReset, Containers, ClosureTensor, GlobalTensor, CountsResetsInTensor),
        *(OwnGenerator, RandomBranch, LazyCache, OpsLeftToTorch),
    ],
)
def test_state_in_tensors_is_fused(cls, fuse):
    ours, stock = check_against_stock(builder(cls), "fused", batches=5, fuse=fuse)
    assert ours.plan.compiled == (fuse is True)
    torch.testing.assert_close(ours.env.state, stock.env.state, atol=1e-4, rtol=1e-4)


class PythonCounter(Drift):
    def setup(self):
        self.ticks = 0

    def reward(self):
        self.ticks += 1
        return super().reward() + (self.ticks > 30)


class CountsResetsInPython(Drift):
    def setup(self):
        self.stats = {"episodes": 0}

    def restart(self, mask):
        self.stats["episodes"] += 1
        self.state = self.state * 0 + self.stats["episodes"]


class GlobalCounter(Drift):
    def reward(self):
        global CALLS
        CALLS += 1
        return super().reward() + CALLS


class ClassCounter(Drift):
    def reward(self):
        type(self).gain += 1
        return super().reward() * self.gain


class ArrayState(Drift):
    def setup(self):
        self.offsets = np.zeros(3, dtype=np.float32)

    def reward(self):
        self.offsets += 1
        return super().reward() + float(self.offsets[0])


class NumpyNoise(Drift):
    def restart(self, mask):
        self.state = self.state + np.random.rand()


class NumpyGenerator(Drift):
    def setup(self):
        self.rng = np.random.default_rng(0)

    def reward(self):
        return super().reward() + self.rng.normal()


class PythonNoise(Drift):
    def reward(self):
        return super().reward() + (random.random() < 0.05)


class Iterator(Drift):
    def setup(self):
        self.counter = itertools.count()

    def reward(self):
        return super().reward() + next(self.counter) // 20


class ThroughNumpy(Drift):
    def push(self, action):
        self.state = torch.from_numpy(np.sin(action.numpy()))


class ThroughList(Drift):
    def reward(self):
        return torch.tensor([[row.sum()] for row in self.state])


class ThroughFloat(Drift):
    def reward(self):
        return super().reward() + self.state.mean().item()


class Clock(Drift):
    def reward(self):
        return super().reward() + (time.time() < 0)


class OtherThread(Drift):
    def push(self, action):
        with ThreadPoolExecutor(1) as pool:
            self.state = pool.submit(torch.sin, action).result()


class CatchesErrors(Drift):
    def reward(self):
        try:
            return super().reward() + torch.linalg.cholesky(torch.eye(2) * self.age[0] - 1).sum()
        except torch.linalg.LinAlgError:
            return super().reward()


class AliasedIterator(Drift):
    def setup(self):
        self.options = {"goals": itertools.cycle([0.0] * 9 + [1.0])}
        self.upcoming = self.options["goals"]

    def reward(self):
        return super().reward() + next(self.upcoming)


class Reseeds(Drift):
    def restart(self, mask):
        torch.manual_seed(1)
        super().restart(mask)


@pytest.mark.parametrize(
    ("cls", "named"),
    [
        (PythonCounter, "env.ticks"),
        (CountsResetsInPython, "env.stats['episodes']"),
        (GlobalCounter, "CALLS"),
        (ClassCounter, "ClassCounter.gain"),
        (ArrayState, "env.offsets"),
        (NumpyNoise, "numpy.random"),
        (NumpyGenerator, "env.rng"),
        (PythonNoise, "random"),
        (Iterator, "env.counter"),
        (ThroughNumpy, "numpy()"),
        (ThroughList, "list of tensors"),
        (ThroughFloat, "test_soundness.py:"),
        (Clock, "time.time"),
        (OtherThread, "test_soundness.py:"),
        (Reseeds, "manual_seed"),
        (CatchesErrors, "catches an error"),
        (AliasedIterator, "env.upcoming"),
    ],
)
@pytest.mark.parametrize("fuse", [True, "auto"], ids=["rehearsed", "unrehearsed"])
def test_state_outside_tensors_is_split_and_named(cls, named, fuse):
    ours, _ = check_against_stock(builder(cls), "split", batches=5, fuse=fuse)
    assert named in ours.plan.reason


class LateBranch(Drift):
    def setup(self):
        self.clock = torch.zeros(())

    def reward(self):
        self.clock += 1
        if self.clock > 2500:
            return torch.zeros(5, 1)
        return super().reward()


def test_a_branch_first_taken_after_thousands_of_steps():
    check_against_stock(builder(LateBranch, linear_policy), "fused", batches=3, steps=900)


class LatePythonState(Drift):
    def setup(self):
        self.clock, self.late = torch.zeros(()), 0

    def reward(self):
        self.clock += 1
        if self.clock > 40:
            self.late += 1
        return super().reward() + self.late


def test_python_state_on_a_late_branch_changes_path_within_a_batch():
    ours, stock = check_against_stock(builder(LatePythonState), "split", batches=3, steps=30)
    assert ours.env.late == stock.env.late


class Tunable(Drift):
    def setup(self):
        self.level, self.table, self.weights = 1.0, {"k": [1.0]}, np.ones(1)
        self.bias, self.flag = torch.zeros(1), threading.Event()

    def reward(self):
        factor = self.level * self.table["k"][0] * float(self.weights[0]) + self.flag.is_set()
        return super().reward() * (factor * SCALE * settings.gain * self.gain) + self.bias


def dropout_policy():
    network = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5), nn.Tanh())
    return TensorDictModule(network, ["observation"], ["action"])


def _first_layer(collector):
    return collector.policy.module[0]


CHANGES = {
    "attribute": lambda c: setattr(c.env, "level", 2.0),
    "container": lambda c: c.env.table["k"].__setitem__(0, 2.0),
    "array": lambda c: c.env.weights.fill(2.0),
    "event": lambda c: c.env.flag.set(),
    "global": lambda c: setattr(sys.modules[__name__], "SCALE", 2.0),
    "module": lambda c: setattr(settings, "gain", 2.0),
    "class": lambda c: setattr(Tunable, "gain", 2.0),
    "method": lambda c: setattr(c.env, "reward", lambda: torch.ones(5, 1)),
    "tensor": lambda c: setattr(c.env, "bias", torch.ones(1)),
    "tensor shape": lambda c: setattr(c.env, "bias", torch.arange(5.0)[:, None]),
    "state": lambda c: setattr(c.env, "state", torch.ones(3, 5).t()),
    "weights": lambda c: _first_layer(c).weight.data.mul_(2),
    "parameter": lambda c: setattr(_first_layer(c), "weight", nn.Parameter(torch.eye(3))),
    "parameter data": lambda c: setattr(_first_layer(c).weight, "data", torch.eye(3)),
    "layer": lambda c: c.policy.module.__setitem__(2, nn.Sigmoid()),
    "hook": lambda c: _first_layer(c).register_forward_hook(lambda m, x, y: y * 2),
    "eval": lambda c: c.policy.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_batches_is_followed(change):
    def between(collector, index):
        if index == 1:
            CHANGES[change](collector)

    check_against_stock(builder(Tunable, dropout_policy), "fused", between=between)


def test_constant_retracing_settles_with_one_warning():
    def between(collector, index):
        collector.env.level = np.float32(1 + index)  # No tensor stands in for this type.

    with pytest.warns(UserWarning, match="env.level keeps changing") as caught:
        check_against_stock(builder(Tunable), "split", batches=40, steps=4, between=between)
    assert len([w for w in caught if "torchrl_ext" in str(w.message)]) == 1


def test_new_tensors_at_every_batch_need_no_retracing():
    def between(collector, index):
        collector.env.bias = torch.full((1,), float(index))
        _first_layer(collector).weight = nn.Parameter(torch.eye(3) * index)

    check_against_stock(builder(Tunable, linear_policy), "fused", 16, 4, between=between)


class CountingPolicy(nn.Module):
    calls = 0

    def forward(self, observation):
        self.calls += 1
        return observation.sin() / self.calls


def test_a_policy_with_python_state_takes_the_stock_path():
    with pytest.warns(UserWarning, match="stock path.*calls"):
        check_against_stock(builder(Drift, CountingPolicy), "stock")


class Bonus(Transform):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("reward", next_tensordict["reward"] + self.amount(self))


def test_a_transform_may_read_the_simulator():
    def build():
        bonus = Bonus(lambda transform: transform.parent.base_env.ticks // 25)
        return TransformedEnv(PythonCounter(), bonus), linear_policy()

    ours, _ = check_against_stock(build, "split")
    assert "'ticks'" in ours.plan.reason


def test_a_value_that_the_simulator_seldom_changes_reaches_the_policy_and_transforms():
    def build():
        shared = {"level": 0.0}

        class Promotes(PythonCounter):
            def reward(self):
                if self.ticks in (17, 31):
                    shared["level"] += 1
                return super().reward()

        policy = TensorDictModule(lambda x: x.sin() + shared["level"], ["observation"], ["action"])
        return TransformedEnv(Promotes(), Bonus(lambda _: shared["level"])), policy

    check_against_stock(build, fuse="auto")


def test_a_tensor_that_the_simulator_and_the_policy_both_write():
    def build():
        shared = {"x": torch.zeros(3)}

        class Reads(PythonCounter):
            def reward(self):
                return super().reward() + shared["x"].sum()

        def act(observation):
            shared["x"] = shared["x"] + 1
            return observation.sin()

        return Reads(), TensorDictModule(act, ["observation"], ["action"])

    check_against_stock(build, fuse="auto")


class Fails(Drift):
    def setup(self):
        self.clock, self.lookup = torch.zeros(1, dtype=torch.int64), torch.zeros(20)

    def reward(self):
        self.clock += 1
        return super().reward() + self.lookup[self.clock]


def test_an_error_in_a_replayed_step_is_the_one_that_stock_raises():
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        collect(SyncDataCollector, builder(Fails), 4, 12, fuse=True)


def test_a_failure_to_trace_is_no_failure_to_collect():
    class Patient(Drift):
        def push(self, action):
            self.state += action + torch.rand(5, 3)

    class Touchy(Transform):
        def _step(self, tensordict, next_tensordict):
            if torch.overrides.has_torch_function((next_tensordict["reward"],)):
                raise RuntimeError("not under a mode")
            return next_tensordict

    def build():
        return TransformedEnv(Patient(), Touchy()), gaussian_policy()

    ours, _ = check_against_stock(build, "split")
    assert "not under a mode" in ours.plan.reason


@pytest.mark.parametrize("cls", [Containers, PythonCounter, NumpyNoise, Iterator, OwnGenerator])
def test_planning_leaves_everything_as_it_was(cls):
    _, expected = collect(Collector, builder(cls), 1, 8)
    torch.manual_seed(0)
    np.random.seed(0)
    collector = SyncDataCollector(*builder(cls)(), frames_per_batch=40)
    state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    before = collector.env.state.clone()
    assert collector.plan.path == ("fused" if cls in (Containers, OwnGenerator) else "split")
    assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)
    assert torch.equal(collector.env.state, before)
    assert_same(next(iter(collector)), expected[0])


def test_a_state_that_the_user_kept_is_not_overwritten():
    collector = SyncDataCollector(Drift(), gaussian_policy(), frames_per_batch=60, fuse=True)
    kept = [
        (collector.env.state, collector.env.state.clone()) for _ in itertools.islice(collector, 3)
    ]
    assert all(torch.equal(held, value) for held, value in kept)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap",
    [getattr(torch.jit, "script", None), partial(torch.compile, backend="eager", fullgraph=True)],
)
def test_scripted_and_compiled_policies(wrap):
    if wrap is None:
        pytest.skip("this torch no longer scripts modules")

    def policy():
        network = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
        return TensorDictModule(wrap(network), ["observation"], ["action"])

    def between(collector, index):
        collector.policy.train(index != 1)

    check_against_stock(builder(Drift, policy), "fused", between=between)


def test_collecting_under_autocast():
    with torch.autocast("cpu"):
        check_against_stock(builder(Drift, linear_policy), "fused", tolerance=0.02)


def test_caches_that_the_user_empties_are_not_state():
    def between(collector, index):
        collector.env.action_spec = collector.env.action_spec.clone()

    check_against_stock(builder(Drift), "fused", batches=5, between=between)


@pytest.mark.parametrize("share", ["changes a transform", "writes a tensor", "reads a tensor"])
@pytest.mark.parametrize("when", [28, 29, 30])
def test_a_simulator_that_comes_late_to_state_that_it_shares(share, when):
    def build():
        scaling, box = RewardScaling(0.0, 1.0), {"offset": torch.zeros(3), "total": torch.zeros(())}

        class Meddles(PythonCounter):
            def reward(self):
                if self.ticks == when and share == "changes a transform":
                    scaling.scale = torch.tensor(2.0)
                if self.ticks == when and share == "writes a tensor":
                    box["offset"] += 1
                    self.age += 100  # Ends every episode at once, which no trace has seen.
                return super().reward() + (box["total"] if self.ticks > when else 0)

            def _step(self, tensordict):
                return super()._step(tensordict).update({"done": (self.age >= self.limit)[:, None]})

        def act(observation):
            if share == "reads a tensor":
                box["total"] = box["total"] + 1
            return observation.sin() + box["offset"]

        return TransformedEnv(Meddles(), scaling), TensorDictModule(
            act, ["observation"], ["action"]
        )

    check_against_stock(build, fuse="auto")


def test_a_deep_copy_goes_on_from_the_same_place():
    collector = SyncDataCollector(Drift(), gaussian_policy(), frames_per_batch=60, fuse=True)
    collector.rollout()
    twin, state = copy.deepcopy(collector), torch.get_rng_state()
    expected = collector.rollout()
    torch.set_rng_state(state)
    assert_same(twin.rollout(), expected)
