"""The threads of the driver: how they share work, how many there are, and what they survive."""

import ctypes
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import workloads
from support.graphs import fused_rows, make_loop
from support.threads import on_threads
from tensordict import TensorDict

from torchrl_ext import SyncDataCollector
from torchrl_ext.fusion import OutputBuffer
from torchrl_ext.fusion.backends.cpp import compiler, threads

# Counts how often each part of many jobs is done, and by which threads.
TEAM = """
namespace team_test {
%s
struct Test { Team team; i64 jobs, *counts, *takers; };
static int work(void *context, i64 thread, i64 part) {
  Test &test = *(Test *)context;
  test.counts[part]++, test.takers[thread] = 1;
  if (!thread) sched_yield();
  return 0;
}
static void region(i64 thread, i64, void *context) {
  Test &test = *(Test *)context;
  if (thread) return test.team.help(thread);
  for (i64 job = 0; job < test.jobs; ++job) test.team.lead(work, &test, job %% 100 + 1);
  test.team.dismiss();
}
extern "C" void NAME(int (*parallel_for)(i64, i64, i64, void (*)(i64, i64, void *), void *),
                     i64 threads, i64 jobs, i64 *counts, i64 *takers) {
  Test test{Team(threads), jobs, counts, takers};
  parallel_for(0, threads, 1, region, &test);
}
}
"""
# Feeds the tuner windows whose cost depends on the threads, and notes what it chooses.
TUNER = """
namespace tuner_test {
%s
extern "C" void NAME(i64 limit, i64 windows, const double *costs, i64 *chosen) {
  Tuner tuner{};
  tuner.allow(limit);
  for (i64 i = 0; i < windows; ++i, costs += limit + 1) {
    chosen[i] = tuner.threads, tuner.work = Tuner::WINDOW / costs[tuner.threads];
    tuner.record(Tuner::WINDOW);
  }
}
}
"""


def call(template, *arguments):
    includes, _, header = compiler.read("threads.h").partition("\n\n")
    source = f"{includes}\n{template % header}"
    words = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(compiler.load([source])[source])(*words)


@pytest.mark.parametrize("count", [1, 2, 7, 64])
def test_every_part_of_every_job_is_done_once(count):
    counts, takers = torch.zeros(100, dtype=torch.int64), torch.zeros(count, dtype=torch.int64)
    with on_threads(count):
        call(TEAM, threads.pool()[0], count, 500, counts, takers)
    assert counts.tolist() == [5 * (100 - part) for part in range(100)]
    assert takers.sum() >= min(count, 2)


def test_a_team_larger_than_the_pool_does_not_wait_for_threads_that_never_come():
    counts, takers = torch.zeros(2, 100, dtype=torch.int64)
    call(TEAM, threads.pool()[0], 8, 100, counts, takers)
    assert counts.tolist() == list(range(100, 0, -1)) and takers.sum() == 1


@pytest.mark.parametrize(("limit", "free"), [(2, 1), (64, 1), (64, 8), (12, 6)])
def test_the_tuner_leaves_cores_that_are_taken_and_comes_back_to_them(limit, free):
    count = torch.arange(limit + 1, dtype=torch.float64)
    idle, busy = 1 / count, torch.where(count <= free, 1 / count, count / free * 2)
    costs = torch.stack([idle, busy, idle]).repeat_interleave(1000, 0)
    chosen = torch.zeros(3000, dtype=torch.int64)
    call(TUNER, limit, 3000, costs, chosen)
    for phase, best in zip(chosen.view(3, -1), (limit, free, limit), strict=True):
        assert (phase[200:] == best).float().mean() > 0.97


def batches(count):
    torch.manual_seed(0)
    env, policy = workloads.cartpole(1000, "cpu"), workloads.discrete_policy()
    with on_threads(count):
        collector = SyncDataCollector(env, policy, frames_per_batch=37_000, fuse=True)
        collector.set_seed(0)
        result = [collector.rollout() for _ in range(3)]
    assert collector.plan.compiled
    return torch.stack(result)


def test_batches_are_the_same_on_any_number_of_threads():
    alone = batches(1)
    assert alone["next", "done"].any()
    assert (batches(2) == alone).all() and (batches(9) == alone).all()


def test_torch_keeps_its_threads_when_the_driver_takes_fewer():
    with on_threads(6), mock.patch.object(threads, "usable_cores", lambda: 2):
        fused_rows(lambda x: [x.tanh()], [torch.ones(1 << 18)], steps=8)
        assert torch.get_num_threads() == 6


def test_a_bad_index_in_any_tile_gives_torchs_error_and_leaves_the_state():
    table, total = torch.randn(50, 64), torch.zeros(4096, 64)
    index = torch.arange(4096) % 50

    def step(carry):
        total.add_(table.index_select(0, index).tanh())
        return TensorDict(first=total[0].clone()), carry

    loop = make_loop(step, {"state": [table, total, index]})
    with on_threads(4), torch.no_grad():
        loop.run(TensorDict(), OutputBuffer(8))
        before, index[-1] = total.clone(), 50
        with pytest.raises(IndexError):
            loop.run(TensorDict(), OutputBuffer(8))
    assert loop.builder.compiled and torch.equal(total, before)


def test_all_threads_flush_denormals_if_the_caller_does():
    tiny = torch.full((1 << 20,), 1e-30)
    with on_threads(4):
        tiny.sum()  # The pool's threads begin before the setting.
        torch.set_flush_denormal(True)
        try:
            _, rows = fused_rows(lambda x: [x * 1e-10], [tiny], steps=8)
        finally:
            torch.set_flush_denormal(False)
    assert not rows[-1][0].view(torch.int32).any()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_follow_torch_within_the_affinity():
    cores = os.sched_getaffinity(0)
    assert threads.thread_count() == 1
    torch.set_num_threads(len(cores) + 3)
    try:
        assert threads.thread_count() <= len(cores)
        os.sched_setaffinity(0, {min(cores)})
        assert threads.thread_count() == 1
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(1)


FORK = """
import os, signal, sys, torch
from tensordict.nn import TensorDictModule
from torchrl.modules import MLP
from torchrl_ext import SyncDataCollector, make_env
from torchrl_ext.fusion.backends.cpp import threads

def collect():
    policy = TensorDictModule(MLP(3, 1, num_cells=[32]), ["observation"], ["action"])
    env = make_env("torch:Pendulum", 1024)
    collector = SyncDataCollector(env, policy, frames_per_batch=8192, fuse=True)
    for _ in range(3):
        collector.rollout()
    assert collector.plan.compiled

def large_op():
    torch.ones(1 << 20).exp().sum()

threads.usable_cores = lambda: 2
torch.set_num_threads(2)
parent = collect if sys.argv[1] == "ours" else large_op
parent()
if not os.fork():
    signal.alarm(100)
    assert threads.thread_count() == 1
    if sys.argv[1] == "ours":
        large_op()
        collect()
    os._exit(0)
assert os.wait()[1] == 0 and threads.thread_count() == 2
parent()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP is what does not survive a fork")
@pytest.mark.parametrize("starter", ["ours", "torch"])
def test_a_forked_child_does_not_wait_for_its_parents_threads(starter):
    done = subprocess.run([sys.executable, "-c", FORK, starter], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
