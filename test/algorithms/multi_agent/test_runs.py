"""Whole runs of several agents, and all that is done with one."""

import json
import shutil
from functools import partial
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from support import launch
from support.games import Nim, Relay, Signs, Turns, Unlike
from support.runs import rows, run, settings_for, toy, until_return

from torchrl_ext import UsageError, load_policy, train
from torchrl_ext.algorithms.multi_agent.self_play import Pool
from torchrl_ext.deployment.export import export_policy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.training.evaluation.saved_runs import evaluate_run

SELF_PLAY = {"env.self_play": True, "env.num_envs": 4}


def saved(summary, overrides=()):
    return TrainedRun(Path(summary["run_dir"]), dict(overrides).items())


@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "dqn", "crossq"])
def test_returns_are_given_by_group_and_frames_are_steps_of_the_env(algo):
    env = partial(Relay, continuous=algo in ("td3", "crossq"))
    rate = {} if algo == "ppo" else {"algo.updates_per_frame": 0.375}
    summary = run(env, {"env.info_keys": ["number"], **rate}, algo)
    last = rows(summary)[-1]
    assert (last["frames"], last["episodes"], last["episode_length"]) == ("48", "4", "4.0")
    expected = {"": (4 + 18 + 14) / 3, "/a": (4 + 18) / 2, "/b": 14}
    for group, value in expected.items():
        assert float(last[f"episode_return{group}"]) == pytest.approx(value)
        assert summary[f"eval_return{group}"] == pytest.approx(value)
    assert float(last["info/number"]) == pytest.approx((0.5 + 1 + 1.5 + 1.5) / 4)
    updates = sum(int(row["updates"]) for row in rows(summary))
    assert updates == 2 * {"ppo": 3 * 4}.get(algo, 48 * 0.375)  # For each of the two groups.
    assert saved(summary).state["policies"].keys() == {"a", "b"}


@pytest.mark.parametrize("algo", ["ppo", "sac", "dqn"])
@pytest.mark.parametrize("masks", ["observation", "info"])
@pytest.mark.parametrize("kind", [Relay, Turns])
def test_no_action_is_taken_that_a_mask_rules_out(kind, masks, algo):
    policy, env = (
        load_policy(run(partial(kind, masks=masks), {}, algo)["run_dir"]),
        kind(masks=masks),
    )
    env.reset()
    for env.t in range(3):
        seen, infos = {"a_0": env.observe("a_0")}, {"a_0": env.info("a_0")}
        assert policy(seen, action_masks=infos, sample=True) == {"a_0": 5 + env.t}
    if masks == "info":
        with pytest.raises(UsageError, match="action_masks=infos"):
            policy(seen)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize(("env", "more"), [(Relay, {}), (Nim, SELF_PLAY)])
def test_fusing_and_workers_change_nothing(env, more, algo):
    plain = run(env, more, algo)
    for keys in ({"fuse": "exact"}, *([{"env.num_workers": 2}] if algo == "ppo" else [])):
        other = run(env, more | keys, algo)
        assert other["weights_sha256"] == plain["weights_sha256"]
        assert other["eval_return"] == plain["eval_return"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "dqn"])
def test_agents_that_know_who_they_are_learn_different_roles(algo):
    keys = {"env.agent_id": True, "total_frames": 6000, "algo.lr": 1e-2, "env.num_envs": 8}
    keys |= {"env.kwargs.continuous": algo == "td3", "model.hidden": [32], **until_return(0.9, 256)}
    summary = run(Signs, keys, algo)
    actions = load_policy(summary["run_dir"])(Signs().reset()[0])
    assert actions["twin_0"] < 0.25 and actions["twin_1"] > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_self_play_solves_nim(algo):
    keys = {**SELF_PLAY, "total_frames": 3200, "algo.lr": 1e-2, "eval.episodes": 400}
    keys |= {"model.hidden": [32], **({"algo.tau": 0.2} if algo == "dqn" else {})}
    summary = run(Nim, keys, algo)
    assert summary["eval_win_rate/white"] == 1 and summary["eval_draw_rate"] == 0
    # A random first player wins by two right moves: one stone, then all. That is 1/2 x 3/4 or 1/2.
    assert 0.15 < summary["eval_loss_rate/black"] < 0.6
    assert summary["eval_return"] == pytest.approx(2 * summary["eval_win_rate"] - 1)


