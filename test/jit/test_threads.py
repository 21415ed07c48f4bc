"""Other threads and signal handlers lose no change, and never see a stand-in or an undo."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.twins import Learner, assert_same, batches, compare
from torchrl.data import LazyTensorStorage, ReplayBuffer
from tqdm import tqdm

from torchrl_ext import fuse
from torchrl_ext.fusion import CallGraph, Witness

pytestmark = [
    pytest.mark.usefixtures("uncompiled"),
    pytest.mark.filterwarnings("ignore:torchrl_ext"),
]

FRAMES = 0


@contextlib.contextmanager
def running(work):
    """A thread that does some work again and again."""
    stop = threading.Event()

    def loop():
        while not stop.wait(0.0002):
            work()

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def after_each(monkeypatch, name, effect):
    """Something happens just before a graph's method returns."""
    plain = getattr(CallGraph, name)
    monkeypatch.setattr(CallGraph, name, lambda *args: (plain(*args), effect())[0])


@pytest.mark.parametrize("warm_calls", [0, 5])
def test_a_thread_that_shares_objects_keeps_its_changes_and_sees_real_ones(warm_calls):
    learner, run, seen = Learner(), types.SimpleNamespace(frames=0, step=0, log=[]), []

    @fuse
    def update(x):
        run.step += 1
        run.log.append(learner.update(x / (1 + run.frames)).item())

    def act():
        run.frames += 1
        seen.append((type(run.step), type(run.log)))

    update.map(torch.randn(warm_calls, 5, 3))
    with running(act):
        update.map(torch.randn(30, 5, 3))
        assert "another thread" in update.plan.reason
    assert run.frames == len(seen) and set(seen) == {(int, list)}
    update.map(torch.randn(5, 5, 3))
    assert run.step == len(run.log) == warm_calls + 35 and "one graph" in update.plan.reason


def ways_to_a_table(table):
    """For each: what the function is given, and how a thread counts in the table."""
    array, proxy = table.numpy(), weakref.proxy(table)
    return {
        "an argument": ((table,), lambda: table[0].add_(1)),
        "NumPy": ((), lambda: np.add(array[:1], 1, out=array[:1])),
        "a weak reference": ((), lambda: proxy[0].add_(1)),
    }


@pytest.mark.parametrize("way", ["an argument", "NumPy", "a weak reference"])
def test_what_a_thread_writes_into_a_tensor_is_kept(way):
    table, counts = torch.zeros(4), []
    given, count = ways_to_a_table(table)[way]
    read = fuse((lambda data: data.sum()) if given else lambda: table.sum())
    with running(lambda: counts.append(count())):
        read.repeat(40, *given)
        assert "another thread" in read.plan.reason
    assert table[0] == len(counts)


def test_what_another_process_may_write_is_not_undone(monkeypatch):
    table = torch.frombuffer(memory := bytearray(16), dtype=torch.uint8)
    monkeypatch.setattr(
        "torchrl_ext.fusion.Witness.check_samplers", lambda _: memory.__setitem__(0, memory[0] + 1)
    )
    (read := fuse(lambda: table.sum()))()
    assert memory[0] == 1 and "something else writes" in read.plan.reason


@pytest.mark.parametrize("way", ["a file", "an Array", "an Array and gc.freeze"])
def test_a_count_that_other_processes_add_to_is_not_undone(way, monkeypatch, tmp_path, request):
    if way == "a file":
        memory = np.memmap(tmp_path / "count", np.int64, "w+", shape=1)
    else:
        memory = np.frombuffer(multiprocessing.RawArray("q", 1), np.int64)
    if "freeze" in way:
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    count, added = torch.from_numpy(memory), []
    monkeypatch.setattr(Witness, "check_samplers", lambda _: added.append(memory.__iadd__(100)))
    (step := fuse(lambda: count.add_(1).sum())).repeat(5)
    assert count == 5 + 100 * len(added) and "other processes share" in step.plan.reason


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_count_that_comes_to_be_shared_is_not_added_to_twice(as_argument, uncompiled):
    count = torch.zeros(1)
    step = fuse((lambda x: x.add_(1).sum()) if as_argument else lambda _: count.add_(1).sum())
    for i in range(50):
        step(count if as_argument else None)
        if i == 10:
            count.share_memory_()
    assert count == 50 and "other processes share" in step.plan.reason


def test_memory_that_numpy_has_only_seen_is_no_obstacle():
    count = torch.zeros(1)
    count.numpy()
    (step := fuse(lambda: count.add_(1).sum())).repeat(5)
    assert count == 5 and "one graph" in step.plan.reason


