"""`SerialEnv` and `ParallelEnv` over Gym envs, against TorchRL's collector."""

import gymnasium
import pytest
import torch
import workloads
from support.compare import assert_same, check_against_stock
from torchrl import envs
from torchrl.envs import GymEnv, GymWrapper, ParallelEnv, SerialEnv, TransformedEnv

from torchrl_ext.collectors.boundaries import parallel
from torchrl_ext.fusion import costs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:torchrl_ext")]

THROUGH = "each env of the SerialEnv calls a simulator"
INDEXED = {"categorical_action_encoding": True}


def usual(limit=None):
    return [envs.StepCounter(limit), envs.RewardSum(), envs.DoubleToFloat(), envs.InitTracker()]


def transformed(env, transforms):
    return TransformedEnv(env, envs.Compose(*transforms)) if transforms else env


def cartpole():
    return GymEnv("CartPole-v1", **INDEXED)


def cartpoles(count=2, inside=list, outside=list, make=cartpole):
    def build():
        env = SerialEnv(count, lambda: transformed(make(), inside()))
        env = transformed(env, outside())
        env.set_seed(0)
        return env, workloads.discrete_policy()

    return build


def exactly(build, reason=THROUGH, **options):
    options = {"fuse": "exact", "tolerance": 0, "batches": 3, "steps": 16, **options}
    ours, stock = check_against_stock(build, "split", **options)
    assert reason is None or ours.plan.reason == reason
    return ours, stock


def normalised():
    return [*usual(), envs.VecNormV2(["observation"], reduce_batch_dims=True)]


def frames():
    return [envs.CatFrames(2, -1, in_keys=["observation"], out_keys=["frames"])]


CASES = {
    "one bare env": cartpoles(1),
    "inside": cartpoles(inside=lambda: [*usual(7), envs.VecNormV2(["observation"]), *frames()]),
    "outside": cartpoles(outside=normalised),
    "frame skip": cartpoles(inside=lambda: [envs.FrameSkipTransform(2)], outside=usual),
}


@pytest.mark.parametrize("name", CASES)
def test_data_and_the_envs_left_behind_equal_stock(name):
    ours, stock = exactly(CASES[name])
    states = []
    for collector in (ours, stock):
        torch.manual_seed(1)
        start = collector._carrier.exclude("collector")
        states.append(collector.env.rollout(5, auto_reset=False, tensordict=start))
    assert_same(*states, tolerance=0)


def test_any_set_of_envs_may_end_without_a_new_trace():
    ours, _ = exactly(cartpoles(6), steps=40)
    assert ours._planner._loop._account._traces <= 5


def test_the_first_reset_of_each_env_costs_no_trace():
    ours, _ = exactly(cartpoles(4, inside=usual), steps=20)
    assert ours._planner._loop._account._traces <= 6


def test_compiled_with_running_statistics_in_each_env():
    build = cartpoles(inside=lambda: [*usual(), envs.VecNormV2(["observation"], decay=0.9)])
    ours, _ = check_against_stock(build, "split", steps=16, tolerance=1e-3)
    assert ours.plan.compiled
    assert ours.plan.reason == THROUGH


def test_changes_to_one_env_between_batches_are_followed():
    def change(collector, index):
        member = collector.env._envs[1]
        if index == 0:
            member.transform[0].max_steps = 3
            member.transform[-1].loc.add_(1)
        else:
            member.base_env._env = gymnasium.wrappers.TransformReward(
                member.base_env._env, lambda reward: reward + float(torch.rand(()))
            )

    def inside():
        return [*usual(9), envs.ObservationNorm(0.0, 2.0, in_keys=["observation"])]

    exactly(cartpoles(inside=inside), between=change)


class Noisy(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + torch.rand(4).numpy() / 100


def test_a_simulator_may_draw_from_torch():
    exactly(cartpoles(make=lambda: GymWrapper(Noisy(gymnasium.make("CartPole-v1")), **INDEXED)))


class Counting(envs.Transform):
    calls = 0

    def _step(self, tensordict, following):
        self.calls += 1
        return following.set("reward", following["reward"] + self.calls)


def test_python_state_in_one_env_leaves_the_whole_batch_to_python():
    ours, _ = exactly(cartpoles(inside=lambda: [Counting()]), reason=None)
    assert "calls, which is Python state" in ours.plan.reason


def test_options_of_the_collector():
    exactly(cartpoles(), max_frames_per_traj=8, init_random_frames=32, device="cpu")


@pytest.mark.parametrize("outside", [list, usual])
def test_parallel_env(outside, monkeypatch):
    made, original = [], parallel.UnguardedCall
    monkeypatch.setattr(parallel, "UnguardedCall", lambda f: made.append(f) or original(f))

    def build():
        def make():
            return transformed(cartpole(), [] if outside() else usual(9))

        env = transformed(ParallelEnv(2, make, mp_start_method="fork"), outside())
        env.set_seed(0)
        return env, workloads.discrete_policy()

    for collector in exactly(build, reason=None):
        collector.shutdown()
    assert made


def test_gymnasiums_own_envs_are_not_charged_a_look_at_all_objects_each(monkeypatch):
    monkeypatch.setattr(costs, "GLANCE", 0.4)  # As if there were over ten times as many objects.
    ours, _ = check_against_stock(cartpoles(8, usual), "split", 10, 32)
    assert ours.plan.reason == THROUGH