def test_a_match_is_won_by_the_higher_return_and_an_opponent_can_be_named():
    other = run(Turns, {"model.recurrent": "gru", "env.global_state": True})["run_dir"]
    summary = run(Turns, {**SELF_PLAY, "eval.episodes": 10, "eval.opponent": other})
    expected = {"eval_return": (26 + 37) / 2, "eval_win_rate": 0.5, "eval_draw_rate": 0}
    expected |= {"eval_loss_rate/a_0": 1, "eval_win_rate/a_1": 1}
    for result in (summary, evaluate_run(saved(summary))):
        assert {key: result[key] for key in expected} == expected
    with pytest.raises(UsageError, match="are for the groups a, and this env has agents"):
        run(Nim, {**SELF_PLAY, "eval.opponent": other})
    with pytest.raises(UsageError, match="env.self_play=true"):
        run(Turns, {"eval.opponent": other})


def test_the_pool_spans_the_whole_run():
    team = torch.nn.Linear(1, 1)
    team.bias.data.zero_()
    pool, played = Pool(team, 4, 0), set()
    pool.begin()
    for _ in range(13):
        team.bias.data += 1
        pool.advance()
        played.add(int(pool.opponent.bias))
    assert [int(each["bias"]) for each in pool.state_dict()["weights"]] == [0, 4, 8, 12]
    assert len(played) > 2


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_run_resumes_with_its_pool_and_its_buffers_and_starts_another(algo):
    first = run(Turns, {**SELF_PLAY, "total_frames": 64, "run_dir": "run"}, algo)
    before = saved(first).state["algorithm"]["pool"]["weights"]
    second = run(Turns, {**SELF_PLAY, "total_frames": 96, "run_dir": "run"}, algo)
    state = saved(second).state
    assert len(before) == 3 and rows(second)[-1]["opponents"] == "4"
    torch.testing.assert_close(state["algorithm"]["pool"]["weights"][:3], before, rtol=0, atol=0)
    assert algo == "ppo" or state["ranks"][0]["replay"]["a"]["count"] == 96 * 3 // 4
    keys = {"init_from": "run", "run_dir": "next", "algo.lr": 1e-30, "env.num_envs": 4}
    tuned = saved(train(algo, settings_for(algo, keys))).state
    old, new = (each["policies"]["a"]["weights"] for each in (state, tuned))
    names = [name for name in old if name.endswith(".weight")]
    assert names and all(torch.equal(old[name], new[name]) for name in names)
    assert tuned["algorithm"]["pool"] is not None


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_two_ranks_agree_though_they_have_different_numbers_of_transitions(algo, tmp_path):
    keys = {"env.name": "py:support.games:Nim", "env.groups": "{w: [white], b: [black]}"}
    keys |= {**SELF_PLAY, "rollout_steps": 1, "total_frames": 160, "run_dir": "run"}
    words = launch.words(settings_for(algo, keys | {"distributed.check_every": 1}))
    launch.finish(launch.torchrun(tmp_path, "-m", "torchrl_ext", "train", algo, *words))
    assert json.loads(Path("run/summary.json").read_text())["world_size"] == 2
    table = [row for row in rows("run") if int(row["episodes"])]
    assert all(float(x["episode_return/w"]) == -float(x["episode_return/b"]) for x in table)
    assert train("run/config.yaml", {"total_frames": 200})["frames"] == 200


@pytest.mark.curves
def test_evaluations_videos_and_callbacks():
    def pay_more(iteration):
        iteration.set_env("bonus", 3)

    keys = {"eval.every_frames": 16, "eval.video": True}
    summary = run(Relay, keys, callbacks=[pay_more])
    folder = Path(summary["run_dir"])
    assert float(rows(summary, "evaluations.csv")[-1]["eval_return/b"]) == 14 + 2 * 3
    assert len(imageio.mimread(next(folder.glob("videos/*.gif")))) == 3
    assert (folder / "curves.png").exists() and load_policy(folder / "checkpoints/best.pt")


