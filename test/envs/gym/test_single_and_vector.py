import os
import signal
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import vector as wrappers
from support.compare import assert_same
from support.contract import Contract, classic, collect

from torchrl_ext import SyncDataCollector, make_env, train, wrap_env
from torchrl_ext.runs.tables import read_rows

SHORT = {"max_episode_steps": 12}


def vector(count, kind="sync", wrappers=(), **options):
    return gymnasium.make_vec("CartPole-v1", count, kind, options, list(wrappers), **SHORT)


class Reusing(gymnasium.ObservationWrapper):
    def observation(self, observation):
        self.buffer = getattr(self, "buffer", observation.copy())
        self.buffer[:] = observation
        return self.buffer


ENVS = {
    "list": lambda n: [Reusing(gymnasium.make("CartPole-v1", **SHORT)) for _ in range(n)],
    "make_vec's defaults": lambda n: gymnasium.make_vec("CartPole-v1", n, **SHORT),
    **{
        mode: partial(vector, autoreset_mode=mode, copy=False)
        for mode in ("NextStep", "SameStep", "Disabled")
    },
    "subprocesses": partial(vector, kind="async", context="fork"),
    "vector wrappers": lambda n: wrappers.RecordEpisodeStatistics(
        wrappers.ClipReward(vector(n), 0, 1)
    ),
}


@pytest.mark.filterwarnings("error:torchrl_ext")
class TestGymnasium(Contract):
    @pytest.fixture(params=["make_env", *ENVS])
    def case(self, request):
        if request.param == "make_env":
            return classic(lambda n, seed: make_env("CartPole-v1", n, seed=seed, **SHORT))
        return classic(lambda n, seed: wrap_env(ENVS[request.param](n), seed=seed))


def test_workers_give_the_same_data_and_a_dead_one_is_an_error():
    def make(count, seed, workers):
        return make_env("CartPole-v1", count, seed=seed, num_workers=workers, **SHORT)

    alone, divided = (collect(classic(partial(make, workers=n)), fuse=True) for n in (0, 2))
    assert_same(divided, alone, 0)
    env = make_env("gym:support.tasks:Fatal-v0", 2, num_workers=1)
    with pytest.raises(RuntimeError, match="worker 0 has died"):
        env.rollout(3)
    assert env.is_closed


def test_a_dead_worker_of_a_vector_env_is_an_error():
    env = wrap_env(inner := vector(2, "async", context="fork"))
    data = env.reset()
    os.kill(inner.processes[1].pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="has died"):
        env.rand_step(data)
    assert not any(process.is_alive() for process in inner.processes)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled", "entry point", "single"])
def test_info_belongs_to_its_step(mode):
    def make(count, seed):
        record = gymnasium.wrappers.RecordEpisodeStatistics
        if mode == "single":
            options = {"wrappers": [record], "info_keys": ["episode.l"], **SHORT}
            return make_env("CartPole-v1", count, seed=seed, **options)
        if mode == "entry point":
            env = wrappers.RecordEpisodeStatistics(ENVS["make_vec's defaults"](count))
        else:
            env = vector(count, wrappers=[record], autoreset_mode=mode)
        return wrap_env(env, seed=seed, info_keys=["episode.l"])

    data = collect(classic(make), fuse=True)
    done, ids = data["next", "done"], data["collector", "traj_ids"]
    assert torch.equal(data["next", "has_info", "episode.l"], done)
    assert not data["has_info", "episode.l"].any()
    lengths = ids.flatten().bincount()[ids[done[..., 0]]]
    assert data["next", "info", "episode.l"][done].tolist() == lengths.tolist()


def test_normalising_wrappers_keep_their_state_through_other_envs_resets():
    def make(count, seed):
        made.append(wrappers.NormalizeReward(wrappers.NormalizeObservation(vector(count)), gamma=1))
        return wrap_env(made[-1], seed=seed)

    made = []
    data = collect(classic(make), fuse=True)
    ids = data["collector", "traj_ids"]
    running = (ids == ids[:, -1:]).sum(1) * ~data["next", "done"][:, -1, 0]
    np.testing.assert_allclose(made[0].accumulated_reward, running)


