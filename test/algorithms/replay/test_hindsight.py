"""Relabelled copies, against those worked out on paper."""

from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from hypothesis import given
from hypothesis import strategies as st
from support.reaching import GOALS, Arriving, Point, Walk, buffer_for, filled, table
from support.runs import held, run, until_return

from torchrl_ext import UsageError, compile_env, make_env, wrap_env
from torchrl_ext.algorithms.replay.frames import zero_frame
from torchrl_ext.algorithms.replay.goal_rewards import GoalRewards
from torchrl_ext.algorithms.replay.hindsight import Hindsight
from torchrl_ext.algorithms.replay.n_step import STEPS
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.replay import ReplayConfig

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
MANY = {"hindsight": True, "hindsight_goals": 64}
WALK = "py:support.reaching:Walk"
# Place, next place, goal and reward. The real frames come first.
WALKED = [(0, 1, 9, -1), (1, 2, 9, -1), (2, 3, 9, -1), (0, 1, 1, 0), (0, 1, 2, -1), (0, 1, 3, -1)]
WALKED += [(1, 2, 2, 0), (1, 2, 3, -1), (2, 3, 3, 0)]


class Crashing(Walk):
    """Its second step ends it, at a cost. Its method answers only after a reset."""

    def reset(self, **options):
        self.is_ready = True
        return super().reset(**options)

    def step(self, action):
        seen, reward, _, cut, info = super().step(action)
        return seen, reward - 5 * (self.place == 2), self.place == 2, cut, info

    def compute_reward(self, *arguments):
        return self.is_ready * super().compute_reward(*arguments)


def test_the_penalty_of_a_crash_holds_for_every_goal():
    with pytest.warns(UserWarning, match="as a fall does"):
        buffer = filled(wrap_env(Crashing()), 2, **MANY)
    real = {(0, 1, 9, -1), (1, 2, 9, -6)}
    assert set(table(held(buffer), "reward")) == real | {(0, 1, 1, 0), (0, 1, 2, -1), (1, 2, 2, -5)}


class Surprising(Walk):
    total = 0

    def step(self, action):
        self.total += 1
        seen, reward, *rest = super().step(action)
        return seen, reward + (self.total == 20), *rest


def test_a_late_reward_that_differs_costs_no_frames(tmp_path):
    with pytest.raises(UsageError, match="cannot relabel"):
        run(Surprising, {"algo.hindsight": True, "run_dir": tmp_path}, "sac")
    assert [path.stem for path in (tmp_path / "checkpoints").iterdir()] == ["000000000032"]


def test_each_goal_of_the_future_is_as_likely_and_episodes_span_batches():
    buffer = filled(wrap_env([Walk() for _ in range(5)]), 2, 2, **MANY)
    counts = Counter(table(held(buffer), "reward"))
    assert [counts[row] for row in WALKED[:3]] == [10, 5, 5]  # The second episodes have begun.
    shares = [counts[row] / (5 * 64) for row in WALKED[3:]]
    assert shares == pytest.approx([1 / 3, 1 / 3, 1 / 3, 1 / 2, 1 / 2, 1], abs=0.08)
    assert buffer.count == 20 + 15 * 64 and counts.keys() == set(WALKED)
    assert torch.equal(*(buffer.frames()[f"{when}.desired_goal"] for when in ("now", "next")))


@pytest.mark.parametrize(
    "make",
    [
        partial(make_env, WALK, 2, num_workers=2),
        partial(compile_env, WALK, 2),
        lambda: wrap_env(gymnasium.vector.SyncVectorEnv([Walk] * 2)),
        lambda: wrap_env(gymnasium.vector.AsyncVectorEnv([Walk] * 2, context="fork")),
    ],
    ids=["workers", "compiled", "sync", "async"],
)
def test_the_reward_is_found_wherever_the_env_lies(make):
    assert set(table(filled(make(), 3, **MANY).frames(), "reward")) == set(WALKED)


def test_sums_stop_where_the_new_goal_ends_the_episode():
    buffer = filled(wrap_env(Arriving(5, goal=3.0)), 3, n_step=2, gamma=0.5, **MANY)
    assert set(table(buffer.frames(), "reward", STEPS, "terminated", "done")) == {
        (0, 1, 1, 0, 1, True, True),
        (0, 2, 2, -1, 2, True, True),
        (0, 2, 3, -1.5, 2, False, False),
        (1, 2, 2, 0, 1, True, True),
        (1, 3, 3, -1, 2, True, True),
        (2, 3, 3, 0, 1, True, True),
    }


def test_the_real_goal_ends_no_copy_but_a_fall_does():
    class Passing(Arriving):  # It cannot tell place 1 from 2, and so passes its goal of 1.
        def compute_terminated(self, achieved, desired, info):
            return achieved[0] == desired[0] == 2

    class Falling(Walk):
        def ends(self):
            return self.place == 2

    def ends(env):
        frames = filled(wrap_env(env), 2, n_step=2, **MANY).frames()
        return {row[1:] for row in table(frames, "terminated", "done") if row[0] == 0}

    assert ends(Passing(5, goal=2.0)) == {(2, 2, True, True), (2, 1, False, True)}
    with pytest.warns(UserWarning, match="If success ends episodes, add compute_terminated"):
        assert ends(Falling()) == {(2, goal, True, True) for goal in (9, 1, 2)}