def test_each_group_is_exported_and_acts_as_the_loaded_policy():
    summary = run(partial(Relay, continuous=True), {"env.agent_id": True})
    paths, policy = export_policy(saved(summary), onnx=True), load_policy(summary["run_dir"])
    assert [path.name for path in paths] == [
        f"policy-{g}.{x}" for g in "ab" for x in ("pt2", "onnx")
    ]
    seen = np.float32([[1, 0], [2, 1]])
    actions = policy({"a_0": seen[0], "a_1": seen[1]})
    inputs = {"observation": torch.tensor(seen), "agent_id": torch.arange(2)}
    session = onnxruntime.InferenceSession(paths[1])
    named = zip(session.get_inputs(), inputs.values(), strict=True)
    (by_onnx,) = session.run(None, {each.name: x.numpy() for each, x in named})
    for found in (torch.export.load(paths[0]).module()(inputs), by_onnx):
        np.testing.assert_allclose(found, list(actions.values()), atol=1e-6)
    np.testing.assert_allclose(policy({"a_1": seen})["a_1"][1], actions["a_1"], atol=1e-6)
    with pytest.raises(UsageError, match="no agent 'a_2'"):
        policy({"a_2": seen[0]})
    with pytest.raises(UsageError, match="takes dicts by agent"):
        policy(seen[0])


def test_numbered_agents_whose_spaces_need_a_reset_and_have_one_entry():
    class Numbered(Signs):
        possible_agents = (0, 1)
        state = "no method"

        def observation_space(self, agent):
            return spaces.Dict(pos=spaces.Box(0, 1, (self.size,)))

        def reset(self, seed=None, options=None):
            self.agents, self.size = [0, 1], 2
            return {agent: {"pos": np.ones(2)} for agent in self.agents}, {}

        def step(self, actions):
            seen, self.agents = self.reset()[0], []
            return seen, dict(actions), dict.fromkeys(seen, True), {}, {}

    for keys in ({"env.groups": {"x": [0], "y": [1]}}, {"env.global_state": True}):
        summary = run(Numbered, keys)
        actions = load_policy(summary["run_dir"])(Numbered().reset()[0])
        assert list(actions) == [0, 1] and sum(actions.values()) / 2 == summary["eval_return"]


def test_a_loaded_recurrent_policy_keeps_a_hidden_state_for_each_agent():
    keys = {"model.recurrent": "lstm", "model.init": "uniform"}
    policy = load_policy(run(partial(Turns, continuous=True), keys)["run_dir"])

    def act(agent):
        return policy({agent: [1, 0]})[agent].tolist()

    first, second = act("a_0"), act("a_0")
    assert first != second and act("a_1") == first
    policy.reset({"a_0": True, "a_1": False})
    assert (act("a_0"), act("a_1")) == (first, second)


def test_a_scenario_of_the_users_is_grouped_by_its_spaces_and_its_time_limit_is_no_termination():
    seen = []
    keys = {"env.kwargs.max_steps": 4, "env.info_keys": ["twice"], "env.global_state": True}
    summary = run(Unlike, keys, callbacks=[lambda it: seen.append(it.batch["next"])])
    returns = [summary[f"eval_return{group}"] for group in ("", "/robot_0", "/robot_2")]
    assert returns == [8, 6, 12] and float(rows(summary)[0]["info/twice"]) == 4
    assert seen[0]["done"].sum() == 4 and not seen[0]["terminated"].any()
    observed = {"pos": torch.zeros(5, 2), "vel": torch.zeros(5, 2)}
    assert load_policy(summary["run_dir"])({"robot_2": observed})["robot_2"].shape == (5, 2)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_evaluating_vmas_leaves_its_training_as_it_is_and_takes_more_agents(algo):
    keys = {"env.kwargs.max_steps": 5, "env.kwargs.n_agents": 2}
    plain = run("vmas:navigation", keys, algo)
    watched = run("vmas:navigation", keys | {"eval.every_frames": 16}, algo)
    assert plain["weights_sha256"] == watched["weights_sha256"]
    assert evaluate_run(saved(plain))["eval_return"] == plain["eval_return"]
    assert evaluate_run(saved(plain, {"env.kwargs.n_agents": 3}))["eval_length"] == 5


