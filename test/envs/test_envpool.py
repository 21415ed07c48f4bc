from contextlib import closing

import pytest
import torch
from support.contract import Contract, classic

from torchrl_ext import SyncDataCollector, make_env, train, wrap_env
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.devices import CPU
from torchrl_ext.training.episodes import Episodes

pytestmark = [pytest.mark.extra("envpool"), pytest.mark.filterwarnings("error:torchrl_ext")]


def pool(count, **options):
    import envpool

    return envpool.make("CartPole-v1", "gymnasium", num_envs=count, max_episode_steps=12, **options)


class TestEnvPool(Contract):
    @pytest.fixture(params=["make_env", "wrap_env"])
    def case(self, request):
        if request.param == "wrap_env":
            return classic(lambda n, seed: wrap_env(pool(n), seed=seed))
        return classic(
            lambda n, seed: make_env("envpool:CartPole-v1", n, seed=seed, max_episode_steps=12)
        )


def test_making_and_seeding_a_pool_is_quiet(recwarn):
    make_env("envpool:Pendulum-v1", 2, seed=0).rollout(2)
    assert not [each for each in recwarn if each.category is UserWarning]


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "HalfCheetah-v5", "Pong-v5"])
def test_steps_equal_those_of_the_bare_pool(name):
    import envpool

    ours, bare = (envpool.make(name, "gymnasium", num_envs=3, seed=5) for _ in range(2))
    data = wrap_env(ours).rollout(6)
    bare.reset()
    for step in data.unbind(1):
        seen = step["next", "observation"]
        assert torch.equal(seen, torch.tensor(bare.step(step["action"].numpy())[0]).to(seen))


@pytest.mark.parametrize("patched", [False, True])
def test_only_a_pools_own_step_goes_unwatched(patched):
    """A step that the user has replaced may draw from torch, between the draws of the policy."""

    def collect(fuse):
        simulator = pool(4)
        if patched:
            step = simulator.step
            simulator.step = lambda action: step(action * (torch.rand(4) < 0.8).numpy())
        env = wrap_env(simulator)
        collector = SyncDataCollector(env, frames_per_batch=400, total_frames=800, fuse=fuse)
        collector.set_seed(0)
        assert (env.is_unguarded(), collector.plan.path) == (
            not patched,
            "split" if fuse else "stock",
        )
        return [*collector]

    for fast, plain in zip(collect(True), collect(False), strict=True):
        assert (fast == plain).all()


def test_mujoco_with_info_is_the_same_in_workers():
    rollouts = []
    for workers in (0, 2):
        options = {"info_keys": ["x_velocity"], "max_episode_steps": 4, "num_workers": workers}
        with closing(make_env("envpool:HalfCheetah-v5", 3, seed=0, **options)) as env:
            torch.manual_seed(0)
            rollouts.append(data := env.rollout(10, break_when_any_done=False))
    cost = 0.1 * data["action"].square().sum(-1, keepdim=True)
    torch.testing.assert_close(data["next", "info", "x_velocity"] - cost, data["next", "reward"])
    assert data["observation"].dtype is torch.float32 and (rollouts[0] == data).all()


def test_the_atari_preset_trains_on_images(tmp_path):
    small = {"env.num_envs": 2, "rollout_steps": 16, "total_frames": 64, "run_dir": tmp_path}
    summary = train("ppo/atari", {**small, "eval": {"episodes": 2, "max_steps": 20}})
    assert (summary["collector_path"], summary["eval_length"]) == ("split", 20)
    assert make_env("envpool:Breakout-v5").reset()["observation"].dtype is torch.uint8


def test_returns_are_of_the_scores_that_a_pool_clips():
    def collect(**options):
        with closing(make_env("envpool:SpaceInvaders-v5", 2, seed=0, **options)) as env:
            collector = ResumableCollector(env, None, CPU, 300, True)
            collector.restart(0)
            batch = collector.rollout()
            return batch["next", "reward"].max(), Episodes(2, CPU.torch).advance(batch)[0]

    most, sums = collect()
    for workers in (0, 2):
        clipped, own = collect(reward_clip=True, num_workers=workers)
        assert most > clipped == 1 and torch.equal(own, sums)


def test_episodes_of_one_life_are_named():
    env = make_env("envpool:Breakout-v5", episodic_life=True)
    with pytest.warns(UserWarning, match="episodic_life .* not of a whole game"):
        ResumableCollector(env, None, CPU, 2, False, total_frames=2).shutdown()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="Did you mean 'Pong-v5'"):
        make_env("envpool:Pongg-v5")
    with pytest.raises(ValueError, match="gravity"):
        make_env("envpool:CartPole-v1", gravity=1)
    with pytest.raises(ValueError, match="batch_size equal"):
        wrap_env(pool(4, batch_size=2))
