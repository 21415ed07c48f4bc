"""What each agent learns from, against numbers worked out on paper."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.games import Nim, Relay, Turns
from support.runs import rows, run, settings_for
from tensordict import TensorDict

from torchrl_ext.algorithms.multi_agent.transitions import fitted
from torchrl_ext.config.loading import load_config
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")

# The agent's number, the step of its action, the step at which it ends, the reward, terminated.
OF_RELAY = {
    "a": [
        (0, 0, 1, 1, 0),
        (0, 1, 2, 3, 1),
        *((1, t, t + 1, r, 0) for t, r in enumerate([2, 4, 5, 7])),
    ],
    "b": [(2, 2, 3, 6, 0), (2, 3, 4, 8, 1)],
}
OF_TURNS = {"a": [(0, 0, 3, 2 + 8, 0), (0, 3, 4, 16, 1), (1, 1, 2, 4, 0), (1, 2, 4, 32, 0)]}


def learner_after(iterations, env, algo, more):
    keys = settings_for(algo, {"env.name": env, "env.num_envs": 1, "total_frames": 10**6, **more})
    learner = Learner(load_config(algo, keys.items()), Ranks(CPU))
    for _ in range(iterations):
        learner.iterate(StopRequest())
    return learner


def replayed(env, total, steps, more=()):
    keys = {"rollout_steps": steps, "algo.random_frames": 10**5, **dict(more)}
    buffers = learner_after(total // steps, env, "dqn", keys).algorithm.replay_buffers()
    return {name: buffer.frames() for name, buffer in buffers.items()}


def listed(frames):
    now, after = frames["now.observation"], frames["next.observation"]
    columns = now[:, 1], now[:, 0], after[:, 0], frames["reward"][:, 0], frames["terminated"][:, 0]
    assert torch.equal(now[:, 1], after[:, 1])
    return sorted(map(tuple, torch.stack([x.float() for x in columns], 1).tolist()))


@pytest.mark.parametrize("steps", [1, 2, 3, 12])
@pytest.mark.parametrize(("env", "expected"), [(Relay, OF_RELAY), (Turns, OF_TURNS)])
def test_each_action_is_replayed_once_with_all_that_it_earned(env, expected, steps):
    found = {name: listed(frames) for name, frames in replayed(env, 12, steps).items()}
    assert found == {name: sorted(3 * each) for name, each in expected.items()}


def test_an_agent_that_is_dropped_has_terminated_and_may_come_back():
    script = [
        ({"a_0": 1}, {"a_0": "dropped"}),
        ({"a_1": 2}, {"a_0": "joins"}),
        ({"a_0": 4}, {"a_0": "truncated", "a_1": "dropped"}),
    ]
    frames = replayed(partial(Relay, script), 3, 3)["a"]
    assert frames["now.observation"].tolist() == [[0, 0], [2, 0], [0, 1], [1, 1], [2, 1]]
    assert frames["reward"].flatten().tolist() == [1, 4, 0, 2, 0]
    assert frames["terminated"].flatten().tolist() == [1, 0, 0, 0, 1]


@pytest.mark.parametrize("limit", [{}, {"env.kwargs.max_episode_steps": 3}])
def test_a_reward_after_an_agent_has_left_counts_for_its_last_action(limit):
    script = [
        ({"a_0": 1, "a_1": 0}, {"a_0": "terminated"}),
        ({"a_0": 2, "a_1": 0}, {}),
        ({"a_0": 4, "a_1": 8}, {} if limit else {"a_1": "truncated"}),
    ]
    found = listed(replayed(partial(Relay, script), 9, 1, limit)["a"])
    # The first episode shows that the env pays so.
    assert found[:3] == [(0, 0, 1, 1, 1), (0, 0, 1, 7, 1), (0, 0, 1, 7, 1)]
    assert sum(each[3] for each in found[3:]) == 3 * 8


def test_schedules_count_frames_also_while_a_group_is_absent():
    keys = {"rollout_steps": 1, "algo.random_frames": 0, "algo.updates_per_frame": 1}
    table = rows(run(Relay, keys | {"algo.epsilon_frames": 48, "env.num_envs": 1}, "dqn"))
    assert float(table[-1]["epsilon/b"]) == float(table[-1]["epsilon/a"]) == pytest.approx(0.05)
    assert sum(int(row["updates"]) for row in table) == 48 + 46  # b joins after two steps.


def test_an_env_whose_two_accounts_of_rewards_differ_is_named():
    class Twice(Turns):
        def _accumulate_rewards(self):
            super()._accumulate_rewards(), super()._accumulate_rewards()

    with pytest.warns(UserWarning, match="is not the sum of its `rewards`"):
        replayed(Twice, 4, 4)


def test_a_time_limit_gives_the_waiting_agent_its_rewards_and_a_last_observation():
    frames = replayed(Turns, 2, 2, {"env.kwargs.max_episode_steps": 2})["a"]
    assert listed(frames) == [(0, 0, 2, 2, 0), (1, 1, 2, 4, 0)]


def test_a_sum_of_several_steps_stays_with_its_agent():
    frames = replayed(Turns, 12, 4, {"algo.n_step": 3, "algo.gamma": 0.5})["a"]
    expected = {(0, 0, 4, 10 + 8, 1), (0, 3, 4, 16, 1), (1, 1, 4, 4 + 16, 0), (1, 2, 4, 32, 0)}
    assert set(listed(frames)) == expected


@st.composite
def scripts(draw):
    alive, script = ["a_0", "a_1", "a_2"], []
    while alive:
        first = len(script) < 3  # So that each is among the possible agents.
        mover = alive[len(script)] if first else draw(st.sampled_from(alive))
        rewards = {agent: draw(st.integers(-3, 3)) for agent in alive}
        kinds = [None] * (1 if first else 3 * (len(script) < 9)) + ["terminated", "truncated"] * (
            not first
        )
        ends = {agent: kind for agent in alive if (kind := draw(st.sampled_from(kinds)))}
        script.append((mover, rewards, ends))
        alive = [agent for agent in alive if agent not in ends]
    return script


@settings(max_examples=25)
@given(scripts(), st.integers(1, 5))
def test_any_order_of_turns_gives_what_a_plain_loop_does(script, steps):
    expected = []
    for start, (agent, *_) in enumerate(script):
        earned = 0
        for end, (_, rewards, ends) in enumerate(script[start:], start + 1):
            earned += rewards[agent]
            if agent in ends or script[end][0] == agent:
                break
        expected.append((int(agent[-1]), start, end, earned, ends.get(agent) == "terminated"))
    frames = replayed(partial(Turns, script), steps * len(script), steps)["a"]
    assert listed(frames) == sorted(steps * expected)


@pytest.mark.parametrize("steps", [4, 8])
def test_ppos_targets_are_discounted_by_the_agents_own_moves(steps):
    keys = {"rollout_steps": steps, "algo.gamma": 0.5, "algo.gae_lambda": 1, "algo.lr": 1e-30}
    keys |= {"algo.normalize_rewards": False, "model.normalize_observations": False}
    learner = learner_after(0, Turns, "ppo", keys)
    member = learner.algorithm._members["a"]
    last = member.agent.critic.body[-1]
    last.weight.data.zero_(), last.bias.data.fill_(100)
    offset = learner.iterate(StopRequest())[0]["value_offset"]
    value, data = 100 + offset, member._minibatches.data  # Every state has this value.
    seen = map(tuple, data["observation", "observation"].tolist())
    # Where a row of the batch ends between two moves, the first takes the value for the rest.
    allowed = {(0, 0): [10 + 16 / 2, 10 + value / 2], (3, 0): [16], (2, 1): [32 + value / 2]}
    allowed[1, 1] = [4 + (32 + value / 2) / 2, 4 + value / 2]
    targets = (data["target"] + offset).tolist()
    for key, target in zip(seen, targets, strict=True):
        assert any(target == pytest.approx(each, abs=1e-3) for each in allowed[key])
    assert len(targets) == steps and sum(targets) / steps == pytest.approx(value)


def test_a_reward_that_every_step_gets_gives_no_step_an_advantage():
    script = [({"a_0": -3, "a_1": -3}, {})] * 6
    keys = {"env.kwargs.max_episode_steps": 5, "algo.normalize_rewards": False, "algo.lr": 1e-30}
    keys |= {"algo.normalize_advantages": False, "algo.gamma": 0.9}
    learner = learner_after(0, partial(Relay, script), "ppo", keys)
    member = learner.algorithm._members["a"]
    member.agent.critic.body[-1].weight.data.zero_()
    assert learner.iterate(StopRequest())[0]["value_offset/a"] == pytest.approx(-30, abs=1e-3)
    assert member._minibatches.data["advantage"].abs().max() < 1e-4


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 6))
def test_fitting_takes_all_transitions_about_equally_often_and_joins_no_two_agents(
    count, height, width
):
    after = {"done": torch.zeros(1, count, dtype=torch.bool)}
    given = TensorDict({"n": torch.arange(count)[None], "next": after}, [1, count])
    batch = fitted(given, (height, width))
    times = batch["n"].flatten().bincount(minlength=count)
    assert batch.shape == (height, width) and times.max() - times.min() <= 1
    goes_on = ~batch["next", "done"]
    assert not goes_on[:, -1].any() and (batch["n"].diff() == 1)[goes_on[:, :-1]].all()


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("env", "more"), [(Relay, {}), (Turns, {}), (Nim, {"env.self_play": True, "env.num_envs": 4})]
)
def test_a_recurrent_update_sees_the_hidden_states_that_acted(env, more, fuse):
    keys = {"model.recurrent": "gru", "model.normalize_observations": False, "rollout_steps": 3}
    keys |= {"algo.lr": 1e-30, "model.init": "uniform", "total_frames": 60, "fuse": fuse}
    table = rows(run(env, keys | more))
    found = [float(x) for row in table for name, x in row.items() if name.startswith("kl") and x]
    assert len(found) >= 5 and max(map(abs, found)) < 1e-6


def test_the_pools_moves_are_not_learnt_from():
    keys = {"env.num_envs": 4, "env.self_play": True}
    frames = replayed(Turns, 4, 4, keys)["a"]
    assert listed(frames) == sorted(3 * OF_TURNS["a"])  # Each side learns in three envs of four.


@pytest.mark.parametrize(
    ("wanted", "name", "values"),
    [
        (True, "critic.state", [[100], [101], [100], [101], [102], [103]]),
        ("observations", "critic.b.observation", [[0, 0]] * 4 + [[2, 2], [3, 2]]),
    ],
)
def test_the_critic_sees_the_global_state_and_the_actor_does_not(wanted, name, values):
    keys = {"rollout_steps": 4, "algo.random_frames": 99, "env.global_state": wanted}
    algorithm = learner_after(1, Relay, "sac", keys | {"env.agent_id": True}).algorithm
    frames = algorithm.replay_buffers()["a"].frames()
    assert frames[f"now.{name}"].tolist() == values
    assert frames["now.agent_id"].tolist() == [0, 0, 1, 1, 1, 1]
    inputs = algorithm.agent.agents["a"].observations.inputs
    assert inputs.actor == ["observation", "agent_id"] and name in inputs.critic
