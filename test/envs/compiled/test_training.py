"""Training with `env.compile`."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import compiled_envs as envs
from support import runs
from support.launch import finish, start, torchrun, words
from workloads import plain_envs

from torchrl_ext import UsageError, load_policy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.envs.compiled.env import CompiledEnv
from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.envs.state import restored
from torchrl_ext.training.evaluation.saved_runs import evaluate_run
from torchrl_ext.training.learner import Learner

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")

COMPILED = {"env.compile": True, "env.num_envs": 4, "total_frames": 128, "fuse": True}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def name_of(source):
    return source if isinstance(source, str) else f"py:{envs.__file__}:{source.__name__}"


def run(source, more=None, algo="ppo", **options):
    summary = runs.run(name_of(source), COMPILED | (more or {}), algo, **options)
    assert summary["collector_path"] == "fused", summary["collector_reason"]
    return summary


def resumes_exactly(source, more=None, algo="ppo", **options):
    """Returns the summary of the unbroken run."""
    settings = {"algo.lr_schedule": "constant"} if algo == "ppo" else {}
    settings |= more or {}
    whole = run(source, settings, algo, **options)
    run(source, settings | {"run_dir": "broken", "total_frames": 64}, algo, **options)
    resumed = run(source, settings | {"run_dir": "broken"}, algo, **options)
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    return whole


def saved_envs(summary):
    return restored(TrainedRun(Path(summary["run_dir"])).state["env"]["state"]["envs"])


@pytest.mark.parametrize(
    ("algo", "source", "more"),
    [
        ("ppo", envs.Drawn, {"env.num_envs": 1, "rollout_steps": 32}),
        ("sac", envs.Drawn, {}),
        ("dqn", "gym:CartPole-v1", {}),
    ],
)
def test_it_trains_fused_and_resumes_exactly(algo, source, more):
    resumes_exactly(source, more, algo)


def test_only_training_uses_the_compiled_env(monkeypatch):
    made, make = [], Learner.make_env

    def noting(self, *args, **options):
        made.append(make(self, *args, **options))
        return made[-1]

    monkeypatch.setattr(Learner, "make_env", noting)
    summary = run(envs.Walk, {"eval.every_frames": 128, "eval.video": True})
    assert type(made[0]) is CompiledEnv
    assert made[1:] and all(isinstance(env, GymnasiumEnv) for env in made[1:])
    assert any(Path(summary["run_dir"], "videos").iterdir())


@pytest.mark.parametrize("wrappers", [[], ["gymnasium.wrappers:NormalizeObservation"]])
def test_it_makes_the_steps_and_resets_of_the_real_env(wrappers):
    seen = []

    def train(more):
        more = COMPILED | {"env.kwargs": {"wrappers": wrappers}, "total_frames": 32} | more
        note = [lambda iteration: seen.append(iteration.batch["observation"][:, 0].clone())]
        return runs.run(name_of(envs.Tallying), more, callbacks=note)

    source = train({"env.compile": False})["run_dir"]
    train({})
    for flag in (False, True):
        train({"env.compile": flag, "init_from": source})
    assert len(seen) == 4
    torch.testing.assert_close(seen[1::2], seen[::2])


def test_a_curriculum_resumes_exactly():
    def harder(iteration):
        iteration.set_env("cost", iteration.frames / 100)
        iteration.set_env("weights", [iteration.frames / 100, 1.0])
        if iteration.frames > 32:
            iteration.set_env("level", iteration.frames // 32)

    resumes_exactly(envs.Tuned, callbacks=[harder])


def test_first_episodes_start_part_way():
    cut = []

    def note(iteration):
        cut.append(iteration.batch["next", "truncated"][..., 0].int().argmax(1))

    more = {"env.random_first_lengths": True, "env.kwargs": {"max_episode_steps": 8}}
    resumes_exactly("gym:Pendulum-v1", more, callbacks=[note])
    assert len(cut[0].unique()) > 1
    with pytest.raises(UsageError, match="no time limit"):
        run(envs.Walk, {"env.random_first_lengths": True})


@pytest.mark.parametrize("off", [{}, {"model.action_mask": None}])
def test_action_masks_are_heeded_unless_switched_off(off):
    more = {"env.leave_out": ["action_mask"], "env.info_keys": ["illegal"]}
    summary = run(f"py:{plain_envs.__file__}:Arbitrage", more | off)
    illegal = sum(float(row["info/illegal"]) for row in runs.rows(summary))
    assert (illegal > 0) == bool(off)


def test_an_envs_own_state_is_saved_and_taken_over():
    whole = resumes_exactly(envs.Keeping)
    first = [each["Keeping.1"]["own"]["travelled"] for each in saved_envs(whole)]
    assert len(set(first)) == 4
    tuned = run(envs.Keeping, {"init_from": whole["run_dir"]})
    assert all(each["Keeping.1"]["own"]["steps"] > 60 for each in saved_envs(tuned))


def test_wrappers_statistics_and_returns_are_those_of_the_real_env():
    ours = resumes_exactly(envs.normalized)
    more = COMPILED | {"env.compile": False, "algo.lr_schedule": "constant"}
    theirs = runs.run(name_of(envs.normalized), more)
    for mine, other in zip(runs.rows(ours), runs.rows(theirs), strict=True):
        assert float(mine["episode_return"]) < 0
        assert float(other["episode_return"]) < 0
    policy = load_policy(ours["run_dir"])
    observation = np.array([0.25, 3], np.float32)
    exported = runs.exported(ours)(torch.from_numpy(observation)[None])
    np.testing.assert_allclose(exported[0].detach(), policy(observation), 1e-4)
    assert evaluate_run(TrainedRun(Path(ours["run_dir"]), trust=True))["eval_return"] < 0
    for flag in (True, False):
        more = COMPILED | {"env.compile": flag, "init_from": ours["run_dir"]}
        tuned = runs.run(name_of(envs.normalized), more)
        assert saved_envs(tuned)[0]["NormalizeObservation.1"]["obs_rms"]["count"] > 64


def test_a_run_may_go_on_without_compiling_and_with_it():
    warnings.filterwarnings("ignore", "torchrl_ext: the envs' saved state no longer fits")
    for frames, flag in ((32, True), (64, False), (96, True)):
        more = COMPILED | {"run_dir": "run", "total_frames": frames, "env.compile": flag}
        summary = runs.run(name_of(envs.Counting), more)
        assert summary["collector_path"] == ("fused" if flag else "split")
        assert saved_envs(summary)[0]["Counting.1"]["own"]["steps"] >= frames // 4


def command(**more):
    settings = runs.settings_for("ppo", COMPILED | {"env.name": name_of(envs.Drawn)} | more)
    return ["-m", "torchrl_ext", "train", "ppo", "algo.lr_schedule=constant", *words(settings)]


@pytest.mark.slow
def test_it_resumes_exactly_in_a_new_process(tmp_path):
    constant = {"algo.lr_schedule": "constant"}
    whole = run(envs.Drawn, constant)
    run(envs.Drawn, constant | {"run_dir": "broken", "total_frames": 64})
    finish(start(tmp_path, *command(run_dir="broken")))
    torch.testing.assert_close(
        runs.weights({"run_dir": "broken"}), runs.weights(whole), rtol=0, atol=0
    )


@pytest.mark.slow
def test_two_ranks(tmp_path):
    assert "2 x cpu, fused collector" in finish(torchrun(tmp_path, *command(run_dir="run")))