@given(
    st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=14),
    st.integers(1, 5),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_every_step_is_copied_once_with_goals_of_its_own_episode(flags, batch, horizon, n_step):
    """Each place is visited once, so a copy tells where it and its goal come from."""
    env, config = wrap_env(Walk()), {"hindsight_steps": horizon, "n_step": n_step, "gamma": 0.5}
    agent, done = buffer_for(env)[1], torch.tensor(flags).T.unsqueeze(2)
    frame, places = zero_frame(agent), torch.arange(2.0 * len(flags)).view_as(done)
    hindsight = Hindsight(frame, 2, ReplayConfig(**config), GoalRewards(agent, env))
    steps = {name: value.expand_as(done) for name, value in frame.items()}
    steps |= {"now.achieved_goal": places - 1, "next.achieved_goal": places, "done": done}
    steps |= {name: torch.full_like(places, -1) for name in ("reward", "next.desired_goal")}
    copied = Counter()
    for start in range(0, len(flags), batch):
        copies = hindsight({k: v[:, start : start + batch].flatten(0, 1) for k, v in steps.items()})
        for before, after, goal, reward in table(copies, "reward") if copies else ():
            first = int(before + 1)
            end = next((i for i in range(first, done.numel()) if done.flatten()[i]), 99)
            assert first <= goal <= min(end, first + horizon - 1)
            assert after == min(end, first + n_step - 1)
            assert first // len(flags) == goal // len(flags) == after // len(flags)
            summed = range(first, int(after) + 1)
            assert reward == -sum(0.5 ** (i - first) for i in summed if i != goal)
            copied[first] += 1
    has_ended = done.flip(1).cummax(1).values.flip(1)
    is_old = places % len(flags) + max(horizon, n_step) <= len(flags)
    assert copied == dict.fromkeys(places[has_ended | is_old].tolist(), 4)


class Informed(Walk):
    def compute_reward(self, achieved, desired, info):
        return info["cost"]


class Endless(Walk):
    def compute_terminated(self, achieved, desired, info):
        return achieved == desired


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gymnasium.make("Pendulum-v1"), r"needs the observations achieved_goal.*observation \[3\]"),
        (type("Bare", (Walk,), {"compute_reward": property()})(), "finds none"),
        (Informed(), r"with an empty info.*KeyError\('cost'\)"),
        (wrappers.TransformReward(Walk(), lambda x: x / 2), "reward -0.5, and compute_r.* -1 "),
        (Endless(goal=2.0), "went on where compute_terminated says that it ends"),
    ],
)
def test_an_env_that_cannot_be_relabelled_is_refused(env, message):
    with pytest.raises(UsageError, match=message):
        filled(wrap_env(env), 3, hindsight=True)


def test_a_wrapper_that_scales_rewards_can_say_so():
    class Halved(gymnasium.RewardWrapper):
        def reward(self, reward):
            return reward / 2

        def compute_reward(self, *arguments):
            return self.env.compute_reward(*arguments) / 2

    found = set(table(filled(wrap_env(Halved(Walk())), 3, **MANY).frames(), "reward"))
    assert found == {(*row[:3], row[3] / 2) for row in WALKED}


def test_neither_rounding_at_a_threshold_nor_a_new_goal_is_refused():
    class Near(Walk):
        def step(self, action):
            _, _, *rest = super().step(action)
            reward = self.compute_reward(np.array([self.place]), np.array([self.goal]), {})
            self.goal += 5 * (self.place == 2)
            return self.observe(), reward, *rest

        def compute_reward(self, achieved, desired, info):
            return (np.abs(achieved - desired) < 1).all(-1) - 1.0

    frames = held(filled(wrap_env(Near(goal=2 - 1e-9)), 3, hindsight=True))
    assert table(frames, "reward")[:3] == [(0, 1, 2, 0), (1, 2, 2, 0), (2, 3, 7, -1)]


def test_discrete_goals_reach_the_env_as_it_gave_them():
    class Counting(Walk):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Dict({x: spaces.Discrete(15, start=-5) for x in GOALS})

        def observe(self):
            return {"achieved_goal": int(self.place), "desired_goal": 9}

        def compute_reward(self, achieved, desired, info):
            return [-1, 0][range(10)[achieved] == range(10)[desired]]

    found = set(table(filled(wrap_env(Counting()), 3, **MANY).frames(), "reward"))
    assert found == {(now + 5, after + 5, goal + 5, reward) for now, after, goal, reward in WALKED}


def test_the_statistics_of_a_fixed_goal_cover_those_of_the_copies():
    model = ModelConfig(hidden=[4], normalize_observations=True)
    buffer = filled(wrap_env(Walk()), 3, model=model, hindsight=True)
    normalizer = buffer._agent.observations.normalizers["desired_goal"]
    assert (normalizer.mean.item(), normalizer.scale.item()) == pytest.approx((2, 1.5**0.5))


def test_it_learns_to_reach_goals(tmp_path):
    """An untrained policy gets about -9.9."""
    algo = {"hindsight": True, "lr": 3e-3, "gamma": 0.9, "batch_size": 128, "random_frames": 500}
    algo |= {"updates_per_frame": 1, "buffer_frames": 50_000, "alpha_init": 0.1}
    settings = {f"algo.{name}": value for name, value in algo.items()} | until_return(-5, 500)
    settings |= {"total_frames": 6000, "model.hidden": [64, 64], "eval.episodes": 50, "fuse": True}
    summary = run(Point, {**settings, "run_dir": tmp_path}, "sac")
    assert summary["eval_return"] >= -5 and summary["update_path"] == "fused"
