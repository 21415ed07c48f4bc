"""`torchrl-ext eval --record`."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support.demonstrations import Masked, clone, nested, normalised, record
from support.runs import Toy, rows, run

from torchrl_ext import load_policy


def test_the_log_holds_the_very_episodes_that_were_evaluated(capsys):
    summary = run("gym:CartPole-v1", {"eval.max_steps": 500, "eval.episodes": 5})
    assert record(summary, "log.npz") == 0
    log = np.load("log.npz")
    assert f"5 episodes, {len(log['actions'])} steps" in capsys.readouterr().out
    assert log["rewards"].sum() / 5 == pytest.approx(summary["eval_return"])
    assert log["terminals"].sum() == 5 and log["terminals"][-1] and not log["timeouts"].any()
    assert (load_policy(summary["run_dir"])(log["observations"]) == log["actions"]).all()
    env = gymnasium.make("CartPole-v1").unwrapped
    names = "observations", "actions", "next_observations", "terminals"
    for seen, action, after, has_ended in zip(*(log[name] for name in names), strict=True):
        env.reset()
        env.state = seen
        expected, _, terminated, *_ = env.step(action)
        assert terminated == has_ended and np.allclose(after, expected, atol=1e-5)


def test_it_is_in_the_envs_own_units_beneath_statistics():
    assert record(run(normalised), "log.npz") == 0
    log = np.load("log.npz")
    assert log["timeouts"].tolist() == ([False] * 5 + [True]) * 2
    cos, sin, speed = log["observations"].T
    np.testing.assert_allclose(cos**2 + sin**2, 1, atol=1e-4)
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * log["actions"][:, 0] ** 2
    np.testing.assert_allclose(log["rewards"], -cost, atol=1e-3)


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("env", [nested, Masked])
def test_dicts_images_starts_and_masks_come_back_through_bc(env):
    assert record(run(env), "log.npz") == 0
    log = np.load("log.npz")
    if env is nested:
        assert {*log["observations.a.0"]} <= {5, 6, 7} and {*log["actions.gear"]} <= {-1, 0, 1}
        assert log["next_observations.image"].dtype == np.uint8
    else:
        assert log["action_masks"][:4].argmin(1).tolist() == [0, 1, 2, 0]
    losses = [float(row["imitation_loss"]) for row in rows(clone(env, {"algo.lr": 0.03}))]
    assert losses[-1] < losses[0] / 2


class Uneven(Toy):
    def step(self, action):
        *outcome, _, _, info = super().step(action)
        return *outcome, self.t == (3 if self.total <= 3 else 30), False, info


def test_only_whole_episodes_are_written_and_nothing_is_replaced(capsys):
    summary = run(Uneven)
    assert record(summary, "log.npz", "eval.max_steps=2") == 2
    assert "no episodes were whole" in capsys.readouterr().err and not Path("log.npz").exists()
    assert record(summary, "log.npz", "eval.episodes=4") == 0
    assert np.load("log.npz")["terminals"].tolist() == [False, False, True] * 2
    before = Path("log.npz").read_bytes()
    for target, message in {"log.npz": "exists already", "a/b.npz": "no folder"}.items():
        assert record(summary, target) == 2
        assert message in capsys.readouterr().err
    assert Path("log.npz").read_bytes() == before


class WithoutFinal(Toy):
    def step(self, action):
        seen, reward, has_ended, _, info = super().step(action)
        return seen * np.nan if has_ended else seen, reward, False, has_ended, info


def test_an_episode_whose_final_observation_is_unknown_ends_a_step_earlier():
    assert record(run(WithoutFinal), "log.npz") == 0
    log = np.load("log.npz")
    assert log["timeouts"].tolist() == [False, False, False, True] * 2
    assert np.isfinite(log["next_observations"]).all()
