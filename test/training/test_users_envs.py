"""Envs and networks as users write them: accepted if they are clear, and else refused by name."""

import random
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.launch import finish, start, words
from support.runs import Toy, box, rows, run, settings_for, toy, weights
from torch import nn

from torchrl_ext import UsageError, make_env, wrap_env
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.training.evaluation.saved_runs import evaluate_run


class OldReset(Toy):
    def reset(self, **options):
        return super().reset(**options)[0]


class OldStep(Toy):
    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done, info


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (toy(see=lambda env: np.zeros(1, np.float32)), r"shape \(1,\).*has to be \(3,\)"),
        (toy(see=lambda env: 0.5), r"shape \(\).*has to be \(3,\)"),
        (toy(obs=box(2, 3), see=lambda env: np.zeros((3, 2))), r"shape \(3, 2\)"),
        (toy(obs=spaces.Dict(a=box(1), b=box(1)), see=lambda env: {"a": [0]}), "has no 'b'"),
        (toy(pay=lambda env, action: np.ones(2)), r"reward of shape \(2,\)"),
        (lambda: OldReset(obs=box(2)), "old Gym API"),
        (OldStep, "old Gym API"),
    ],
)
def test_what_does_not_fit_is_never_broadcast(env, message):
    with pytest.raises(UsageError, match=message):
        run(env)


def test_one_number_may_come_in_any_shape():
    loose = toy(obs=box(1), see=lambda env: env.t / 8, pay=lambda env, action: action)
    strict = toy(
        obs=box(1), see=lambda env: np.float32([env.t / 8]), pay=lambda env, a: float(a[0])
    )
    assert run(loose)["weights_sha256"] == run(strict)["weights_sha256"]


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_an_array_that_the_env_reuses_is_safe_in_every_autoreset_mode(mode):
    def reusing():
        shared = np.zeros(3, np.float32)
        return Toy(see=lambda env: (shared.fill(env.t / 8), shared)[1])

    env = wrap_env(gymnasium.vector.SyncVectorEnv([reusing] * 2, autoreset_mode=mode))
    batch = env.rollout(10, break_when_any_done=False)
    assert (8 * batch["next", "observation"][0, :, 0]).tolist() == [1, 2, 3, 4, 5] * 2
    assert (8 * batch["observation"][0, :, 0]).tolist() == [0, 1, 2, 3, 4] * 2


def test_no_info_stops_training():
    def info(env):
        return {"odd": [0, np.nan, None, 4.0, "text", np.inf][env.t], "array": np.array([1, 3])}

    with pytest.warns(UserWarning, match="never gave the info 'absent'"):
        summary = run(toy(info=info), {"env.info_keys": ["odd", "array", "absent"]})
    logged = {(row["info/odd"], row["info/array"], row["info/absent"]) for row in rows(summary)}
    assert logged == {("4.0", "2.0", "")}


class Witness(gymnasium.Wrapper):
    """Pays the observation, as the wrappers inside it have scaled that."""

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, float(observation[0]), *rest


def scaled():
    return Witness(gymnasium.wrappers.NormalizeObservation(Toy(see=lambda e: np.full(3, e.total))))


def test_evaluation_sees_the_statistics_that_training_gave_a_wrapper():
    summary = run(scaled, {"total_frames": 160, "eval.episodes": 1})
    # Training has seen the totals 0 to 80, and a fresh env counts 1 to 5.
    expected = (np.arange(1, 6) - 40).sum() / np.arange(81).std()
    assert summary["eval_return"] == pytest.approx(expected, rel=0.05)
    again = evaluate_run(TrainedRun(Path(summary["run_dir"])))
    assert again["eval_return"] == summary["eval_return"]


class Only(Toy):
    alive = False

    def __init__(self):
        assert not Only.alive, "the licence is in use"
        Only.alive = True
        super().__init__()

    def close(self):
        Only.alive = False


def test_a_simulator_that_exists_only_once_is_evaluated_or_refused_before_training():
    one = {"env.num_envs": 1, "eval.episodes": 3}
    assert run(Only, one)["eval_episodes"] == 3
    with pytest.raises(UsageError, match="eval.every_frames.*licence"):
        run(Only, {**one, "eval.every_frames": 16, "run_dir": "refused"})
    assert not Path("refused").exists() and not Only.alive


def test_a_factory_that_makes_one_env_is_evaluated():
    assert run(lambda num_envs, device: Toy(), {"env.num_envs": 1})["eval_return"] == 5


def from_global_generators():
    return Toy(see=lambda env: np.float32([np.random.rand(), random.random(), 0]))


@pytest.mark.slow
def test_a_seed_repeats_a_run_whose_silent_workers_draw_from_global_generators(tmp_path):
    Path("mine.py").write_text(
        "import random, numpy, gymnasium\nfrom support.runs import toy\n"
        "see = lambda env: numpy.float32([numpy.random.rand(), random.random(), 0])\n"
        "gymnasium.register('Mine-v0', toy(see=see))\n"
    )
    settings = settings_for(more={"env.name": "gym:mine:Mine-v0", "env.num_workers": 1})
    command = "-m", "torchrl_ext", "train", *words(settings)
    outputs = list(map(finish, [start(tmp_path, *command, f"run_dir={name}") for name in "ab"]))
    assert "arning" not in outputs[0]
    first, second = (weights({"run_dir": name})["actor.layers.0.weight"] for name in "ab")
    assert torch.equal(first, second)


def test_a_seed_repeats_a_run_that_draws_from_global_generators():
    first, second, other = (run(from_global_generators, {"seed": s}) for s in (1, 1, 2))
    assert first["weights_sha256"] == second["weights_sha256"] != other["weights_sha256"]


def test_an_observation_that_was_constant_is_magnified_at_most_a_hundredfold():
    see = lambda env: np.float32([0.5, 1e-3 * env.t, 1e-3 * (env.total > 10)])  # noqa: E731
    constant, small, late = weights(run(toy(see=see)))["observations.observation.scale"]
    assert constant == late == 100 and small > 500


def with_batch_norm(role, shapes, outputs, width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, outputs))


def test_batch_norm_learns_its_statistics_or_says_that_it_does_not():
    learnt = weights(run(toy(), {"model.factory": with_batch_norm}))
    assert learnt["actor.layers.1.running_mean"].abs().min() > 0

    def off_policy(role, shapes, outputs):
        return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, outputs))

    with pytest.warns(UserWarning, match="dqn never updates the statistics of BatchNorm"):
        run(toy(act=spaces.Discrete(2)), {"model.factory": off_policy}, "dqn")


def test_functions_serve_as_wrappers_and_partials_as_factories():
    doubled = lambda env: gymnasium.wrappers.TransformReward(env, lambda r: 2 * r)  # noqa: E731
    factory = partial(with_batch_norm, width=6)
    summary = run(toy(), {"env.kwargs.wrappers": [doubled], "model.factory": factory})
    assert summary["eval_return"] == 10 and len(weights(summary)["actor.layers.0.bias"]) == 6


def test_a_class_in_a_file_needs_no_registering():
    Path("plain.py").write_text("from support.runs import Toy\nclass Plain(Toy): pass\n")
    env = make_env("py:plain.py:Plain", 3, max_episode_steps=2)
    assert env.rollout(9)["next", "truncated"].flatten().tolist() == [False, True] * 3
