"""A compiled env as TorchRL and the collector see it."""

import copy
import pickle
import re

import gymnasium
import numpy as np
import pytest
import torch
from support import compiled_envs as envs
from support.compare import assert_same, check_against_stock
from torchrl.envs import check_env_specs

from torchrl_ext import RunError, SyncDataCollector, UsageError, compile_env, make_env, rollout
from torchrl_ext.envs import state
from torchrl_ext.envs.compiled.runner import Runner
from torchrl_ext.errors import SlowPathWarning

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


def real(cls, num_envs=4, **kwargs):
    return make_env(f"py:{envs.__file__}:{cls.__name__}", num_envs, **kwargs)


def batches(env, count=3, steps=10, between=None):
    """Of a fused collector with random actions."""
    torch.manual_seed(0)
    collector = SyncDataCollector(env, frames_per_batch=steps * len(env.reset()), fuse=True)
    data = []
    for index, batch in zip(range(count), collector, strict=False):
        data.append(batch.clone())
        if between is not None:
            between(env, index)
    return torch.cat(data, 1), collector


def same_as_real(cls, between=None, **kwargs):
    ours, collector = batches(compile_env(cls, 4, **kwargs), between=between)
    assert collector.plan.path == "fused", collector.plan.reason
    assert_same(ours, batches(real(cls, **kwargs), between=between)[0], 1e-6)
    return ours, collector


@pytest.mark.parametrize("source", ["gym:CartPole-v1", envs.Drawn])
def test_it_fuses_and_gives_the_stock_collectors_data(source):
    def build():
        return compile_env(source, 4, seed=0), None

    check_against_stock(build, "fused", tolerance=0)


def test_rollout_gives_torchrls():
    found = []
    for roll in (rollout, lambda env, *args, **kwargs: env.rollout(*args, **kwargs)):
        env = compile_env(envs.Drawn, 4, seed=0)
        torch.manual_seed(0)
        found.append(roll(env, 30, break_when_any_done=False))
    assert_same(*found, 0)


@pytest.mark.parametrize("cls", [envs.Nested, envs.Paired])
def test_spaces_info_and_left_out_entries_are_make_envs(cls):
    options = {"info_keys": ["total", "late.t"]}
    if cls is envs.Nested:
        options["leave_out"] = ["name"]
    _, collector = same_as_real(cls, **options)
    assert collector.env.specs == real(cls, **options).specs
    check_env_specs(collector.env)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_partial_reset_leaves_the_other_envs_alone(dtype):
    found = []
    for env in (compile_env(envs.Walk, 4), real(envs.Walk)):
        action = torch.ones(4, 1)
        after = env.step(env.reset().set("action", action))["next"].exclude("reward")
        after = env.reset(after.set("_reset", torch.tensor([[1], [0], [0], [1]], dtype=dtype)))
        found.append(env.step(after.exclude("_reset").set("action", action)))
    assert found[0]["next", "observation"][:, 1].tolist() == [1, 2, 2, 1]
    assert_same(*found, 0)


@pytest.mark.parametrize(
    ("source", "key", "shape"),
    [
        ("gym:CartPole-v1", "action", (4, 2)),
        (envs.Walk, "action", (4, 2)),
        (envs.Nested, ("action", "pick"), (4, 1)),
        (envs.Nested, ("action", "pick"), (4, 1, 2)),
        (envs.Walk, "_reset", (4, 2)),
    ],
)
def test_an_input_of_the_wrong_shape_is_refused(source, key, shape):
    env = compile_env(source, 4, leave_out=["name"] if source is envs.Nested else [])
    data = env.rand_action(env.reset()).set(key, torch.ones(shape, dtype=torch.bool))
    with pytest.raises(UsageError, match=re.escape(f"of shape {shape}, and it has to be (4,")):
        (env.reset if key == "_reset" else env.step)(data)


@pytest.mark.parametrize("action", [torch.tensor([0.0, 1.0, 0.7, 1.7]), torch.arange(4) % 2 == 1])
def test_a_discrete_action_is_cast_as_by_make_env(action):
    for make in (compile_env, make_env):
        env = make("gym:CartPole-v1", 4)
        data = env.step(env.reset().set("action", action))
        pushes = (data["next", "observation"] - data["observation"])[:, 1]
        assert pushes.sign().tolist() == [-1, 1, -1, 1]


def test_a_seed_repeats_the_episodes_and_what_is_drawn_in_init():
    first, again, other = (compile_env(envs.Drawn, 4, seed=seed) for seed in (1, 1, 2))
    start = first.reset()["observation"]
    assert start.unique().numel() == start.numel()
    assert torch.equal(again.reset()["observation"], start)
    assert (other.reset()["observation"] != start).all()
    assert not torch.equal(first.reset()["observation"], start)
    first.set_seed(1)
    assert torch.equal(first.reset()["observation"], start)


