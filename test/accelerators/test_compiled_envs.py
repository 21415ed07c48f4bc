"""Compiled envs on accelerators."""

import warnings
from itertools import islice

import pytest
import torch
from support import compiled_envs as envs
from support import runs
from support.compare import assert_same
from support.envs import linear_policy

from torchrl_ext import RunError, SyncDataCollector, compile_env

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.also_simulated,
    pytest.mark.filterwarnings("ignore:torchrl_ext.* has no float64", "error:torchrl_ext"),
]
ONE_GRAPH = "the whole step runs as one graph"
CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


@pytest.fixture(autouse=True)
def _only_this_warning():
    warnings.filterwarnings("ignore", "torchrl_ext.* has no float64")


def collector_of(env, steps=8):
    frames = steps * env.batch_size.numel()
    torch.manual_seed(0)
    policy = linear_policy(2, 1)
    return SyncDataCollector(env, policy, frames_per_batch=frames, device=env.device, fuse=True)


def collected(collector, count):
    return torch.cat(list(islice(collector, count)), -1).to("cpu", non_blocking=False)


def never_audit(monkeypatch):
    monkeypatch.setattr("torchrl_ext.envs.compiled.runner.Runner.audit_if_due", lambda *_: None)


def test_it_gives_the_cpus_results_as_one_graph(card):
    ours, theirs = (collector_of(compile_env(envs.Drawn, 4, x, seed=0)) for x in (card, "cpu"))
    assert_same(collected(ours, 3), collected(theirs, 3))
    assert (ours.plan.path, ours.plan.reason) == ("fused", ONE_GRAPH)


@pytest.mark.parametrize("name", CLASSIC)
def test_classic_control_passes_its_checks_and_warns_of_float32(card, name):
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours = compile_env(f"gym:{name}", 4, card, seed=0)
    assert any("float32" in str(each.message) for each in caught) != card.supports_float64
    theirs = compile_env(f"gym:{name}", 4, seed=0)
    action = theirs.full_action_spec.rand()
    first, second = (env.step(env.reset().update(action.to(env.device))) for env in (ours, theirs))
    assert_same(first.to("cpu", non_blocking=False), second)


def steady_counts(collector, counts):
    counts.clear()
    collector.next()
    return {name: count for name, count in counts.items() if count}


def test_the_host_reads_no_more_for_more_steps(card, counts, monkeypatch):
    if counts is None:
        pytest.skip("nothing counts on this device")
    never_audit(monkeypatch)
    found = []
    for steps in (16, 32):
        collector = collector_of(compile_env(envs.Asserting, 4, card), steps)
        for _ in range(3):
            collector.next()
        found.append(steady_counts(collector, counts))
    short, long = found
    assert long["replays"] == 2 * short["replays"]
    assert all(long.get(name) == short.get(name) for name in ("downloads", "synchronisations"))


def test_python_makes_a_step_with_a_fault_and_the_graph_stays(card, counts, monkeypatch):
    never_audit(monkeypatch)
    late = 16 * 8 + 3
    ours, theirs = (
        collector_of(compile_env(envs.Halving, 4, x, late=late), 16) for x in (card, "cpu")
    )
    data = [[], []]
    for index in range(11):
        if counts is not None:
            counts.clear()
        data[0].append(ours.next().to("cpu", non_blocking=False))
        if counts is not None and index in (7, 10):
            steady = {name: counts[name] for name in ("replays", "downloads", "launches")}
            data[1].append(steady)
    assert ours.env._runners["step"].repairs == 4
    assert (ours.plan.path, ours.plan.reason) == ("fused", ONE_GRAPH)
    assert data[1][:1] == data[1][1:]
    assert_same(torch.cat(data[0], -1), collected(theirs, 11))


def test_the_real_envs_error_arrives(card):
    collector = collector_of(compile_env(envs.Asserting, 4, card, late=100), 16)
    with pytest.raises(AssertionError, match="too late"):
        collected(collector, 8)


def test_audits_run_between_batches(card, monkeypatch):
    monkeypatch.setattr("torchrl_ext.envs.compiled.runner.AUDIT_SHARE", 1e9)
    collector = collector_of(compile_env(envs.Walk, 4, card))
    for _ in range(3):
        collector.next()
    other = compile_env(envs.Walk, 4, card, cost=2.0)
    collector.env._runners["step"].tensors = other._runners["step"].tensors
    with pytest.raises(RunError, match="reward is"):
        collector.next()


def test_a_curriculum_resumes_in_mid_episode(card, tmp_path):
    batches = []

    def harder(iteration):
        batches.append(iteration.batch["next"].to("cpu", non_blocking=False).clone())
        iteration.set_env("cost", iteration.frames / 100)

    def run(folder, frames):
        more = {"env.compile": True, "device": str(card), "fuse": True, "run_dir": folder}
        more |= {"total_frames": frames, "algo.lr_schedule": "constant"}
        summary = runs.run(f"py:{envs.__file__}:Drawn", more, callbacks=[harder])
        assert summary["collector_reason"] == ONE_GRAPH

    for folder, frames in (("broken", 32), ("broken", 64), ("whole", 64)):
        run(tmp_path / folder, frames)
    assert_same(torch.cat(batches[:4], -1), torch.cat(batches[4:], -1))
