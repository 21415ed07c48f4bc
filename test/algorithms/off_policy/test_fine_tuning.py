"""What a run with `init_from` takes from its source, and which keys win over that."""

from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from support.runs import rows, run, saved_buffers, toy

from torchrl_ext import load_policy
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.deployment.trained_run import TrainedRun

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext", "ignore:.*will make no update")
CHOOSING = toy(act=spaces.Discrete(7))
TUNED = {"init_from": "source", "run_dir": "tuned"}


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(name, folder="tuned"):
    return [float(row[name]) for row in rows(folder)]


def saved_epsilon(folder):
    trained = TrainedRun(Path(folder))
    algo = trained.config.algo
    return ALGORITHMS[algo.name].saved_epsilon(algo, trained.state["algorithm"])


@pytest.mark.parametrize(
    ("algo", "quiet"), [("td3", {"algo.exploration_noise": 0}), ("dqn", {"algo.epsilon_end": 0})]
)
def test_the_loaded_policy_acts_while_updates_wait_also_after_a_resume(algo, quiet):
    env = CHOOSING if algo == "dqn" else toy()
    run(env, {"run_dir": "source"}, algo)
    for frames in (32, 64):
        run(env, {**TUNED, **quiet, "algo.random_frames": 64, "total_frames": frames + 1}, algo)
    assert column("updates") == [0, 0, 0, 2, 2]
    (held,) = saved_buffers("tuned")
    expected = load_policy("source")(held["now.observation"][:64])
    torch.testing.assert_close(held["sample"][:64].flatten(), expected.flatten())


def test_sac_draws_from_the_loaded_policy():
    env = toy(pay=lambda env, action: float(action[0]))
    eager = {"algo.lr": 0.03, "algo.updates_per_frame": 2, "algo.alpha_init": 1e-3}
    run(env, {"run_dir": "source", **eager}, "sac")
    run(env, {**TUNED, "algo.random_frames": 1000}, "sac")
    assert saved_buffers("tuned")[0]["sample"].mean() > 0.6


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [0.2, 0.2, 0.2]),
        ({"algo.epsilon_frames": 128}, [0.6, 0.5, 0.4]),
        ({"algo.epsilon_frames": 32}, [0.6, 0.2, 0.2]),
    ],
    ids=["none", "the source's", "another"],
)
def test_epsilon_follows_the_schedule_that_is_given(given, expected):
    common = {"algo.epsilon_end": 0.2}
    run(CHOOSING, {"run_dir": "source", "algo.epsilon_frames": 128, **common}, "dqn")
    for frames in (16, 48):
        run(CHOOSING, {**TUNED, **common, **given, "total_frames": frames}, "dqn")
    assert column("epsilon") == pytest.approx(expected)
    assert saved_epsilon("source") == pytest.approx(0.7)
    assert saved_epsilon("tuned") == pytest.approx(expected[-1])


@pytest.mark.parametrize(("algo", "expected"), [("dqn", 1), ("sac", 0), ("td3", 0)])
def test_the_epsilon_of_a_checkpoint_from_the_warm_up(algo, expected):
    run(CHOOSING if algo == "dqn" else toy(), {"run_dir": "run", "algo.random_frames": 99}, algo)
    assert saved_epsilon("run") == expected


@pytest.mark.parametrize(("given", "expected"), [({}, 0.25), ({"algo.alpha_init": 1.0}, 1.0)])
def test_the_weight_of_the_entropy_is_the_sources_unless_it_is_given(given, expected):
    run(toy(), {"run_dir": "source", "algo.alpha_init": 0.25}, "sac")
    run(toy(), TUNED | given, "sac")
    assert column("alpha")[0] == pytest.approx(expected, rel=0.01)
