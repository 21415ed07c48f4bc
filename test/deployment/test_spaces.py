"""Every space of a fixed shape trains, under any names, and is deployed as it was trained."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.deployment import assert_deployed_as_trained
from support.runs import box, exported, run, toy, weights

from torchrl_ext import UsageError, load_policy

NAMES = ["value", "sample", "log_prob", "action", "reward", "done", "next", "info", "_x", "keys"]
SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])
BOUNDS = st.sampled_from([(-1, 1), (18, 26), (-0.001, 0.001), (0.1, 0.7)])
FLOATS = st.builds(
    lambda bounds, shape, dtype: spaces.Box(*map(dtype, bounds), shape, dtype),
    *(BOUNDS, SHAPES, st.sampled_from([np.float32, np.float64])),
)
WHOLE = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
    st.just(spaces.MultiDiscrete([[2, 3], [1, 2]], start=[[5, -1], [0, 2]])),
    st.just(spaces.MultiDiscrete([3], np.int32)),
    st.builds(spaces.Box, st.just(0), st.just(1), SHAPES, st.just(np.bool_)),
    st.builds(spaces.Box, st.just(-2), st.sampled_from([1, 100]), SHAPES, st.just(np.int16)),
)


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
            | st.dictionaries(st.sampled_from(NAMES), inner, min_size=1, max_size=2).map(
                spaces.Dict
            )
        ),
        max_leaves=3,
    )


TASKS = st.one_of(
    st.tuples(st.just("ppo"), nested(FLOATS | WHOLE)),
    st.tuples(st.sampled_from(["sac", "td3"]), nested(FLOATS)),
    st.tuples(st.just("dqn"), nested(st.builds(spaces.Discrete, st.just(3), start=st.just(-1)))),
)


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.generate])  # Shrinking would take minutes.
@given(observed=nested(FLOATS | WHOLE), task=TASKS)
def test_random_spaces_train_and_are_deployed_as_trained(observed, task):
    algo, acted = task
    assert_deployed_as_trained(run(toy(obs=observed, act=acted), algo=algo))


@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "dqn"])
def test_no_name_of_an_observation_changes_what_is_learnt(algo):
    def learnt(names):
        observed = spaces.Dict([(name, box(2)) for name in names])
        acted = spaces.Discrete(3) if algo == "dqn" else box(1)
        pay = lambda env, action: float(np.sum(action) * env.last[names[0]][0])  # noqa: E731
        order = {"model.actor_keys": names, "model.critic_keys": names}
        return run(toy(obs=observed, act=acted, pay=pay), order, algo)["weights_sha256"]

    awkward = [*NAMES, "loc", "scale", "terminated", "state_action_value", "step_count", "input_0"]
    assert learnt(awkward) == learnt([f"plain{index}" for index in range(len(awkward))])


def test_text_is_refused_with_the_way_to_leave_it_out():
    env = toy(obs=spaces.Dict(mission=spaces.Text(5), place=box(2)))
    with pytest.raises(UsageError, match=r"leave_out.*mission"):
        run(env)
    assert_deployed_as_trained(run(env, {"env.leave_out": ["mission"]}))


@pytest.mark.parametrize("bounds", [(18, 26), (-0.001, 0.001)])
def test_ppo_explores_inside_any_bounds(bounds):
    taken = []
    pay = lambda env, action: taken.append(action[0]) or 0.0  # noqa: E731
    run(toy(act=spaces.Box(*bounds, (1,)), pay=pay), {"total_frames": 96})
    places = (np.array(taken[:96]) - bounds[0]) / (bounds[1] - bounds[0])
    assert ((places > 0.01) & (places < 0.99)).mean() > 0.5 and 0.35 < places.mean() < 0.65


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("fuse", [False, "exact"])
def test_a_mask_rules_actions_out_everywhere(algo, fuse):
    def see(env):
        return {"action_mask": np.int8(np.arange(4) == env.np_random.integers(4))}

    def pay(env, action):
        assert env.last["action_mask"][action]
        return 1.0

    observed = spaces.Dict(action_mask=spaces.MultiBinary(4))
    summary = run(toy(obs=observed, act=spaces.Discrete(4), see=see, pay=pay), {"fuse": fuse}, algo)
    masks = torch.eye(4, dtype=torch.int8)
    assert exported(summary)(masks).tolist() == [0, 1, 2, 3]
    drawn = load_policy(summary["run_dir"])({"action_mask": masks}, sample=True)
    assert drawn.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "planes"),
    [
        ((12, 12, 3), np.float32, "hwc", 3),
        ((3, 12, 12), np.float32, "chw", 3),
        ((4, 12, 12, 3), np.uint8, "thwc", 12),
        ((8, 8, 20), np.bool_, "hwc", 20),
        ((17, 9, 9), np.int8, "chw", 17),
        ((16, 16), np.float32, "hw", 1),
    ],
)
def test_images_get_a_cnn_on_the_right_axis(shape, dtype, layout, planes, capsys):
    summary = run(toy(obs=spaces.Box(0, 1, shape, dtype)))
    assert f"actor sees: observation {list(shape)} {layout} image" in capsys.readouterr().out
    assert weights(summary)["actor.encoders.observation.0.weight"].shape[1] == planes


def test_an_ambiguous_layout_is_named_and_can_be_stated():
    env = toy(obs=box(6, 7, 8))
    with pytest.warns(UserWarning, match="model.image_layout"):
        run(env)
    stated = run(env, {"model.image_layout": "hwc"})
    assert weights(stated)["actor.encoders.observation.0.weight"].shape[1] == 8
    assert (
        weights(run(env, {"model.image_layout": "flat"}))["actor.layers.0.weight"].shape[1] == 336
    )


def test_the_start_shows_the_model(capsys):
    observed = spaces.Dict(policy=box(3), critic=spaces.Discrete(5))
    run(toy(obs=observed, act=spaces.Box(18, 26, (2,))))
    assert capsys.readouterr().out.splitlines()[1:5] == [
        "  actor sees: policy [3] normalised",
        "  critic sees: policy [3] normalised; critic [] one-hot of 5",
        "  actions: Gaussian over 2 in [18, 26], stretched from [-1, 1]",
        f"  weights: {(3 * 8 + 8 + 8 * 2 + 2) + 2 + (8 * 8 + 8 + 8 + 1)}",
    ]


def test_the_only_group_can_be_named():
    env = toy(obs=spaces.Dict(policy=box(3)))
    named = run(env, {"model.actor_keys": ["policy"]})
    assert named["weights_sha256"] == run(env)["weights_sha256"]
