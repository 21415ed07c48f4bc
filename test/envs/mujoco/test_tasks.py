"""`mujoco:` envs against Gymnasium's, and a task on a model of the user's."""

import re
import sys
from ctypes.util import find_library
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support.launch import ROOT, finish, start
from support.runs import run, until_return

from torchrl_ext import SyncDataCollector, UsageError, load_policy, make_env, train

pytest.importorskip("mujoco.batch", exc_type=ImportError)  # mjlab pins an older MuJoCo.
from torchrl_ext.envs.mujoco import MuJoCoEnv
from torchrl_ext.envs.mujoco.tasks import TASKS

OTHER_SETTINGS = [
    ("HalfCheetah", {"exclude_current_positions_from_observation": False, "frame_skip": 3}),
    ("Hopper", {"terminate_when_unhealthy": False, "healthy_reward": 2, "ctrl_cost_weight": 1}),
    ("Walker2d", {"xml_file": "walker2d.xml", "healthy_z_range": [1.1, 2]}),
    ("Ant", {"include_cfrc_ext_in_observation": False, "main_body": "aux_1"}),
    ("Humanoid", {"include_cvel_in_observation": False, "contact_cost_range": [0.01, 0.02]}),
]


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in TASKS), *OTHER_SETTINGS])
def test_whole_episodes_are_those_of_gymnasium(name, settings):
    settings = {"max_episode_steps": 150 if settings else 1000, **settings}
    keys = list(make_env(f"mujoco:{name}", **settings).info())
    ours = make_env(f"mujoco:{name}", 2, seed=0, info_keys=keys, **settings)
    theirs = gymnasium.make(f"{name}-v5", **settings)
    assert np.array_equal(ours.action_spec.low[1], theirs.action_space.low)
    data, ends, steps = ours.reset(), 0, 0
    while not ends or (ends < 3 and steps < 200):
        if not ours.steps[1]:
            theirs.reset()
            theirs.unwrapped.set_state(ours.data.qpos[1].numpy(), ours.data.qvel[1].numpy())
            first = theirs.unwrapped._get_obs()
            np.testing.assert_allclose(data["observation"][1], first, 1e-6, 1e-6)
        stepped, data = ours.step_and_maybe_reset(ours.rand_action(data))
        after = stepped["next"][1]
        observation, reward, terminated, truncated, info = theirs.step(stepped["action"][1].numpy())
        np.testing.assert_allclose(after["observation"], observation, 1e-6, 1e-6)
        np.testing.assert_allclose(after["reward"], reward, 1e-5, 1e-5)
        for key in keys:
            np.testing.assert_allclose(after["info", key], info[key], 1e-5, 1e-5)
        assert (after["terminated"].item(), after["truncated"].item()) == (terminated, truncated)
        ends, steps = ends + (terminated or truncated), steps + 1


@pytest.mark.parametrize("name", TASKS)
def test_episodes_begin_with_the_spread_of_gymnasium(name):
    (ours := make_env(f"mujoco:{name}", 200, seed=0)).reset()
    theirs, starts = gymnasium.make(f"{name}-v5").unwrapped, []
    for seed in range(200):
        theirs.reset(seed=seed)
        starts.append(theirs.state_vector())
    state, starts = torch.cat([ours.data.qpos, ours.data.qvel], 1).numpy(), np.array(starts)
    np.testing.assert_allclose(state.std(0), starts.std(0), rtol=0.25)
    assert (abs(state.mean(0) - starts.mean(0)) < starts.std(0) / 2).all()