def test_a_callback_sets_an_attribute_of_the_scenario():
    keys = {"env.kwargs.max_steps": 4, "fuse": True}
    summary = run(Unlike, keys, callbacks=[lambda it: it.set_env("bonus", it.frames // 16)])
    assert [float(row["episode_return"]) for row in rows(summary)] == [8, 12, 16]
    assert summary["eval_return"] == 20


@pytest.mark.slow
def test_a_run_on_fused_vmas_resumes_bit_for_bit():
    keys = {"env.kwargs.max_steps": 5, "env.kwargs.n_agents": 2, "fuse": True, "env.num_envs": 4}
    keys |= {"algo.lr_schedule": "constant", "env.self_play": True, "model.recurrent": "gru"}
    whole = run("vmas:navigation", keys | {"total_frames": 128})
    run("vmas:navigation", keys | {"total_frames": 64, "run_dir": "run"})
    resumed = run("vmas:navigation", keys | {"total_frames": 128, "run_dir": "run"})
    assert whole["collector_path"] == "fused"
    assert resumed["weights_sha256"] == whole["weights_sha256"]


def test_only_pettingzoos_own_modules_are_imported_for_a_run_from_elsewhere(monkeypatch, tmp_path):
    (tmp_path / "strangers_game.py").write_text("from support.games import Nim as env")
    monkeypatch.syspath_prepend(tmp_path)
    theirs, known = run("pettingzoo:strangers_game"), run("pettingzoo:classic.tictactoe_v3")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    assert evaluate_run(saved(known))["eval_episodes"] == 2
    with pytest.raises(UsageError, match="would import code"):
        evaluate_run(saved(theirs))


@pytest.mark.parametrize(
    ("env", "keys", "algo", "words"),
    [
        (Relay, SELF_PLAY, "ppo", "two players, and this env has 3"),
        (Turns, {"env.self_play": True}, "ppo", "at least 4"),
        (Turns, {"env.global_state": "state"}, "ppo", "has no global state"),
        (Turns, {"env.global_state": True}, "dqn", "no critic"),
        (Turns, {"env.compile": True}, "ppo", "several agents"),
        (Turns, {"algo.hindsight": True}, "sac", "several agents, and algo.hindsight"),
        (Turns, {"env.random_first_lengths": True}, "ppo", "for an env of one agent"),
        (Turns, {}, "td3", "For the group a: td3 needs continuous"),
        (toy(), {"env.agent_id": True}, "ppo", "for an env of several agents"),
        ("gym:CartPole-v1", SELF_PLAY, "ppo", "for an env of several agents"),
    ],
)
def test_what_cannot_be_done_is_refused_at_the_start(env, keys, algo, words):
    with pytest.raises(UsageError, match=words):
        run(env, {**keys, "run_dir": "run"}, algo)
    assert not Path("run").exists()


def test_runs_of_one_agent_and_of_several_do_not_mix():
    one, several = run(toy())["run_dir"], run(Turns)["run_dir"]
    with pytest.raises(UsageError, match="one agent, and this env has several"):
        run(Turns, {"init_from": one})
    with pytest.raises(UsageError, match="holds several agents"):
        run(Turns, {"algo.teacher": several}, "distill")
    with pytest.raises(UsageError, match="episodes of one agent"):
        evaluate_run(saved({"run_dir": several}), record="log.npz")
    shutil.copytree(several, "copy")
    with pytest.raises(UsageError, match="env.agent_id=False"):
        run(Turns, {"run_dir": "copy", "env.agent_id": True})
