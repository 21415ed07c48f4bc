"""Callbacks, envs with a state of their own, and the user's algorithm."""

import shutil
from pathlib import Path

import pytest
from support.deployment import assert_deployed_as_trained
from support.extended import A2C, Curriculum, Graded, go
from support.launch import ROOT, finish, start, torchrun, words
from support.runs import Toy, frames, rows, run, until_return

from torchrl_ext import Algorithm, UsageError, train
from torchrl_ext.config.sweep import load_sweep


def column(name, file="metrics.csv"):
    return [float(row[name]) for row in rows("run", file)]


def test_a_curriculum_survives_its_own_failure_and_stops_the_run():
    counted = {"env.info_keys": ["total"]}
    with pytest.raises(ArithmeticError, match="too hard") as failure:
        go(counted, fail=3)
    assert "saved in run" in failure.value.__notes__[0]
    assert go(counted, stop=5)["eval_return"] == 25
    assert [row["paid"] for row in rows("run")] == ["0.0", "1.0", "", "3.0", "4.0"]
    assert column("info/total") == [4.5, 12.5, 20.5, 28.5, 36.5]


@pytest.mark.slow
def test_on_two_ranks_one_fails_or_stops_for_both(tmp_path):
    script = ROOT / "test/support/extended.py"
    output = finish(torchrun(tmp_path, script, "fail", 2), status=None)
    assert "failed on rank 1" in output and "ArithmeticError: too hard" in output
    finish(torchrun(tmp_path, script, "stop", 4))
    assert frames() == [32, 64, 96, 128] and column("paid") == [0, 1, 2, 3]
    assert column("eval_return", "evaluations.csv") == [5, 10, 15, 20]


def test_a_callbacks_state_is_not_dropped_in_silence():
    run(Graded, {"run_dir": "run"}, callbacks=[Curriculum()])
    with pytest.raises(UsageError, match="state of a callback Curriculum"):
        run(Graded, {"run_dir": "run", "total_frames": 64})


@pytest.mark.parametrize("fuse", [False, "exact"])
def test_a_callback_changes_an_env_written_in_torch(fuse):
    def shorter(iteration):
        iteration.set_env("max_episode_steps", 4 if iteration.frames < 32 else 2)

    run("torch:Pendulum", {"run_dir": "run", "fuse": fuse, "total_frames": 64}, callbacks=[shorter])
    assert rows("run")[-1]["episode_length"] == "2.0"


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda iteration: iteration.set_env("levl", 1), "Did you mean 'level'"),
        (lambda iteration: iteration.metrics.update({"=1+1": 0}), "begins with a letter"),
        (lambda iteration: iteration.metrics.update(all=iteration.batch["action"]), "one number"),
        ("text", "list of functions"),
    ],
)
def test_a_callbacks_mistake_is_named(callback, message):
    with pytest.raises(UsageError, match=message):
        run(Graded, callbacks=[callback])


@pytest.mark.slow
def test_the_example_algorithm_learns_from_outside_the_package(tmp_path):
    shutil.copy(ROOT / "sota-implementations/a2c/a2c.py", tmp_path)
    command = Path("a2c.py").read_text().partition("torchrl-ext ")[2].splitlines()[0].split()
    settings = {"total_frames": "2e5", "run_dir": "run", **until_return(400, 10_000)}
    finish(start(tmp_path, "-m", "torchrl_ext", *command, *words(settings)))
    assert sum(column("updates")) == len(frames()) and min(column("entropy")) > 0
    assert train("run/config.yaml")["eval_return"] >= 400
    assert_deployed_as_trained({"run_dir": "run"})


def test_an_own_algorithm_resumes_as_if_never_stopped():
    def until(*stops):
        for stop in stops:
            callback = lambda iteration, stop=stop: iteration.frames == stop and iteration.stop()  # noqa: E731
            more = {"algo.name": A2C, "total_frames": 2000, "fuse": True, "run_dir": str(stops)}
            summary = train("ppo", {**more, **small}, callbacks=[callback])
        return summary["weights_sha256"]

    small = {"env.name": "torch:CartPole", "env.num_envs": 2, "rollout_steps": 8, "fuse": "exact"}
    small |= {"eval.episodes": 1, "device": "cpu"}
    assert until(32, 64) == until(64)


def test_its_keys_are_checked_and_swept():
    space = {"algo.entropy_coef": {"grid": [0, 0.5]}}
    trials = load_sweep({"overrides": {"algo.name": A2C}, "space": space}).trials
    assert [trial.config.algo.entropy_coef for trial in trials] == [0, 0.5]
    with pytest.raises(UsageError, match="Did you mean 'algo.gamma'"):
        train("ppo", {"algo.name": A2C, "algo.gama": 1})


class Idle(Algorithm):
    pass


@pytest.mark.parametrize(("given", "message"), [(Idle, "needs a method update"), (Toy, "subclass")])
def test_what_is_no_algorithm_is_named(given, message):
    with pytest.raises(UsageError, match=message):
        train("ppo", {"algo.name": given, "env.name": Toy, "device": "cpu"})
