"""PettingZoo's own envs, and how agents are grouped."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchrl_ext import UsageError, make_env, wrap_env
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.envs.multi_agent.grouping import group_agents
from torchrl_ext.envs.multi_agent.roster import IS_ACTING, roster_of
from torchrl_ext.training.env_check.checks import check_env
from torchrl_ext.training.env_check.findings import Level
from torchrl_ext.training.random_actions import random_policy

SMALL, LARGE = spaces.Discrete(2), spaces.Discrete(3)


@pytest.mark.parametrize(
    ("agents", "expected"),
    [
        ({"red_0": 1, "blue_0": 1, "red_1": 1}, {"red": ["red_0", "red_1"], "blue": ["blue_0"]}),
        ({"white": 1, "black": 1}, {"agents": ["white", "black"]}),
        ({"0": 1, "1": 1, "2": 2}, {"0": ["0", "1"], "2": ["2"]}),
        ({"car1": 1, "car2": 2}, {"car1": ["car1"], "car2": ["car2"]}),
        ({"done_0": 1, "../x-1": 1}, {"group_done": ["done_0"], "agents": ["../x-1"]}),
        ({"a b_0": 1, "A/b_0": 1}, {"a_b": ["a b_0"], "group_A_b": ["A/b_0"]}),
    ],
)
def test_agents_are_grouped_by_name_and_spaces(agents, expected):
    assert group_agents(agents, {}) == expected


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"x": ["a", "bb"]}, "names 'bb', which is no agent"),
        ({"x": ["a"]}, "names 'b' 0 times"),
        ({"x": ["a", "b"]}, "different spaces"),
        ({"x/y": ["a"], "z": ["b"]}, "cannot be called 'x/y'"),
    ],
)
def test_wrong_groups_are_refused(given, words):
    with pytest.raises(UsageError, match=words):
        group_agents({"a": SMALL, "b": LARGE}, given)


def test_a_batch_has_what_the_env_itself_gives():
    from mpe2 import simple_tag_v4

    inner, twin = simple_tag_v4.parallel_env(max_cycles=6), simple_tag_v4.parallel_env(max_cycles=6)
    env = wrap_env(inner)
    env.seed_each([7])
    batch, roster = env.rollout(10, random_policy(env, ModelConfig())), roster_of(env)
    assert batch.shape == (1, 6) and batch["next", "truncated"][0, -1]
    twin.reset(seed=7)
    for step in batch[0]:
        chosen = torch.cat([step["action", name, "0"] for name in roster.groups]).tolist()
        seen, rewards, *_ = twin.step(dict(zip(roster.agents, chosen, strict=True)))
        assert roster.rewards(step["next"]).tolist() == pytest.approx(list(rewards.values()))
        for name, group in roster.groups.items():
            expected = np.stack([seen[agent] for agent in group.agents])
            np.testing.assert_array_equal(
                step["next", name, "observation", "observation"], expected
            )


def test_one_player_moves_at_each_step_of_a_board_game():
    env = make_env("pettingzoo:classic.connect_four_v3", 3, seed=0)
    batch = env.rollout(60, random_policy(env, ModelConfig()), break_when_any_done=False)
    roster, ended = roster_of(env), batch["next", "done"][..., 0]
    assert (batch["player", IS_ACTING].sum(-1) == 1).all() and ended.sum() >= 3
    rewards = roster.rewards(batch["next"])
    assert not rewards[~ended].any() and not rewards.sum(-1).any()  # An illegal move would cost 1.
    assert (rewards[ended] * batch["player", IS_ACTING][ended]).sum(-1).tolist().count(1) >= 3


@pytest.mark.slow
def test_the_env_check_knows_that_only_the_player_to_move_has_options():
    keys = {"env.name": "pettingzoo:classic.tictactoe_v3", "env.num_envs": 2, "device": "cpu"}
    levels = [finding.level for finding in check_env(load_config("ppo", keys.items()))]
    assert Level.OK in levels and Level.FAILED not in levels


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pettingzoo:classic.tictactoe_v9", "cannot be imported"),
        ("pettingzoo:mpe2", "neither parallel_env nor env"),
        ("pettingzoo:game.py", "py:FILE_OR_MODULE:NAME"),
        ("vmas:navigaton", "Did you mean 'navigation'"),
    ],
)
def test_a_wrong_name_is_refused(name, words):
    with pytest.raises(UsageError, match=words):
        make_env(name)


def test_a_wrong_argument_is_refused():
    with pytest.raises(UsageError, match="does not take {'n': 2}"):
        make_env("pettingzoo:mpe2.simple_spread_v4", n=2)