def example_task():
    page = (ROOT / "docs/mujoco.md").read_text()
    for language, name in (("xml", "cart.xml"), ("py", "task.py")):
        Path(name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    return "py:task.py:Swing"


@pytest.mark.parametrize("name", ["mujoco:Hopper", "mujoco:Ant", "own"])
def test_fused_it_gives_what_it_does_plainly(name):
    name, batches = example_task() if name == "own" else name, []
    for fuse in (False, "exact", True):
        env = make_env(name, 3, seed=0, max_episode_steps=12)
        collector = SyncDataCollector(env, frames_per_batch=3 * 40, fuse=fuse)
        collector.set_seed(0)
        batches.append(next(iter(collector)).clone())
        assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason
    plain, exact, compiled = batches
    assert (exact == plain).all() and plain["next", "done"].any()
    for key in ("observation", "reward"):
        torch.testing.assert_close(compiled["next", key], plain["next", key], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["mujoco:Ant", "own"])
def test_a_run_resumes_bit_for_bit(name):
    name = example_task() if name == "own" else name
    settings = {"fuse": True, "algo.lr_schedule": "constant", "env.kwargs.max_episode_steps": 10}
    run(name, {**settings, "run_dir": "run"})
    resumed, unbroken = (
        run(name, {**settings, "total_frames": 96, "run_dir": n}) for n in ("run", "b")
    )
    assert resumed["collector_path"] == "fused"
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


def test_each_world_simulates_with_its_own_model_fields():
    env = make_env(example_task(), 3, seed=0)
    data = env.reset()
    masses = env.data.body_mass[:, 1].clone()
    env.data.qpos[:], env.data.qvel[:] = 0, 0
    env.step(data.set("action", torch.ones(3, 1)))
    assert len(masses.unique()) == 3
    assert torch.equal(env.data.qvel[:, 0].argsort(), masses.argsort(descending=True))


class Placed(MuJoCoEnv):
    max_episode_steps, seen = 3, "moved"

    def randomize(self):
        self.data.qpos = self.uniform(self.data.qpos)
        self.data.qvel = 0.5

    def observe(self):
        return {self.seen: self.data.qpos - self.before.qpos, "speed": self.data.qvel}

    def score(self, action):
        return self.data.qpos[:, 0], self.data.time.flatten() < 0


@pytest.mark.parametrize("fuse", [False, True])
def test_assigning_to_a_field_reaches_the_physics_and_before_follows_a_reset(fuse):
    example_task()
    env = Placed(2, xml_file="cart.xml")
    collector = SyncDataCollector(env, frames_per_batch=24, fuse=fuse)
    batch = next(iter(collector))
    assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason
    assert (batch["speed"][:, ::3] == 0.5).all() and not batch["moved"][:, ::3].any()
    assert (batch["next", "moved"][:, ::3] > 0).all()
    with pytest.raises(AttributeError, match="'xpos'. List it in data_fields"):
        env.data.xpos = 0
    with pytest.raises(UsageError, match="'reward' itself"):
        Placed(2, xml_file="cart.xml", seen="reward")


@pytest.mark.parametrize("name", ["HalfCheetah", "Ant"])
def test_a_world_that_diverges_is_named_and_reset_alone(name):
    sound, env = (make_env(f"mujoco:{name}", 3, seed=0) for _ in range(2))
    data = sound.rand_action(sound.reset())
    env.reset()
    env.data.qvel[1] = 1e9
    with pytest.warns(UserWarning, match=r"worlds \[1\] diverged"):
        stepped, following = env.step_and_maybe_reset(data.clone())
    after = stepped["next"]
    assert after["terminated"].flatten().tolist() == [False, True, False] and not after["reward"][1]
    assert (after[::2] == sound.step(data)["next"][::2]).all()
    assert following["observation"].abs().max() < 100
    assert not env.step(env.rand_action(following))["next", "done"].any()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Hoper", {}, "Did you mean 'Hopper'"),
        ("Hopper", {"healthy_rewrd": 1}, "takes no 'healthy_rewrd'. Did you mean 'healthy_reward'"),
        ("Hopper", {"frame_skip": 0}, "at least 1"),
        ("Hopper", {"xml_file": "./absent.xml"}, "no MJCF file"),
        ("Hopper", {"xml_file": "./bad.xml"}, "cannot load bad.xml.*line"),
        ("Hopper", {"model_fields": ["body_mas"]}, "Did you mean 'body_mass'"),
        ("Hopper", {"info_keys": ["speed"]}, "no info 'speed'.*x_velocity"),
        ("Hopper", {"num_workers": 1}, "workers"),
        ("Ant", {"main_body": "nose"}, "is no body"),
    ],
)
def test_a_mistake_is_named(name, settings, message):
    Path("bad.xml").write_text("<mujoco><world/></mujoco>")
    with pytest.raises(UsageError, match=f"(?i){message}"):
        make_env(f"mujoco:{name}", **settings)


def test_a_mujoco_without_batch_is_named(monkeypatch):
    monkeypatch.delattr("mujoco.batch")
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    for module in ("mujoco", "mujoco.env", "mujoco.physics", "mujoco.tasks"):
        monkeypatch.delitem(sys.modules, f"torchrl_ext.envs.{module}")
    with pytest.raises(UsageError, match="has no mujoco.batch: pip install"):
        make_env("mujoco:Hopper")


@pytest.mark.slow
def test_a_policy_gets_its_return_in_gymnasium():
    settings = {"env.name": "mujoco:InvertedPendulum", "total_frames": 50_000, "run_dir": "run"}
    settings |= {"algo.lr": 2e-3, "eval.episodes": 10, "device": "cpu"}
    summary = train("ppo", {**settings, **until_return(1000, 10_000)})
    policy, env = load_policy("run"), gymnasium.make("InvertedPendulum-v5")

    def play(seed):
        observation, ended, total = env.reset(seed=seed)[0], (), 0
        while not any(ended):
            observation, reward, *ended, _ = env.step(policy(observation))
            total += reward
        return total

    assert summary["eval_return"] == 1000
    assert any(play(seed) == 1000 for seed in range(3))  # It has only just learnt to balance.


@pytest.mark.slow
@pytest.mark.skipif(not find_library("OSMesa"), reason="draws with libosmesa6")
def test_an_episode_is_filmed(tmp_path):
    import imageio.v2 as imageio

    run("mujoco:Hopper", {"run_dir": "run"})
    film = "eval", "run", "eval.max_steps=3", "--video", "film.gif"
    finish(start(tmp_path, "-m", "torchrl_ext", *film, MUJOCO_GL="osmesa"))
    assert imageio.mimread("film.gif")[0].std() > 5
