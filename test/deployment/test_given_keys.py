"""A key that the user gives wins over the checkpoint, or is refused. Others are the source's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import world
from support.runs import Toy, box, rows, run, toy, weights

from torchrl_ext import UsageError, load_policy, train
from torchrl_ext.cli import main

STILL = {"algo.lr": 1e-30, "init_from": "source"}
RAW = {"model.normalize_observations": False, "model.init": "uniform"}
SEEN = np.random.default_rng(0).uniform(-1, 1, (50, 3))
WINDY = [lambda iteration: iteration.set_env("wind", 5.0)]


def test_a_checkpoint_heeds_no_config_that_lies_near_it():
    run(Toy, {"model.activation": "relu", "run_dir": "run"})
    expected, file = load_policy("run")(SEEN), Path("run/config.yaml")
    file.write_text(file.read_text().replace("activation: relu", "activation: tanh"))
    with pytest.warns(UserWarning, match="model.activation was edited in config.yaml"):
        assert np.array_equal(load_policy("run")(SEEN), expected)
    file.unlink()
    assert np.array_equal(load_policy("run")(SEEN), expected)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_range_of_actions_that_is_given_holds_for_a_loaded_policy(algo):
    folder = run(Toy, RAW, algo)["run_dir"]
    assert abs(load_policy(folder)(SEEN)).max() > 0.01
    assert abs(load_policy(folder, overrides={"model.action_range": 0.01})(SEEN)).max() <= 0.01


def test_a_key_of_training_is_refused():
    with pytest.raises(UsageError, match="algo.lr is a key of training"):
        load_policy(run(Toy)["run_dir"], overrides={"algo.lr": 0.1})


@pytest.mark.parametrize("algo", ["ppo", "td3"])
def test_actions_keep_their_size_in_a_wider_env_and_after_a_resume(algo):
    run(Toy, RAW | {"run_dir": "source"}, algo)
    wide = toy(act=spaces.Box(-10, 10, (1,)))
    with pytest.warns(UserWarning, match="are wider"):
        run(wide, STILL | {"run_dir": "run"}, algo)
    run(wide, {"run_dir": "run", "total_frames": 64}, algo)
    np.testing.assert_allclose(load_policy("run")(SEEN), load_policy("source")(SEEN), atol=1e-6)
    stretched = load_policy(run(wide, STILL | {"model.action_range": 10}, algo)["run_dir"])(SEEN)
    np.testing.assert_allclose(stretched, 10 * load_policy("source")(SEEN), atol=1e-5)


def test_the_standard_deviation_is_the_sources_unless_it_is_given():
    run(Toy, {"model.log_std_init": -1, "algo.lr": 0.1, "run_dir": "source"})
    learnt = weights({"run_dir": "source"})["actions.log_std"]
    assert learnt != -1 and weights(run(Toy, STILL))["actions.log_std"] == learnt
    assert weights(run(Toy, STILL | {"model.log_std_init": -1}))["actions.log_std"] == -1
    from_its_file = train("source/config.yaml", STILL | {"run_dir": "again"})
    assert weights(from_its_file)["actions.log_std"] == learnt


@pytest.mark.parametrize("env", [world.World, world.Stormy])
def test_the_env_is_as_the_curriculum_left_it_unless_an_argument_is_given(env, capsys):
    run(env, {"run_dir": "source", "env.kwargs.wind": 1.0}, callbacks=WINDY)
    assert run(env, STILL)["eval_return"] == -20
    assert run(env, STILL | {"env.kwargs.wind": 1.0})["eval_return"] == -4
    assert main(["eval", "source", "env.kwargs.wind=2"]) == 0
    assert "return -8.0" in capsys.readouterr().out.splitlines()[-1]
    assert run(lambda: env(), STILL)["eval_return"] == 0, "another env starts afresh"


def test_an_argument_that_a_setting_may_overrule_is_named():
    run(world.World, {"run_dir": "source"}, callbacks=WINDY)
    with pytest.warns(UserWarning, match="backwards is given, and the env still gets 'wind'"):
        run(world.World, STILL | {"env.kwargs.backwards": True})


def test_an_empty_mapping_takes_none_of_the_sources_arguments():
    run(world.World, {"run_dir": "source", "env.kwargs.wind": 1.0}, callbacks=WINDY)
    assert run(world.World, STILL | {"env.kwargs": {}})["eval_return"] == 0


def test_the_config_of_a_fine_tuned_run_repeats_it():
    run(world.World, {"run_dir": "source", "env.kwargs.wind": 1.0}, callbacks=WINDY)
    run(world.World, STILL | {"env.kwargs.wind": 1.0, "run_dir": "tuned"})
    assert train("tuned/config.yaml", {"total_frames": 64})["eval_return"] == -4
    assert train("tuned/config.yaml", {"run_dir": "again"})["eval_return"] == -4


def test_an_evaluation_may_have_fewer_envs_than_a_minibatch():
    assert main(["eval", run(Toy, {"model.recurrent": "gru"})["run_dir"], "env.num_envs=1"]) == 0


def test_the_lists_of_hydra_are_lists():
    from omegaconf import ListConfig

    assert weights(run(Toy, {"model.hidden": ListConfig([7])}))["actor.layers.0.bias"].shape == (7,)


def test_parts_of_an_action_cannot_change_places():
    parts = [("a", box(1)), ("b", box(1))]
    run(toy(act=spaces.Dict(parts)), {"run_dir": "source"})
    with pytest.raises(UsageError, match="in that order"):
        run(toy(act=spaces.Dict(parts[::-1])), STILL)


def test_a_teacher_needs_only_what_its_actor_reads():
    keys = {"model.actor_keys": ["a"], "run_dir": "teacher"}
    run(toy(obs=spaces.Dict(a=box(2), secret=box(1))), keys)
    student = run(toy(obs=spaces.Dict(a=box(2))), {"algo.teacher": "teacher"}, "distill")
    assert load_policy(student["run_dir"])({"a": [0, 0]}).shape == (1,)


def test_a_sample_of_dqn_explores_as_training_did():
    more = {"algo.epsilon_frames": 96, "algo.epsilon_end": 0.0, "algo.random_frames": 0}
    summary = run(toy(act=spaces.Discrete(1000)), more, "dqn")
    policy, same = load_policy(summary["run_dir"]), np.zeros((4000, 3))
    assert float(rows(summary)[-1]["epsilon"]) == 0.5
    assert (policy(same, sample=True) != policy(same)).mean() == pytest.approx(0.5, abs=0.04)


class Noted(torch.nn.Linear):
    def get_extra_state(self):
        return {"note": 1}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_networks_that_cannot_be_exported_are_named(capsys):
    class Counting(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.view(len(x), -1))

    folder = run(Toy, {"model.factory": lambda _, __, size: Counting(3, size)})["run_dir"]
    assert main(["export", folder]) == 2 and "x.shape[0] for len(x)" in capsys.readouterr().err


def test_a_module_may_keep_a_dict_as_its_extra_state():
    folder = run(Toy, {"model.factory": lambda _, __, size: Noted(3, size)})["run_dir"]
    shutil.copytree(folder, "copy")
    assert load_policy("copy")._agent.actor.body.note == 1