@pytest.mark.parametrize("task", ["Groups", "Picture"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_env_gives_what_its_single_envs_do(task, mode):
    name = f"support.tasks:{task}-v0"
    inner = gymnasium.make_vec(name, 3, vector_kwargs={"autoreset_mode": mode})
    rollouts = []
    for env in (wrap_env(inner, seed=0), make_env(f"gym:{name}", 3, seed=0)):
        torch.manual_seed(0)
        rollouts.append(env.rollout(6, break_when_any_done=False))
    assert_same(*rollouts, 0)


def test_info_arrays_need_their_shape():
    with closing(make_env("Taxi-v4", 2, info_keys={"action_mask": [6]})) as env:
        assert env.reset()["info", "action_mask"].sum(1).min() >= 1
    with pytest.raises(ValueError, match="give its shape"):
        make_env("Taxi-v4", 2, info_keys=["action_mask"]).reset()


def test_info_is_logged_and_hidden_from_the_policy(tmp_path):
    settings = {
        "env": {"name": "HalfCheetah-v5", "num_envs": 2, "info_keys": ["x_velocity", "absent"]},
        **{"rollout_steps": 8, "total_frames": 16, "eval.max_steps": 1, "run_dir": tmp_path},
    }
    with pytest.warns(UserWarning, match="never gave the info 'absent'"):
        train("ppo", settings)
    (row,) = read_rows(tmp_path / "metrics.csv")
    assert float(row["info/x_velocity"]) != 0 and row["info/absent"] == ""
    agent = torch.load(next((tmp_path / "checkpoints").iterdir()))["policies"]["main"]["weights"]
    assert agent["actor.layers.0.weight"].shape[1] == 17


class Deaf(gymnasium.vector.VectorEnv):
    """It resets every env, whatever the mask."""

    def __init__(self):
        self.inner, self.num_envs = vector(2), 2
        for name in ("action_space", "single_action_space", "single_observation_space", "step"):
            setattr(self, name, getattr(self.inner, name))

    def reset(self, *, seed=None, options=None):
        return self.inner.reset()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wrap_env(Deaf()), "Deaf cannot reset some envs alone"),
        (lambda: wrap_env([gymnasium.make("CartPole-v1")] * 2), "same env twice"),
        (lambda: wrap_env(vector(2), num_envs=3), r"batch size \[2\]"),
        (lambda: wrap_env("CartPole-v1"), "A str is not an env"),
        (
            lambda: make_env("torch:CartPole", 2, num_workers=1),
            "Only gym:, envpool: and pettingzoo:",
        ),
        (lambda: make_env("CartPole-v1", 2, num_workers=3), "3 workers cannot share 2"),
        (lambda: make_env("CartPole-v1", info_keys="x"), "list of names"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("change", ["nothing", "its step", "a wrapper"])
def test_a_single_env_that_begins_to_draw_from_torch_gives_the_plain_data(change):
    """Gymnasium's own env is stepped unwatched, but only for as long as it is Gymnasium's own."""

    def batches(fuse):
        env = make_env("CartPole-v1", 1)
        collector = SyncDataCollector(env, frames_per_batch=100, fuse=fuse)
        collector.set_seed(0)
        found, inner = [collector.next() for _ in range(3)], env.envs[0]
        if change == "its step":
            step = inner.unwrapped.step
            inner.unwrapped.step = lambda action: step(action * (torch.rand(()).item() < 0.8))
        if change == "a wrapper":
            env.envs[0] = gymnasium.wrappers.TransformReward(inner, lambda _: torch.rand(()).item())
        found += [collector.next() for _ in range(3)]
        assert collector.plan.path == ("split" if fuse else "stock")
        return found

    for fast, plain in zip(batches(True), batches(False), strict=True):
        assert (fast == plain).all()
