"""The statistics of an env's wrappers and transforms are part of its policy."""

from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeObservation, TimeAwareObservation
from support import world
from support.runs import run
from torchrl import envs

from torchrl_ext import UsageError, load_policy, wrap_env
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import CPU
from torchrl_ext.envs.scaling import pooled
from torchrl_ext.modules.agent import Policy

RAW = {"model.normalize_observations": False, "model.init": "uniform"}
SCALED = RAW | {"env.kwargs.wrappers": [NormalizeObservation]}
KEY = {"in_keys": ["observation"]}
TRANSFORMS = {
    "VecNorm": lambda: [envs.VecNorm(**KEY)],
    "with the reward": lambda: [envs.VecNorm(["observation", "reward"])],
    "V2 with the reward": lambda: [
        envs.VecNormV2(["observation", "reward"], reduce_batch_dims=True)
    ],
    "VecNormV2": lambda: [envs.VecNormV2(**KEY, reduce_batch_dims=True)],
    "V2 for each env": lambda: [envs.VecNormV2(**KEY)],
    "ObservationNorm": lambda: [envs.ObservationNorm(1.0, 3.0, **KEY)],
    "clipped": lambda: [
        envs.ObservationNorm(1.0, 3.0, **KEY, standard_normal=True),
        envs.ClipTransform(**KEY, low=-0.5, high=0.5),
    ],
}


def batch(num_envs):
    return gymnasium.vector.SyncVectorEnv([world.World] * num_envs)


def transformed(num_envs, device, name):
    return envs.TransformedEnv(wrap_env(batch(num_envs)), envs.Compose(*TRANSFORMS[name]()))


def vector(num_envs, device):
    return gymnasium.wrappers.vector.NormalizeObservation(batch(num_envs))


def each(num_envs, device, kind):
    return getattr(gymnasium.vector, kind)([lambda: NormalizeObservation(world.World())] * num_envs)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("env", "more"),
    [
        *((transformed, {"env.kwargs.name": name}) for name in TRANSFORMS),
        (vector, {}),
        (each, {"env.kwargs.kind": "SyncVectorEnv"}),
        (each, {"env.kwargs.kind": "AsyncVectorEnv"}),
        (world.World, SCALED),
    ],
)
def test_a_loaded_policy_does_on_raw_observations_what_evaluation_did(env, more):
    trained = TrainedRun(Path(run(env, RAW | more)["run_dir"]))
    with closing(trained.env(3, CPU, 0)) as real:
        evaluated = real.rollout(world.STEPS, Policy(trained.agent(real, CPU), 3, True))["action"]
    raw = np.stack([seen[""] for seen in world.World().seen[: world.STEPS]])
    np.testing.assert_allclose(load_policy(trained.path)(raw), evaluated[0].detach(), atol=1e-4)
    assert trained.state["env"]["state"]["scaling"]["entries"]


def single(num_envs, device, name):
    return envs.TransformedEnv(wrap_env(batch(num_envs)), *TRANSFORMS[name]())


@pytest.mark.filterwarnings("ignore", "error:torchrl_ext")
@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "clipped"])
def test_a_transform_is_evaluated_in_training_and_passed_on_to_other_numbers_of_envs(name):
    run(single, RAW | {"env.kwargs.name": name, "eval.every_frames": 16, "run_dir": "source"})
    for algo, key in (("distill", "algo.teacher"), ("ppo", "init_from")):
        assert run(single, {key: "source", "env.num_envs": 3}, algo)["eval_return"] == 0


def serial(num_envs, device, key):
    def one():
        return envs.TransformedEnv(envs.GymWrapper(world.World()), envs.VecNorm([key]))

    return envs.SerialEnv(num_envs, one)


@pytest.mark.filterwarnings("ignore")
def test_statistics_that_cannot_be_saved_are_refused_at_the_start():
    with pytest.raises(UsageError, match="VecNorm lies inside a SerialEnv"):
        run(serial, {"env.kwargs.key": "observation"})
    assert run(serial, {"env.kwargs.key": "reward"})["frames"] == 48


def test_the_statistics_of_several_envs_are_those_of_all_their_frames():
    frames = [np.array([1.0, 2.0, 3.0]), np.array([10.0])]
    saved = [
        {"wrapper": {"obs_rms": {"mean": x.mean(), "var": x.var(), "count": len(x)}}}
        for x in frames
    ]
    for env in pooled(saved):
        assert env["wrapper"]["obs_rms"] == {"mean": 4.0, "var": 12.5, "count": 2.0}


def test_what_cannot_be_deployed_is_said_at_the_start_and_refused():
    wrappers = {"env.kwargs.wrappers": [NormalizeObservation, TimeAwareObservation]}
    with pytest.warns(UserWarning, match="will refuse this run, as TimeAwareObservation changes"):
        folder = run("Pendulum-v1", wrappers)["run_dir"]
    with pytest.raises(UsageError, match="cannot act without its env"):
        load_policy(folder)


@pytest.mark.parametrize(("algo", "key"), [("ppo", "init_from"), ("distill", "algo.teacher")])
@pytest.mark.parametrize("wrappers", [([NormalizeObservation], []), ([], [NormalizeObservation])])
def test_a_source_is_refused_in_an_env_that_scales_otherwise(algo, key, wrappers):
    first, second = (RAW | {"env.kwargs.wrappers": each} for each in wrappers)
    run(world.World, first | {"run_dir": "source"})
    with pytest.raises(UsageError, match="scales observations by statistics"):
        run(world.World, second | {key: "source"}, algo)


def test_a_teachers_statistics_stay_still_also_after_a_resume():
    run(world.World, SCALED | {"run_dir": "teacher"})
    seen = []
    keep = [lambda iteration: seen.append(iteration.batch["observation"].clone())]
    for frames in (32, 64):
        more = {"algo.teacher": "teacher", "run_dir": "run", "total_frames": frames}
        run(world.World, more, "distill", callbacks=keep)
    assert len(seen) == 4 and all(torch.equal(each, seen[0]) for each in seen)
