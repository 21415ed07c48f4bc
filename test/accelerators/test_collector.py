"""The collector on cards: values, placement, and how often the host is involved."""

import gc
import itertools

import pytest
import torch
import workloads
from support import npu
from support.compare import assert_same, collect
from support.envs import Counted, LateBranch, Steady, Ticking, gaussian_policy, linear_policy
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import DoubleToFloat, GymEnv, StepCounter, TransformedEnv, VmasEnv

from torchrl_ext import SyncDataCollector, make_env, resolve_device
from torchrl_ext.devices import accelerator

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]


def builder(cls, device="cpu"):
    return lambda: (TransformedEnv(cls(5, device), StepCounter()), linear_policy())


def compare(cls, env_device, batches=3, steps=8, between=None, **options):
    _, expected = collect(Collector, builder(cls), batches, steps, between, device="cpu")
    build = builder(cls, env_device)
    ours, actual = collect(
        SyncDataCollector, build, batches, steps, between, env_device=env_device, **options
    )
    for mine, theirs in zip(actual, expected, strict=True):
        assert_same(mine.to("cpu", non_blocking=False), theirs)
    return ours, actual


@pytest.mark.also_simulated
@pytest.mark.parametrize("path", ["fused", "split", "stock"])
@pytest.mark.parametrize("mix", ["hhc", "hch", "hcc", "chh", "chc", "cch", "ccc"])
def test_every_mix_of_env_policy_and_storing_device(card, mix, path):
    env, policy, storing = (card.torch if place == "c" else torch.device("cpu") for place in mix)
    cls = Ticking if path == "split" else Steady
    ours, batches = compare(
        cls, env, policy_device=policy, storing_device=storing, fuse=path != "stock"
    )
    assert ours.plan.path == path
    assert {value.device for value in batches[-1].values(True, True)} == {storing}


@pytest.mark.also_simulated
def test_vmas_on_the_host_with_the_policy_on_a_card(card):
    pytest.importorskip("vmas")

    def build():
        env = VmasEnv("simple", num_envs=4, max_steps=15, seed=0, device="cpu")
        network = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.Tanh())
        keys = [("agents", "observation")], [("agents", "action")]
        network(env.observation_spec[keys[0][0]].zero())
        return env, TensorDictModule(network, *keys)

    def stagger(collector, index):
        collector.env.steps[index] += 3

    _, expected = collect(Collector, build, 3, 12, stagger, device="cpu")
    options = {"policy_device": card.torch, "storing_device": card.torch, "fuse": True}
    ours, actual = collect(SyncDataCollector, build, 3, 12, stagger, **options)
    for mine, theirs in zip(actual, expected, strict=True):
        assert_same(mine.to("cpu", non_blocking=False), theirs)
    assert ours.plan.path == "fused"
    ended = torch.cat(expected, 1)["next", "done"]
    assert (ended.any(0) & ~ended.all(0)).any()


@pytest.mark.stand_in
def test_two_cards():
    compare(Steady, "cuda:0", policy_device="cuda:1", storing_device="cpu", fuse=True)


@pytest.mark.parametrize(
    ("cls", "remark"), [(LateBranch, "whole step"), (Counted, "needs the host")]
)
def test_branches_and_sizes_that_depend_on_values(card, cls, remark):
    ours, _ = compare(cls, card.torch, steps=20, device=card, fuse=True)
    assert ours.plan.path == "fused" and remark in ours.plan.reason


@pytest.mark.parametrize("env_on_card", [True, False])
def test_new_weights_reach_the_copy_and_its_graph(card, env_on_card):
    def between(collector, index):
        weights = TensorDict.from_module(linear_policy()).data.apply(lambda x: x * 0 + index / 4)
        collector.update_policy_weights_(weights)

    options = {"policy_device": card, "storing_device": "cpu", "fuse": True}
    compare(Steady, card.torch if env_on_card else "cpu", between=between, **options)


@pytest.mark.parametrize("fuse", [True, False])
def test_random_frames_with_the_policy_elsewhere(card, fuse):
    options = {"env_device": card, "policy_device": "cpu", "storing_device": "cpu", "fuse": fuse}
    _, batches = collect(
        SyncDataCollector, builder(Steady, card.torch), 3, 6, init_random_frames=60, **options
    )
    assert all(batch["action"].abs().max() <= 1 for batch in batches)


@pytest.mark.also_simulated
def test_a_simulator_writes_weights_that_it_was_given_after_the_traces(card):
    class Trains(Ticking):
        weight = None

        def reward(self):
            if self.weight is not None and self.ticks == 19:
                self.weight.mul_(0.5)
            return super().reward()

    def hand_over(collector, index):
        if index == 1:
            collector.env.base_env.weight = collector.policy.module[0].weight.data

    def build():
        return TransformedEnv(Trains(), StepCounter()), linear_policy().to(device)

    device = "cpu"
    _, expected = collect(Collector, build, 3, 8, hand_over, device="cpu")
    device, options = card.torch, {"env_device": "cpu", "storing_device": "cpu", "fuse": True}
    ours, actual = collect(SyncDataCollector, build, 3, 8, hand_over, policy_device=card, **options)
    assert ours.plan.path == "split"
    assert_same(actual[-1], expected[-1])


@pytest.mark.also_simulated
def test_a_simulator_writes_only_its_own_copy_of_an_action_from_a_card(card):
    class Scales(Ticking):
        def push(self, action):
            super().push(action.mul_(0.5))

    options = {"policy_device": card.torch, "env_device": "cpu", "storing_device": "cpu"}
    _, expected = collect(Collector, builder(Scales), 1, 8, no_cuda_sync=True, **options)
    _, actual = collect(SyncDataCollector, builder(Scales), 1, 8, fuse=True, **options)
    assert_same(actual[0], expected[0])


