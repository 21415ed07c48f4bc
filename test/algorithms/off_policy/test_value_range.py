"""Where the atoms of distributional critics lie, on envs whose returns are known."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support.launch import finish, torchrun
from support.runs import box, learnt, rows, run, settings_for, toy
from torch import nn

from torchrl_ext import UsageError, train
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.off_policy.output_layers import move_atoms_

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
ATOMS = {"algo.atoms": 51, "run_dir": "run"}
QUICK = {
    **{**ATOMS, "algo.lr": 0.005, "algo.tau": 1, "algo.gamma": 0.9, "model.hidden": [128, 128]},
    **{"algo.updates_per_frame": 1, "algo.buffer_frames": 64, "total_frames": 480, "fuse": True},
}
TUNED = {"init_from": "run", "run_dir": "tuned"}


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Endless(gymnasium.Env):
    """Pays `first` for 16 steps, and from then on `later`."""

    observation_space = action_space = box(1)

    def __init__(self, first=1.0, later=None):
        self.rewards, self.steps = (first, first if later is None else later), 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.rewards[self.steps > 16], False, False, {}


def endless(first, later=None):
    return lambda: Endless(first, later)


def ends(folder="run", row=-1):
    return [float(rows(folder)[row][name]) for name in ("lowest_atom", "highest_atom")]


@pytest.mark.parametrize("algo", ["sac", "td3"])
@pytest.mark.parametrize("reward", [-300.0, 5.0])
def test_the_presets_cover_the_returns_of_short_episodes_closely(algo, reward):
    settings = {"env.name": toy(pay=lambda env, action: reward), "env.random_first_lengths": False}
    with pytest.warns(UserWarning, match="algo.value_range is for its own task"):
        train(f"{algo}/many_envs", settings_for(algo, {**settings, "run_dir": "run"}))
    low, high = ends()
    whole = sum(reward * 0.98**step for step in range(5))
    assert low <= min(0, whole) and max(0, whole) <= high and high - low < 3 * abs(whole)


@pytest.mark.parametrize("gamma", [0.0, 1.0])
def test_any_discount_gives_a_finite_range(gamma):
    run(endless(2.0), {**ATOMS, "algo.gamma": gamma}, "td3")
    assert ends()[0] == 0 and 2 <= ends()[1] < 3000


@pytest.mark.slow
@pytest.mark.parametrize(("first", "later"), [(0.0, 1e-3), (0.0, -500.0), (1.0, 20.0), (-1.0, 1.0)])
def test_the_critics_follow_rewards_that_change(first, later):
    run(endless(first, later), QUICK, "td3")
    assert float(rows("run")[-1]["q_value"]) == pytest.approx(10 * later, rel=0.05)
    assert ends()[1] - ends()[0] < 2.5 * abs(10 * later)


@pytest.mark.slow
def test_the_range_takes_in_the_bonus_for_entropy_and_narrows_as_that_fades():
    fading = {"algo.lr": 0.01, "algo.alpha_init": 10, "algo.target_entropy": -20}
    run(endless(0.1), {**QUICK, **fading, "total_frames": 1280}, "sac")
    widest = max(float(row["highest_atom"]) for row in rows("run"))
    assert widest > 10 and 1 <= ends()[1] < widest / 3
    assert -float(rows("run")[-1]["policy_loss"]) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("after", [(-130, 0), (-100, 60), (-400, 300), (-85, -15)])
def test_values_stay_as_the_atoms_move(after):
    before, after = torch.linspace(-100, 0, 51), torch.linspace(*after, 51)
    values = torch.linspace(-70, -30, 9)
    weight = (-((before[:, None] - values) / 8).square())[None]  # A column for each state.
    bias = torch.zeros(1, 51)
    move_atoms_(weight, bias, before, after)
    moved = after @ (weight[0] + bias[0, :, None]).softmax(0)
    torch.testing.assert_close(moved, values, atol=float(after[1] - after[0]) / 4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_a_range_that_moves_resumes_bit_for_bit_in_one_trace(algo, monkeypatch):
    learn, calls = ALGORITHMS[algo].learn, []
    monkeypatch.setattr(ALGORITHMS[algo], "learn", lambda self: calls.append(1) or learn(self))
    settings = {**QUICK, "algo.n_step": 2}

    def until(frames, name, **more):
        calls.clear()
        summary = run(
            "torch:Pendulum", {**settings, "total_frames": frames, "run_dir": name, **more}, algo
        )
        assert summary["update_path"] == "fused"
        return len(calls)

    assert until(320, "whole") == until(320, "fixed", **{"algo.value_range": [-1000, 1000]})
    until(48, "parts"), until(320, "parts")
    assert ends("parts", 2) != ends("parts") == ends("whole")
    torch.testing.assert_close(
        *(learnt(n)[1]["weights"] for n in ("whole", "parts")), rtol=0, atol=0
    )


@pytest.mark.slow
def test_the_range_covers_the_returns_of_all_ranks_alike(tmp_path):
    Path("script.py").write_text(
        "import os\n"
        "from support.runs import run, toy\n"
        "rank = int(os.environ['RANK'])\n"
        "env = toy(pay=lambda env, action: (1.0, -50.0 * (env.total > 16))[rank])\n"
        "def show(iteration):\n"
        "    with open(f'ends{rank}', 'a') as file:\n"
        "        print(iteration.metrics['lowest_atom'], file=file)\n"
        f"run(env, {ATOMS | {'total_frames': 192}}, 'td3', callbacks=[show])\n"
    )
    finish(torchrun(tmp_path, "script.py"))
    assert Path("ends0").read_text() == Path("ends1").read_text()
    assert ends(row=0)[0] == 0 and ends()[0] <= -50 and ends()[1] > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "given"),
    [
        (endless(5.0), [-500, 0]),
        (endless(1.0), [0, 6]),
        (endless(0.0, -1.0), [-4, 4]),
        (toy(pay=lambda env, action: 30.0 * (env.t == 5)), [-10, 10]),
    ],
    ids=["sign", "horizon", "later", "terminal"],
)
def test_a_given_range_that_misses_the_returns_is_named_once(env, given):
    with pytest.warns(UserWarning, match="algo.value_range") as heard:
        run(env, {**QUICK, "algo.value_range": given, "total_frames": 160}, "td3")
    assert sum("value_range" in str(each.message) for each in heard) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("env", "given"), [(endless(1.0), [0, 10]), (toy(), [0, 7])])
def test_a_given_range_that_just_holds_the_returns_is_not(env, given):
    run(env, {**QUICK, "algo.value_range": given}, "td3")
    assert learnt("run")[1]["value_range"]["ends"] == tuple(given)


def test_a_range_without_atoms_is_named():
    with pytest.warns(UserWarning, match="value_range has no effect"):
        run(toy(), {"algo.value_range": [0, 5]}, "sac")


@pytest.mark.slow
@pytest.mark.parametrize("source", [{}, {"algo.value_range": [-5, 20]}], ids=["fitted", "given"])
def test_a_fine_tune_keeps_the_values_of_its_source(source):
    run(endless(1.0), QUICK | source, "td3")
    run(endless(1.0), {**QUICK, **TUNED, "total_frames": 16, "fuse": False}, "td3")
    assert ends("tuned") == list(learnt("run")[1]["value_range"]["ends"])
    assert float(rows("tuned")[0]["q_value"]) == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize(
    "key", [{"algo.value_range": [0, 9]}, {"algo.atoms": 7}, {"algo.atoms": None}]
)
def test_a_fine_tune_refuses_other_atoms(key):
    run(toy(), ATOMS, "sac")
    with pytest.raises(UsageError, match=next(iter(key))):
        run(toy(), ATOMS | TUNED | key, "sac")


def networks(role, shapes, outputs, last=nn.Identity):
    class Joined(nn.Sequential):
        def forward(self, *inputs):
            return super().forward(torch.cat(inputs, 1))

    return Joined(nn.Linear(sum(shape[0] for shape in shapes.values()), outputs), last())


def squashed(role, shapes, outputs):
    return networks(role, shapes, outputs, nn.Tanh)


def test_a_critic_of_the_users_needs_a_last_linear_layer_or_a_given_range():
    with pytest.raises(UsageError, match="nn.Linear.*algo.value_range"):
        run(toy(), {**ATOMS, "model.factory": squashed}, "td3")
    run(endless(0.0, 7.0), {**ATOMS, "model.factory": networks}, "td3")
    assert ends()[1] >= 7