@pytest.mark.parametrize("make", [compile_env, make_env])
def test_a_seed_is_a_whole_number_of_at_least_0(make):
    env = make("gym:CartPole-v1", seed=np.int64(3))
    for seeding in (env.set_seed, lambda seed: make("gym:CartPole-v1", seed=seed)):
        with pytest.raises(UsageError, match="at least 0, not -1"):
            seeding(-1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_copy_is_refused_with_the_remedy(duplicate):
    with pytest.raises(UsageError, match="Call compile_env again"):
        duplicate(compile_env(envs.Walk, 4))


def test_few_of_gymnasiums_envs_are_built(monkeypatch):
    made, make = [], gymnasium.make
    monkeypatch.setattr(gymnasium, "make", lambda *x, **y: made.append(x) or make(*x, **y))
    compile_env("gym:CartPole-v1", 64)
    assert 1 < len(made) < 8


def test_a_step_before_the_first_reset_is_an_error():
    env = compile_env(envs.Walk, 4)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(env.full_action_spec.zero())


@pytest.mark.parametrize(
    ("cls", "error"), [(envs.Asserting, AssertionError), (envs.Overrunning, IndexError)]
)
def test_the_real_envs_error_arrives_from_a_fused_collector(cls, error):
    collector = SyncDataCollector(compile_env(cls, 4), frames_per_batch=4 * 1000, fuse=True)
    frames = iter(collector)
    next(frames)
    assert collector.plan.path == "fused"
    with pytest.raises(error) as caught:
        for _ in range(envs.LATE // 1000):
            next(frames)
    assert str(caught.traceback[-1].path) == envs.__file__


def test_a_loop_beyond_its_bound_is_left_to_the_real_env():
    ours, collector = batches(compile_env(envs.Halving, 4), 2, envs.LATE // 2 + 5)
    assert collector.plan.path == "fused"
    assert collector.env._runners["step"].repairs == 4
    assert (ours["next", "reward"][:, envs.LATE - 1] > 100).all()
    assert_same(ours, batches(real(envs.Halving), 2, envs.LATE // 2 + 5)[0], 1e-6)


def test_python_makes_only_a_sample_of_a_fused_collectors_steps(monkeypatch):
    calls, run = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda *args: calls.append(run(*args)))
    ours, _ = batches(compile_env(envs.Walk, 4), 3, 200, lambda _, i: i == 2 or calls.clear())
    assert 0 < len(calls) < 50
    assert_same(ours, batches(real(envs.Walk), 3, 200)[0], 1e-6)


def audit_always(monkeypatch):
    monkeypatch.setattr("torchrl_ext.envs.compiled.runner.AUDIT_SHARE", 1e9)


def test_audits_change_no_result(monkeypatch):
    def run():
        data, _ = batches(compile_env(envs.Drawn, 4, seed=0))
        return data, torch.rand(()), np.random.get_state()[2]

    expected, *drawn = run()
    audit_always(monkeypatch)
    actual, *drawn_again = run()
    assert_same(actual, expected, 0)
    assert drawn == drawn_again


def test_no_batch_is_given_after_a_global_has_changed(monkeypatch):
    monkeypatch.setattr("torchrl_ext.envs.compiled.runner.AUDIT_SHARE", 1e-9)
    with pytest.raises(RunError, match="GAIN has changed"):
        batches(
            compile_env(envs.Walk, 4), 2, between=lambda *_: monkeypatch.setattr(envs, "GAIN", 3)
        )


def test_an_audit_finds_a_wrong_program(monkeypatch):
    audit_always(monkeypatch)
    env, other = compile_env(envs.Walk, 4), compile_env(envs.Walk, 4, cost=2.0)
    env._runners["step"].native = other._runners["step"].native
    with pytest.raises(RunError, match="reward is"):
        batches(env)


@pytest.mark.filterwarnings("ignore:torchrl_ext")
def test_without_a_compiler_it_runs_as_torchs_ops(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/nonexistent")
    monkeypatch.setenv("TORCHRL_EXT_CACHE", str(tmp_path))
    with pytest.warns(SlowPathWarning) as caught:
        same_as_real(envs.Walk, cost=0.123)
    assert "as torch's ops" in str(caught[0].message)


@pytest.mark.parametrize(
    ("name", "values", "compilations"),
    [
        ("cost", [0.5, 0.25, 3.0], 1),
        ("weights", [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], 1),
        ("offsets", [np.full(2, x) for x in (1.0, 2.0, 3.0)], 1),
        ("level", [1, 2, 3], 1),
        ("size", [2, 6, 6], 2),
    ],
)
def test_setting_an_attribute(name, values, compilations):
    programs = []

    def between(env, index):
        state.set_attribute(env, name, values[index])
        if hasattr(env, "_compilation"):
            programs.append(env._compilation.programs)

    ours, collector = batches(compile_env(envs.Tuned, 4), 3, between=between)
    assert len(set(map(id, programs))) <= compilations
    theirs, plain = batches(real(envs.Tuned), 3, between=between)
    assert_same(ours, theirs, 1e-6)
    last = []
    for each in (collector, plain):
        torch.manual_seed(0)
        last.append(each.next())
    assert_same(*last, 1e-6)
    assert collector.plan.path == "fused"
    assert collector.env._runners["step"].repairs == 0


def test_an_attribute_that_a_reset_creates_can_be_set_from_then_on():
    env = compile_env(envs.Walk, 4)
    with pytest.raises(UsageError, match="no attribute 't'"):
        env.set_on_envs("t", 3)
    for t in (3, 4):
        data = env.rand_action(env.reset())
        env._compilation.world.rewind()
        env.set_on_envs("t", t)
        assert (env.step(data)["next", "observation"][:, 1] == t + 1).all()


def test_a_refused_change_leaves_the_env_as_it_was():
    def between(env, index):
        with pytest.raises((UsageError, ValueError)):
            state.set_attribute(env, "level", -1)

    same_as_real(envs.Tuned, between)


def test_a_tensor_cannot_be_set():
    def between(env, index):
        if hasattr(env, "_compilation"):
            with pytest.raises(UsageError, match=r"The Tensor in cost .* NumPy arrays"):
                env.set_on_envs("cost", torch.tensor(0.3))

    same_as_real(envs.Walk, between)
