"""A student learns from any teacher, and is then a run like any other."""

import math
import shutil

import pytest
import torch
from gymnasium import spaces
from support.deployment import assert_deployed_as_trained
from support.methods import Hidden
from support.runs import Toy, box, run, toy
from torch import nn

from torchrl_ext import UsageError, load_policy, train, wrap_env
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.modules.heads import make_head

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_loss_on_numbers_and_choices():
    acted = spaces.Dict(aim=spaces.Box(0, 8, (1,)), fire=spaces.Discrete(2, start=5))

    head = make_head(wrap_env(Toy(act=acted)), ModelConfig())
    label = head.sample_of(
        {("action", "aim"): torch.tensor([[6.0]]), ("action", "fire"): torch.tensor([1])}
    )
    assert label.tolist() == [[0.5, 1]]
    loss = head.distance(torch.tensor([[-0.5, math.log(3), 0]]), label)
    assert loss.item() == pytest.approx(1 + math.log(4))


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "sac", "dqn"])
def test_a_student_does_what_its_teacher_does(algo):
    env = toy(act=spaces.Discrete(3) if algo == "dqn" else spaces.Box(2, 6, (2,)))
    run(env, {"run_dir": "teacher", "algo.lr": 1e-6 if algo == "dqn" else 0.05}, algo)
    settings = {"algo.teacher": "teacher", "total_frames": 1600, "model.hidden": [32]}
    settings |= {"rollout_steps": 16, "algo.epochs": 4}
    student = run(env, {**settings, "algo.lr": 0.02}, "distill")
    seen = torch.rand(200, 3) * 2 - 1
    taught, learnt = (load_policy(path)(seen).float() for path in ("teacher", student["run_dir"]))
    assert taught.std(0).min() > 0.05 and (taught - learnt).abs().mean() < taught.std(0).mean() / 3
    assert_deployed_as_trained(student)


@pytest.mark.slow
@pytest.mark.curves
def test_a_small_student_balances_the_pole_and_ppo_goes_on_from_it():
    train("ppo/cartpole", {"run_dir": "teacher"})
    student = train("distill", {"algo.teacher": "teacher", "model.hidden": [16]})
    assert student["eval_return"] >= 450 and student["frames"] < 51_000
    more = {"init_from": student["run_dir"], "model.hidden": [16], "total_frames": 10_000}
    assert train("ppo", more)["eval_return"] >= 450


@pytest.mark.slow
def test_on_other_observations_a_student_with_memory_beats_one_without():
    small = {"total_frames": 1536, "eval.episodes": 100, "fuse": False, "rollout_steps": 16}
    seeing = {"env.name": Hidden, "model.actor_keys": ["secret"], "run_dir": "teacher"}
    assert train("ppo/cartpole", {**small, **seeing})["eval_return"] == 1
    blind = {**small, "algo.teacher": "teacher", "model.actor_keys": ["policy"]}
    forgetful, recurrent = (
        train("distill", {**blind, "model.recurrent": cell}) for cell in (None, "gru")
    )
    assert forgetful["eval_return"] < 0.7 and recurrent["eval_return"] == 1


def test_a_student_takes_its_teachers_env_and_resumes_without_it():
    limits = {"env.kwargs.max_episode_steps": 4, "model.action_range": 0.5}
    run("torch:Pendulum", {"run_dir": "teacher", **limits})
    settings = {"algo.teacher": "teacher", "run_dir": "run", "fuse": False, "eval.episodes": 1}
    train("distill", {**settings, "total_frames": 512})
    shutil.rmtree("teacher")
    assert train("distill", {**settings, "total_frames": 1024})["eval_length"] == 4
    assert load_policy("run")(torch.randn(200, 3), sample=True).abs().max() == 0.5


def linear(role, shapes, outputs):
    return nn.Linear(3, outputs)


def test_a_strangers_student_is_not_trusted_to_name_its_teachers_code(monkeypatch):
    run(Toy, {"run_dir": "teacher", "model.factory": linear})
    settings = {"algo.teacher": "teacher", "run_dir": "run"}
    run(Toy, settings, "distill")
    shutil.rmtree("teacher")
    assert run(Toy, {**settings, "total_frames": 64}, "distill")["frames"] == 64
    monkeypatch.setenv("XDG_STATE_HOME", "another home")
    with pytest.raises(UsageError, match="would import code: model.factory"):
        run(Toy, {**settings, "total_frames": 80}, "distill")


def test_a_teacher_that_does_not_fit_is_named():
    run(Toy, {"run_dir": "teacher"})
    with pytest.raises(UsageError, match=r"teacher does not fit.*\[3\] there and .*\[4\] here"):
        run(toy(obs=box(4)), {"algo.teacher": "teacher"}, "distill")