def gym_env(name):
    env = GymEnv(name)
    env.set_seed(0)
    return env


@pytest.mark.also_simulated
@pytest.mark.parametrize("fuse", [True, False])
def test_a_float64_simulator_with_the_policy_on_a_card(card, fuse):
    pytest.importorskip("mujoco")

    def build(cast):
        env = gym_env("HalfCheetah-v5")
        return TransformedEnv(env, DoubleToFloat()) if cast else env, linear_policy(17, 6)

    _, expected = collect(Collector, lambda: build(True), 2, 6, device="cpu")
    options = {"policy_device": card, "env_device": "cpu", "storing_device": "cpu", "fuse": fuse}
    _, actual = collect(SyncDataCollector, lambda: build(card.supports_float64), 2, 6, **options)
    assert_same(actual[-1], expected[-1], 1e-3)


@pytest.mark.also_simulated
def test_a_replayed_graph_draws_new_numbers_that_a_seed_reproduces(card):
    def run():
        policy = gaussian_policy(3, 1)
        (
            torch.nn.init.zeros_(policy[0].module[0].weight),
            torch.nn.init.zeros_(policy[0].module[0].bias),
        )
        env = make_env("torch:Pendulum", 3, card, max_episode_steps=4)
        collector = SyncDataCollector(env, policy, frames_per_batch=36, device=card, fuse=True)
        collector.set_seed(1)
        batch = torch.cat(list(itertools.islice(collector, 3)), -1).to("cpu", non_blocking=False)
        assert collector.plan.reason == "the whole step runs as one graph"
        return batch["action"], batch["observation"][:, ::4, 2]

    for first, second in zip(run(), run(), strict=True):
        assert first.unique().numel() == first.numel()
        assert torch.equal(first, second)


def steady_counts(collector, counts, warm=3):
    batches = iter(collector)
    for _ in range(warm):
        next(batches)
    counts.clear()
    next(batches)
    return {name: count for name, count in counts.items() if count}


@pytest.mark.stand_in
def test_a_fused_rollout_is_replays_and_nothing_else(card, counts):
    def count(steps):
        env, policy = workloads.cartpole(8, card.torch), workloads.discrete_policy()
        collector = SyncDataCollector(
            env, policy, frames_per_batch=8 * steps, device=card, fuse=True
        )
        return steady_counts(collector, counts, 2)

    short, long = count(16), count(32)
    assert (short.pop("replays"), long.pop("replays")) == (2, 4)
    # Before each replay, torch gives the graph its generator's seed and offset.
    assert long.pop("launches") - short.pop("launches") == 2 * (4 - 2)
    # The steps taken, the next id, the NaN check.
    assert short == long == {"downloads": 3, "synchronisations": 3}


@pytest.mark.simulated
@pytest.mark.parametrize("storing", ["cpu", "npu:1"])
def test_a_split_step_is_one_upload_one_replay_and_one_download(card, storing, counts):
    def count(steps):
        env, policy = make_env("Pendulum-v1", 4), workloads.continuous_policy()
        options = {
            "policy_device": card,
            "env_device": "cpu",
            "storing_device": storing,
            "fuse": True,
        }
        collector = SyncDataCollector(env, policy, frames_per_batch=4 * steps, **options)
        return steady_counts(collector, counts)

    short, long = count(5), count(15)
    per_step = {name: (long[name] - short[name]) / 10 for name in long if long[name] != short[name]}
    assert per_step.pop("launches") <= 8 and per_step.pop("synchronisations") == 1
    assert per_step == {"uploads": 1, "replays": 1, "downloads": 1, "event syncs": 1}
    assert "device syncs" not in long and "stream syncs" not in long


@pytest.mark.simulated
def test_the_data_go_wrong_when_the_wait_is_taken_out(card, monkeypatch):
    monkeypatch.setattr(accelerator.AcceleratorEvent, "synchronize", lambda self: None)
    with pytest.raises((AssertionError, RuntimeWarning, RuntimeError)):
        compare(Ticking, "cpu", policy_device=card, storing_device="cpu", fuse=True)
    for stream in npu._streams:
        stream.late.clear()


@pytest.mark.stand_in
def test_card_memory_does_not_grow_with_a_batch_stored_on_the_host(card, counts):
    def peak(steps):
        options = {"device": card, "storing_device": "cpu", "fuse": True}
        collector = SyncDataCollector(
            *builder(Steady, card.torch)(), frames_per_batch=5 * steps, **options
        )
        steady_counts(collector, counts)  # A capture's trial takes memory once.
        gc.collect()
        torch.cuda.reset_peak_memory_stats(card.torch)
        before = torch.cuda.memory_allocated(card.torch)
        collector.rollout()
        return torch.cuda.max_memory_allocated(card.torch) - before

    assert peak(96) == peak(32)


@pytest.mark.stand_in
def test_a_failed_capture_runs_uncaptured_and_says_why(card, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("this driver has no graphs")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", refuse)
    ours, _ = compare(Steady, card.torch, device=card, fuse=True)
    assert "capture failed (this driver has no graphs)" in ours.plan.reason


@pytest.mark.simulated
def test_a_device_without_graphs_or_pinned_memory_as_mps_is(card, monkeypatch, counts):
    monkeypatch.setattr(type(resolve_device(card)), "can_capture", False)
    monkeypatch.setattr(type(card), "can_pin", False)
    compare(Steady, card.torch, device=card, fuse=True)
    compare(Ticking, "cpu", policy_device=card, storing_device="cpu", fuse=True)
    assert not counts["replays"] and not counts["downloads"]
