"""Logged returns are the env's own, of whole episodes, while the scaled reward is learnt from."""

import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from support.runs import Toy, rows, run, weights
from torchrl import envs
from torchrl.envs import Compose, TransformedEnv

from torchrl_ext import make_env, wrap_env
from torchrl_ext.collectors import resumable
from torchrl_ext.envs.extras import EXTRAS
from torchrl_ext.modules.inputs import is_bookkeeping

pytestmark = [
    pytest.mark.filterwarnings("error:torchrl_ext"),
    pytest.mark.filterwarnings("ignore:This class is to be deprecated"),
]
CLIP = partial(wrappers.ClipReward, min_reward=-1, max_reward=1)
DOUBLE = partial(wrappers.TransformReward, func=lambda reward: 2 * reward)
CLEANRL = [wrappers.NormalizeReward, partial(wrappers.TransformReward, func=lambda r: min(r, 10))]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def paid():
    """Each episode returns 10 + 20 + 30 + 40 + 50."""
    return Toy(pay=lambda env, action: 10.0 * env.t)


class Bonus(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 1


class Twice(gymnasium.Wrapper):
    def step(self, action):
        first = self.env.step(action)
        if first[2]:
            return first
        seen, reward, *rest = self.env.step(action)
        return seen, first[1] + reward, *rest


class EpisodicLifeEnv(gymnasium.Wrapper):
    """As that of Stable-Baselines3, in a game that costs a life at its second step."""

    was_real_done = True

    def step(self, action):
        seen, reward, self.was_real_done, truncated, info = self.env.step(action)
        return seen, reward, self.was_real_done or self.unwrapped.t == 2, truncated, info

    def reset(self, **options):
        if self.was_real_done:
            return self.env.reset(**options)
        return self.env.step(np.zeros(1, np.float32))[0], {}


def returns(env, more=None):
    """All that are logged and evaluated, and the largest reward that is learnt from."""
    learnt = []
    summary = run(env, more, callbacks=[lambda at: learnt.append(at.batch["next", "reward"].max())])
    logged = {float(row["episode_return"]) for row in rows(summary) if row["episode_return"]}
    assert logged
    return logged | {summary["eval_return"]}, float(max(learnt))


def told(env, more=None):
    with warnings.catch_warnings(record=True, action="always") as caught:
        found, _ = returns(env, more)
    (message,) = [str(each.message) for each in caught if "episode_return" in str(each.message)]
    return found, message


@pytest.mark.parametrize("fuse", [False, "exact"])
@pytest.mark.parametrize(
    ("stack", "own"),
    [
        ([wrappers.NormalizeReward], 150),
        ([CLIP], 150),
        (CLEANRL, 150),
        ([CLIP, wrappers.NormalizeReward, CLIP], 150),
        ([CLIP, Twice], 150),
        ([Bonus, DOUBLE, CLIP], 310),
        ([EpisodicLifeEnv, CLIP], 120),  # The clipping never sees the step that the reset takes.
        ([CLIP, EpisodicLifeEnv], 150),
    ],
)
def test_returns_are_read_beneath_gymnasiums_scalers(stack, own, fuse):
    def wrapped():
        env = paid()
        for wrapper in stack:
            env = wrapper(env)
        return env

    found, learnt = returns(wrapped, {"fuse": fuse, "eval.every_frames": 16})
    assert found == {own} and learnt != 50


def test_shaping_alone_is_part_of_the_env():
    assert returns(lambda: DOUBLE(Bonus(paid()))) == ({310}, 102)


def test_workers_read_them_too():
    more = {"env.num_workers": 2, "env.kwargs.wrappers": ["gymnasium.wrappers:NormalizeReward"]}
    assert returns(f"py:{__file__}:paid", more)[0] == {150}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("inner", [False, True])
def test_vector_envs_have_scalers_inside_and_around_them(mode, inner):
    def batch(num_envs, device):
        one = (lambda: CLIP(paid())) if inner else paid
        env = SyncVectorEnv([one] * num_envs, autoreset_mode=mode)
        return wrappers.vector.NormalizeReward(wrappers.vector.ClipReward(env, -1, 1))

    assert returns(batch)[0] == {150}


def around(transform, one=paid):
    def batch(num_envs, device):
        return TransformedEnv(wrap_env([one() for _ in range(num_envs)]), transform())

    return batch


def test_the_innermost_scaler_counts_also_beneath_transforms():
    env = around(lambda: envs.RewardScaling(0, 0.5), lambda: CLIP(paid()))
    assert returns(env) == ({150}, 0.5)


TRANSFORMS = {
    "VecNorm": lambda: envs.VecNorm(["reward"]),
    "VecNormV2": lambda: Compose(envs.StepCounter(), envs.VecNormV2(["reward"])),
    "RewardScaling": lambda: envs.RewardScaling(1, 0.1),
    "RewardClipping": lambda: Compose(envs.RewardClipping(0, 0.5), envs.SignTransform(["reward"])),
    "SignTransform": lambda: Compose(envs.RewardScaling(0, 2), envs.SignTransform(["reward"])),
}


def cartpole(name):
    def batch(num_envs, device):
        return TransformedEnv(make_env("torch:CartPole", num_envs), TRANSFORMS[name]())

    return batch


@pytest.mark.parametrize("name", TRANSFORMS)
def test_returns_are_read_before_torchrls_scalers(name):
    assert returns(around(TRANSFORMS[name]), {"model.recurrent": "gru"})[0] == {150}
    summary = run(cartpole(name), {"fuse": "exact", "rollout_steps": 64})
    (row,) = rows(summary)
    assert float(row["episode_return"]) == float(row["episode_length"]) > 5
    assert (summary["eval_return"], summary["collector_path"]) == (summary["eval_length"], "fused")


@pytest.mark.parametrize(
    "env", [cartpole("VecNorm"), cartpole("VecNormV2"), lambda: wrappers.NormalizeReward(paid())]
)
def test_learning_and_checkpoints_are_as_without_them(env, monkeypatch):
    def resumed(folder):
        return weights(run(env, {"fuse": "exact", "run_dir": folder, "total_frames": 96}))

    with monkeypatch.context() as patch:
        patch.setattr(resumable, "track_own_returns", lambda env: [])
        for folder in ("without", "half"):
            run(env, {"fuse": "exact", "run_dir": folder})
        expected = resumed("without")
    torch.testing.assert_close(resumed("half"), expected, rtol=0, atol=0)


def test_other_envs_and_make_env_keep_their_keys():
    keys = []
    run(paid, callbacks=[lambda at: keys.append(set(at.batch["next"].keys()))])
    scaled = make_env("Pendulum-v1", wrappers=[wrappers.NormalizeReward]).rollout(2)["next"]
    assert (
        keys[0]
        == set(scaled.keys())
        == {"observation", "reward", "done", "terminated", "truncated"}
    )


def test_a_parallel_env_is_read_beneath_the_scaler_around_it():
    def batch(num_envs, device):
        workers = envs.ParallelEnv(
            num_envs, lambda: envs.GymWrapper(paid()), mp_start_method="fork"
        )
        return TransformedEnv(workers, envs.RewardScaling(0, 0.5))

    assert returns(batch) == ({150}, 25)


def test_no_network_sees_an_extra():
    assert all(map(is_bookkeeping, EXTRAS))


def test_shaping_around_a_scaler_is_named():
    found, message = told(lambda: Bonus(CLIP(paid())))
    assert found == {150} and "leave out what Bonus does" in message


def serial(one):
    return lambda num_envs, device: envs.SerialEnv(num_envs, one)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (
            lambda num_envs, device: AsyncVectorEnv(
                [lambda: CLIP(paid())] * num_envs, context="fork"
            ),
            "ClipReward lies inside an AsyncVectorEnv",
        ),
        (serial(lambda: envs.GymWrapper(CLIP(paid()))), "ClipReward lies inside a SerialEnv"),
        (
            serial(lambda: TransformedEnv(envs.GymWrapper(paid()), envs.RewardClipping(-1, 1))),
            "RewardClipping lies inside a SerialEnv",
        ),
        (
            around(lambda: Compose(envs.RewardClipping(-1, 1), envs.FrameSkipTransform(5))),
            "RewardClipping lies beneath FrameSkipTransform",
        ),
    ],
)
def test_a_scaler_out_of_reach_is_named_once(env, words):
    found, message = told(env)
    assert found == {5} and words in message
