"""Envs, transforms, policies and options, composed at random, against stock."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compare import check_against_stock
from support.envs import Drift, gaussian_policy, linear_policy
from tensordict.nn import TensorDictSequential
from torchrl import envs, modules

from torchrl_ext import make_env
from torchrl_ext.fusion import Ledger


class Counted(Drift):
    def restart(self, mask):
        self.state[mask] = torch.randn(int(mask.sum()), 3)


class Ticking(Drift):
    ticks = 0

    def reward(self):
        self.ticks += 1
        return super().reward() + self.ticks


ENVS = {
    "select": Drift,
    "count": Counted,
    "python": Ticking,
    "torch": partial(make_env, "torch:Pendulum", seed=0, max_episode_steps=5),
    "gym": partial(make_env, "gym:Pendulum-v1", seed=0, max_episode_steps=6),
}
TRANSFORMS = {
    "count": lambda: envs.StepCounter(4),
    "sum": envs.RewardSum,
    "norm": lambda: envs.ObservationNorm(0.1, 0.5, in_keys=["observation"]),
    "frames": lambda: envs.CatFrames(2, -1, in_keys=["observation"], out_keys=["frames"]),
    "scale": lambda: envs.RewardScaling(1.0, 2.0),
    "clip": lambda: envs.RewardClipping(-1.0, 1.0),
    "init": envs.InitTracker,
}


def recurrent(inputs, outputs):
    cell = modules.GRUModule(inputs, 4, in_key="observation", out_key="features")
    return TensorDictSequential(cell, linear_policy(4, outputs, "features"))


POLICIES = {
    "linear": linear_policy,
    "gaussian": gaussian_policy,
    "recurrent": recurrent,
    "none": lambda *_: None,
}
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "reset_at_each_iter": st.just(True),
        "compact_obs": st.just(True),
        "return_same_td": st.just(True),
        "use_buffers": st.just(False),
        "track_traj_ids": st.just(False),
        "device": st.just("cpu"),
        "exploration_type": st.just(envs.ExplorationType.DETERMINISTIC),
    },
)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:torchrl_ext")
@settings(max_examples=40)
@given(
    env=st.sampled_from(sorted(ENVS)),
    num_envs=st.sampled_from([1, 2, 5, 17]),
    transforms=st.lists(st.sampled_from(sorted(TRANSFORMS)), unique=True, max_size=4),
    policy=st.sampled_from(sorted(POLICIES)),
    steps=st.sampled_from([1, 3, 8, 19]),
    fuse=st.sampled_from([True, "auto"]),
    reset_after=st.integers(0, 6),
    options=OPTIONS,
)
def test_every_key_equals_stock(
    env, num_envs, transforms, policy, steps, fuse, reset_after, options
):
    if {"clip", "scale"} <= set(transforms):  # TorchRL cannot scale a bounded reward.
        transforms = sorted(transforms, key="clip".__eq__)

    def build():
        base = ENVS[env](num_envs)
        wrapped = envs.TransformedEnv(base, envs.Compose(*(TRANSFORMS[t]() for t in transforms)))
        return wrapped, POLICIES[policy](3, base.action_spec.shape[-1])

    def between(collector, index):
        if index == reset_after:
            collector.reset()

    path = "split" if env in ("python", "gym") else "fused"
    extra = {"auto_register_policy_transforms": policy == "recurrent"}
    # Batches of a few steps, each after a reset, would be left to Python for their cost.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ledger, "is_losing", lambda *_: False)
        check_against_stock(build, path, 5, steps, between, fuse, 1e-3, **options, **extra)
