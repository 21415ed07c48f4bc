"""What the user's objects and process are left with: after a replay, a dry run or an exception."""

import copy
import dataclasses
import functools
import itertools
import signal
import threading
import weakref

import pytest
import torch
from support.compare import check_against_stock
from support.envs import Drift, Ticking, drift, linear_policy, total
from support.graphs import make_loop
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.utils import _python_dispatch
from torch.utils.data import DataLoader

from torchrl_ext import SyncDataCollector
from torchrl_ext.fusion.runtime.outputs import OutputBuffer

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


def seldom():
    return itertools.cycle([0.0] * 15 + [1.0])


def from_default(values):
    return lambda values=values: next(values)


SOURCES = {
    "partial": lambda: functools.partial(next, seldom()),
    "method": lambda: seldom().__next__,
    "default": lambda: from_default(seldom()),
    "generator": lambda: (value for value in seldom()).__next__,
    "data loader": lambda: iter(DataLoader(torch.arange(99.0))).__next__,
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_iterator_is_neither_frozen_nor_consumed_by_a_dry_run(source):
    def build():
        env = drift(reward=lambda env: total(env) + env.draw())
        env.draw = SOURCES[source]()
        return env, linear_policy()

    ours, _ = check_against_stock(build, "split", 2, fuse="exact")
    assert "env.draw" in ours.plan.reason


def test_an_iterator_that_the_step_never_names_does_no_harm():
    def build():
        return drift(setup=lambda env: setattr(env, "colours", seldom())), linear_policy()

    check_against_stock(build, "fused", 1, fuse="exact")


SHARING = {
    "torch writes an array": lambda env: torch.from_numpy(env.array).add_(env.clock == 15).clone(),
    "NumPy reads a tensor": lambda env: 0 * env.tensor.add_(env.clock == 15) + float(env.array[0]),
}


@pytest.mark.parametrize("way", SHARING)
def test_memory_that_is_shared_with_numpy_and_seldom_written(way):
    def reward(env):
        env.clock += 1
        return total(env) + SHARING[way](env)

    def build():
        env = drift(reward=reward)
        env.tensor, env.clock = torch.zeros(1), torch.zeros(())
        env.array = env.tensor.numpy()
        return env, linear_policy()

    ours, stock = check_against_stock(build, "split", 2, fuse="auto")
    assert "env.array" in ours.plan.reason and ours.env.array == stock.env.array == 1


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    inner: object


@dataclasses.dataclass
class Plain:
    inner: object


HOLDERS = {
    "object": (Plain, lambda box: box.inner),
    "frozen with slots": (Slotted, lambda box: box.inner),
    "nested": (lambda x: {"a": ([Plain(x)],)}, lambda box: box["a"][0][0].inner),
    "tensordict": (lambda x: TensorDict(a={"b": x}), lambda box: box["a", "b"]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_object_that_the_step_replaces_and_the_user_keeps_is_not_overwritten(holder):
    wrap, unwrap = HOLDERS[holder]

    def push(env, action):
        env.box = wrap(0.5 * unwrap(env.box) + action)
        env.state = unwrap(env.box) + 0

    def build():
        kept.clear()
        return drift(
            push=push, setup=lambda e: setattr(e, "box", wrap(e.state + 0))
        ), linear_policy()

    def between(collector, index):
        kept.append((collector.env.box, unwrap(collector.env.box).clone()))
        if index == 2:
            collector.env.box = kept[0][0]

    kept = []
    check_against_stock(build, "fused", 5, 8, between, "auto")
    assert all(torch.equal(unwrap(box), value) for box, value in kept)


def test_deep_copies_alias_each_other_as_their_originals_do():
    def push(env, action):
        whole, column = copy.deepcopy([env.state, env.state[:, 1]])
        column += 1
        env.state = 0.5 * whole + action

    check_against_stock(lambda: (drift(push=push), linear_policy()), "fused", 2, fuse="auto")


def assert_goes_on_from_the_env(collector):
    state, ended = collector.env.state.clone(), collector._carrier["collector", "traj_ids"].clone()
    batch = collector.rollout()
    torch.testing.assert_close(batch["observation"][:, 0], state)
    ids = batch["collector", "traj_ids"]
    assert torch.equal(ids[:, 0], ended) and ids[ids != ids[:, :1]].min() > ended.max()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("path", ["fused", "split"])
def test_after_an_exception_collection_goes_on_from_where_the_env_is(path, error):
    def _step(env, data):
        env.clock += 1
        if env.clock == 19:
            raise error
        return Drift._step(env, data)

    env = drift(_step=_step)
    env.clock = torch.zeros(()) if path == "fused" else 0
    collector = SyncDataCollector(env, linear_policy(), frames_per_batch=60)
    collector.rollout()
    with pytest.raises(error):
        collector.rollout()
    assert_goes_on_from_the_env(collector)
    assert collector.plan.path == path


def test_ctrl_c_in_a_replay_waits_for_the_end_of_the_step(monkeypatch):
    def push(env, action):
        env.pushes += 1
        env.counted, env.state = env.counted + 1, env.state + action

    def interrupted(output, step, tensors):
        if step == 5:
            signal.raise_signal(signal.SIGINT)
        write(output, step, tensors)

    env, write = drift(push=push), OutputBuffer.write_tensors
    env.pushes, env.counted = torch.zeros(()), torch.zeros(())
    collector = SyncDataCollector(env, linear_policy(), frames_per_batch=60)
    collector.rollout()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputBuffer, "write_tensors", interrupted)
        collector.rollout()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert env.pushes == env.counted == 12 + 6
    assert_goes_on_from_the_env(collector)


def test_no_hook_hears_of_the_subclass_that_watches_a_simulator():
    heard = []

    class Registers(type(Drift)):
        def __init__(cls, *args):
            heard.append(cls)

    class Task(Ticking, metaclass=Registers):
        def __init_subclass__(cls):
            heard.append(cls)

    check_against_stock(lambda: (Task(), linear_policy()), "split", 1, fuse="auto")
    assert heard == [Task]


class Lazy:
    def __getattribute__(self, name):
        raise AssertionError(f"{name} was asked for")


class Unlisted(list):
    def __iter__(self):
        raise AssertionError("it was iterated")


@pytest.mark.parametrize("make", [lambda: weakref.proxy(Plain(0)), Lazy, lambda: Unlisted([1])])
def test_looking_at_an_object_runs_none_of_its_code(make):
    def build():
        return drift(setup=lambda env: setattr(env, "others", [make()])), linear_policy()

    check_against_stock(build, "fused", 2, fuse="auto")


def test_float8_entries_are_collected_and_checked_for_nan():
    def act(x):
        return x.tanh(), (x / (x > 0.5) * 0).to(torch.float8_e4m3fn)

    policy = TensorDictModule(act, ["observation"], ["action", "features"])
    collector = SyncDataCollector(Drift(), policy, frames_per_batch=60)
    with pytest.warns(RuntimeWarning, match="'features' is nan"):
        assert collector.rollout()["features"].dtype is torch.float8_e4m3fn
    assert collector.plan.path == "fused"


def test_a_plan_that_is_read_beside_a_thread_undoes_none_of_its_changes():
    policy, stop, ticks = linear_policy(), threading.Event(), []
    policy.ticks = 0

    def tick():
        while not stop.wait(0.0005):
            policy.ticks += 1
            ticks.append(None)

    (thread := threading.Thread(target=tick)).start()
    try:
        collector = SyncDataCollector(Drift(), policy, frames_per_batch=60, fuse=True)
        assert "only the first batch will tell" in collector.plan.reason
    finally:
        stop.set()
        thread.join()
    assert policy.ticks == len(ticks)
    collector.rollout()
    assert collector.plan.reason == "the whole step runs as one graph"


def test_traces_that_overlap_in_threads_leave_torch_as_it_was():
    """The first to begin is the first to end, which context managers do not expect."""
    began, ended = [threading.Event() for _ in "ab"], threading.Event()

    def work(index):
        def step(carry):
            began[index].set()
            (began[1] if index == 0 else ended).wait(30)
            return TensorDict(x=torch.ones(1)), carry

        began[0].wait(30 * index)
        make_loop(step, {}, compile=False).run(TensorDict(), OutputBuffer(1))
        ended.set()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
    assert graphs and not _python_dispatch.is_in_torch_dispatch_mode()


@pytest.mark.parametrize("dimension", [0, 1])
def test_a_kept_view_of_a_goal_that_moves_through_a_table_sees_that_edited(dimension):
    def reward(env):
        previous, env.previous = env.previous.clone(), env.goal[:]
        return total(env) + previous

    def build():
        env = drift(reward=reward)
        env.goals = torch.arange(25.0).view(5, 5, 1)
        env.goal, env.previous = torch.zeros(5, 1), torch.zeros(5, 1)
        return env, linear_policy()

    def between(collector, index):
        env = getattr(collector.env, "base_env", collector.env)
        env.goal = env.goals.select(dimension, index % 5)
        env.goals *= 0.5

    check_against_stock(build, "fused", batches=10, between=between)