def test_a_global_that_a_thread_assigns_is_shared():
    def count():
        global FRAMES
        FRAMES += 1

    scale = fuse(lambda x: x * FRAMES)
    with running(count):
        scale.repeat(3, torch.ones(1))
    assert "FRAMES" in scale.plan.reason


def test_what_a_pool_adds_during_a_replay_is_kept(monkeypatch):
    run = types.SimpleNamespace(count=0)

    @fuse
    def count():
        run.count += 1

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        count.repeat(4)
        assert "one graph" in count.plan.reason
        add = lambda: setattr(run, "count", run.count + 100)  # noqa: E731
        after_each(monkeypatch, "replay", lambda: pool.submit(add).result())
        count()
    assert run.count == 105


def test_threads_that_share_nothing_leave_it_fused():
    def script(wrap):
        learner, notes = Learner(), []
        buffer = ReplayBuffer(storage=LazyTensorStorage(8), batch_size=2, prefetch=2)
        buffer.extend(torch.ones(8, 3))
        update = wrap(lambda x: learner.update(x + 0 * torch.rand(1)))
        with running(notes.clear), open(os.devnull, "w") as file:
            for _ in tqdm(range(6), file=file):
                update(buffer.sample())
        torch.manual_seed(0)
        return learner.state()

    assert "one graph" in compare(script)[0].plan.reason


@pytest.mark.parametrize("draws", [False, True])
def test_a_thread_never_draws_the_same_numbers_twice(draws):
    drawn, noisy = [], fuse(lambda x: x + torch.rand(3) if draws else x + 1)
    with running(lambda: drawn.append(torch.rand(1, dtype=torch.float64).item())):
        time.sleep(0.01)
        noisy.repeat(4, torch.ones(3))
    assert len(set(drawn)) == len(drawn)
    assert ("another thread" if draws else "one graph") in noisy.plan.reason


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Condition])
def test_a_lock_that_it_takes_is_taken(make):
    agent = types.SimpleNamespace(lock=make(), total=torch.zeros(()))

    def add():
        with agent.lock:
            agent.total += 1

    compare(lambda wrap: wrap(add).repeat(3), "whose state is hidden")
    assert agent.total == 9


def test_a_lock_that_it_does_not_take_is_no_obstacle():
    def script(wrap):
        learner = Learner()
        learner.lock = learner._lock = threading.Lock()
        return list(map(wrap(learner.update), batches(4)))

    compare(script)


def test_threads_may_call_one_function():
    double, results = fuse(lambda x: 2 * x), {}

    def work(n):
        results[n] = [double(torch.full((3,), float(n))) for _ in range(200)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(
        dict(sorted(results.items())), {n: [torch.full((3,), 2.0 * n)] * 200 for n in range(3)}
    )


@pytest.mark.parametrize("during", ["the function", "trace", "replay"])
def test_a_handler_sees_real_numbers_and_keeps_its_changes(during, monkeypatch):
    run, seen = types.SimpleNamespace(step=0, signals=0), []

    def handle(*_):
        run.signals += 1
        run.step += 100
        seen.append(type(run.step))

    def update(x):
        run.step += 1
        return x * run.signals

    def send():
        if len(seen) < 2:
            signal.raise_signal(signal.SIGUSR1)

    if during == "the function":
        monkeypatch.setattr("torchrl_ext.fusion.Witness.check_samplers", lambda _: send())
    else:
        after_each(monkeypatch, during, send)
    earlier, fused = signal.signal(signal.SIGUSR1, handle), fuse(update)
    try:
        results = [fused(torch.ones(1)) for _ in range(10)]
    finally:
        assert signal.signal(signal.SIGUSR1, earlier) is handle
    assert (run.step, run.signals, seen, results[-1]) == (210, 2, [int, int], 2)
    assert "one graph" in fused.plan.reason


def test_what_a_handler_raises_while_the_function_is_watched_arrives(monkeypatch):
    def time_out(*_):
        raise TimeoutError

    double, earlier = fuse(lambda x: 2 * x), signal.signal(signal.SIGUSR1, time_out)
    try:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(Witness, "_on_code", lambda *_: signal.raise_signal(signal.SIGUSR1))
            double(torch.ones(1))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert double.repeat(3, torch.ones(1)) == [2] * 3 and "one graph" in double.plan.reason


@pytest.mark.parametrize("during", ["trace", "replay"])
def test_ctrl_c_leaves_a_whole_call(during, monkeypatch):
    run = types.SimpleNamespace(step=0, log=[], total=torch.zeros(()))

    @fuse
    def update():
        run.step += 1
        run.log.append(run.total.add_(1).item())

    after_each(monkeypatch, during, lambda: signal.raise_signal(signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            update.repeat(9)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert_same([run.step, run.log, run.total], [2, [1.0, 2.0], torch.tensor(2.0)])
