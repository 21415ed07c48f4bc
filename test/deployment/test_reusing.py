"""Trained weights: in a plain loop, and as the start of another run."""

import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.runs import Toy, box, files_in, run, toy, weights

from torchrl_ext import UsageError, load_policy

FROZEN = {"algo.lr": 1e-30, "total_frames": 32, "seed": 7}


@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "dqn"])
def test_a_run_starts_from_the_weights_of_another_and_then_does_without_it(algo):
    acted = spaces.Discrete(2) if algo == "dqn" else box(1)
    scaled = {"model.normalize_observations": True}
    source = weights(run(toy(act=acted), {**scaled, "run_dir": "source"}, algo))
    env = toy(act=acted, pay=lambda env, action: 2.0)
    settings = {**scaled, **FROZEN, "init_from": "source", "run_dir": "run"}
    tuned = weights(summary := run(env, settings, algo))
    assert (
        summary["frames"] == 32 and tuned["observations.observation._extra_state"][0, 0] == 48 + 32
    )
    for name in (name for name in source if name.startswith(("actor.", "critic."))):
        torch.testing.assert_close(tuned[name], source[name])
    shutil.rmtree("source")
    assert run(env, {**settings, "total_frames": 48}, algo)["frames"] == 48


def test_the_bounds_of_actions_are_those_of_the_new_env():
    run(toy(act=spaces.Box(-2, 2, (1,))), {"run_dir": "source"})
    tuned = run(toy(act=spaces.Box(4, 6, (1,))), {"init_from": "source"})
    assert 4 <= load_policy(tuned["run_dir"])(np.zeros(3)) <= 6


@pytest.mark.parametrize(
    ("env", "more", "algo", "message"),
    [
        (Toy, {"init_from": "absent"}, "ppo", "no run or checkpoint at absent"),
        (Toy, {"init_from": "source/metrics.csv"}, "ppo", "no checkpoint"),
        (Toy, {}, "sac", "weights of ppo"),
        (Toy, {"model.hidden": [9]}, "ppo", r"layers.0.weight is \[8, 3\] there and \[9, 3\] here"),
        (toy(obs=box(4)), {}, "ppo", r"mean is \[3\] there and \[4\] here"),
        (Toy, {"model.activation": "relu"}, "ppo", "model.activation=tanh"),
    ],
)
def test_weights_that_do_not_fit_are_named_and_no_file_is_touched(env, more, algo, message):
    run(Toy, {"run_dir": "source"})
    before = files_in(".")
    with pytest.raises(UsageError, match=message):
        run(env, {"init_from": "source", **more}, algo)
    assert files_in(".") == before


def test_a_policy_takes_one_observation_or_a_batch_in_any_form_without_the_simulator():
    built = []
    env = lambda: built.append(1) or Toy(obs=spaces.Dict(a=box(2), b=box(1)))  # noqa: E731
    folder = run(env)["run_dir"]
    built.clear()
    policy, batch = load_policy(folder), {"a": np.eye(2), "b": np.ones((2, 1))}
    actions = policy(batch)
    assert not built and actions.shape == (2, 1) and actions.dtype == np.float32
    np.testing.assert_allclose(policy({"a": [0, 1], "b": np.float16([1])}), actions[1], rtol=1e-5)
    in_torch = policy({name: torch.tensor(value) for name, value in batch.items()})
    assert torch.equal(in_torch, torch.from_numpy(actions))
    assert not np.array_equal(policy(batch, sample=True), actions)
    for wrong, message in [
        ({"a": np.zeros(3), "b": [0]}, r"'a' has the shape \(3,\)"),
        ({"a": np.zeros(2)}, "has no 'b'"),
        ({"a": np.eye(2), "b": [0]}, "batched differently"),
        ({"a": [0, np.nan], "b": [0]}, "NaN"),
    ]:
        with pytest.raises(UsageError, match=message):
            policy(wrong)


def test_a_recurrent_policy_remembers_until_it_is_reset():
    policy, seen = load_policy(run(Toy, {"model.recurrent": "lstm"})["run_dir"]), np.ones((2, 3))
    first, second = policy(seen), policy(seen)
    policy.reset()
    assert not np.array_equal(first, second) and np.array_equal(policy(seen), first)
    policy.reset([True, False])
    assert policy(seen).tolist() == [first[0].tolist(), second[1].tolist()]


PAIR = spaces.Dict(a=box(2), b=box(2))
SEEN = {"a": np.ones(2), "b": np.array([-1.0, 0.5])}


def test_observations_reach_their_weights_by_name_in_any_order_of_the_keys():
    raw = {"model.normalize_observations": False}
    run(toy(obs=PAIR), {**raw, "model.actor_keys": ["a", "b"], "run_dir": "source"})
    swapped = {"model.actor_keys": ["b", "a"]}
    tuned = run(toy(obs=PAIR), {**raw, **FROZEN, **swapped, "init_from": "source"})
    expected = pytest.approx(load_policy("source")(SEEN), abs=1e-6)
    assert load_policy(tuned["run_dir"])(SEEN) == expected
    assert load_policy("source", overrides=swapped)(SEEN) == expected


def test_an_observation_may_be_renamed_but_not_take_anothers_place():
    run(toy(obs=PAIR), {"run_dir": "source"})
    renamed = run(toy(obs=spaces.Dict(a=box(2), c=box(2))), {**FROZEN, "init_from": "source"})
    assert weights(renamed)["observations.c._extra_state"][0, 0] == 48 + 32
    with pytest.raises(UsageError, match=r"model.actor_keys are \['a', 'b'\] there"):
        run(toy(obs=spaces.Dict(b=box(2), c=box(2))), {"init_from": "source"})


def test_an_observation_cannot_take_the_weights_of_one_that_is_still_there():
    run(toy(obs=PAIR), {"model.actor_keys": ["a"], "run_dir": "source"})
    with pytest.raises(UsageError, match=r"actor_keys are \['a'\] there and \['b'\] here"):
        run(toy(obs=PAIR), {"model.actor_keys": ["b"], "init_from": "source"})


def test_an_image_with_other_bounds_is_named():
    run(toy(obs=spaces.Box(0, 1, (4, 4, 3))), {"run_dir": "source"})
    with pytest.raises(UsageError, match="over 1 there and hwc image, over 255 here"):
        run(toy(obs=spaces.Box(0, 255, (4, 4, 3))), {"init_from": "source"})


def test_a_mask_that_the_env_has_gained_is_heeded():
    keys = {"model.actor_keys": ["a"], "model.critic_keys": ["a"], "run_dir": "source"}
    keys |= {"model.normalize_observations": False}
    run(toy(obs=PAIR, act=spaces.Discrete(3)), keys)
    masked = spaces.Dict({**PAIR.spaces, "action_mask": spaces.MultiBinary(3)})
    run(toy(obs=masked, act=spaces.Discrete(3)), keys | {"init_from": "source", "run_dir": "run"})
    policy = load_policy("run")
    assert [policy(SEEN | {"action_mask": only}) for only in np.eye(3)] == [0, 1, 2]


def test_a_module_of_the_users_is_told_the_version_of_its_state():
    told = []

    class Versioned(torch.nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *others):
            told.append(metadata.get("version"))
            super()._load_from_state_dict(state, prefix, metadata, *others)

    load_policy(run(Toy, {"model.factory": lambda _, __, size: Versioned(3, size)})["run_dir"])
    assert told == [7, 7]
