"""What an iteration does beside stepping and updating: its values on a card, and its cost."""

import gc
from contextlib import closing

import pytest
import torch
from support.launch import finish, torchrun
from support.tasks import Picture
from torchrl.envs import InitTracker, TransformedEnv

from torchrl_ext import make_env, wrap_env
from torchrl_ext.algorithms.minibatches import draw_order_
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.devices import CPU
from torchrl_ext.devices.host_copies import Download
from torchrl_ext.distributed import Ranks
from torchrl_ext.errors import RunError
from torchrl_ext.training.episodes import Episodes
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]


def short(name):
    return TransformedEnv(make_env(f"torch:{name}", 6, seed=0, max_episode_steps=4), InitTracker())


def on_host(tensors):
    return {key: value.cpu() for key, value in tensors.items()}


@pytest.mark.also_simulated
@pytest.mark.parametrize(
    ("make", "model", "fuse", "more"),
    [
        (lambda: short("Pendulum"), {}, True, {"minibatches": 9}),
        (lambda: short("CartPole"), {"recurrent": "gru", "recurrent_size": 4}, True, {}),
        (lambda: short("Pendulum"), {}, False, {"normalize_rewards": False}),
        (lambda: wrap_env([Picture() for _ in range(6)], seed=0), {}, False, {}),
    ],
    ids=["mlp", "gru", "unfused", "images"],
)
def test_advantages_and_statistics_are_the_cpus(card, make, model, fuse, more):
    env, config = make(), PPOConfig(**{"epochs": 2, "minibatches": 2, **more})

    def build(device, fuse):
        torch.manual_seed(0)
        network = ModelConfig(hidden=[8], **model)
        return PPO.for_run(env, config, network, Ranks(device), total_updates=1, fuse=fuse)

    def prepare(ppo, batch):
        preparation = ppo._preparation
        preparation.begin(batch)
        numbers = preparation.finish(batch, ppo.optimizer.lr[None])
        statistics = ppo.agent.observations, preparation.return_scale
        states = [on_host(each.state_dict()) for each in statistics]
        return (
            on_host(preparation.minibatches.data),
            on_host(ppo.rank_state_dict()),
            states,
            numbers,
        )

    plain, orders = build(CPU, False), []
    collector = ResumableCollector(env, plain.policy, CPU, 7, fuse=False)
    with card.activate(), torch.no_grad():
        ppo = build(card, fuse)
        for index in range(3):
            batch = collector.rollout()
            for role, hidden_state in plain.policy.hidden_states.items():
                ppo.policy.hidden_states[role].copy_(hidden_state)
            if index == 1 and (final := batch["next"].get("observation")).is_floating_point():
                final.masked_fill_(batch["next", "done"], torch.nan)  # As if the env gave none.
            actual = prepare(ppo, batch.to(card.torch, non_blocking=False))
            torch.testing.assert_close(actual, prepare(plain, batch), rtol=1e-3, atol=1e-3)
            orders.append(ppo._minibatches._order.cpu().clone())
    assert ppo._preparation._graph._updates.fused == fuse
    assert orders[0].shape == plain._minibatches._order.shape
    epochs = torch.stack(orders).view(6, -1).tolist()
    assert all(len(set(rows)) == len(rows) for rows in epochs)
    assert len(set(map(tuple, epochs))) >= 5


@pytest.mark.also_simulated
def test_shuffling_is_fair_where_keys_are_equal_and_to_rows_left_over(card):
    rows = 1_000_003  # Some 30,000 of their float32 keys equal another.
    order = torch.zeros(4, rows // 4, dtype=torch.int64, device=card.torch)
    draw_order_(order, rows, 1)
    order = order.cpu()
    assert order.flatten().bincount(minlength=rows).max() == 1 and order.max() < rows
    assert ((order.double().mean(1) / rows - 0.5).abs() < 0.003).all()

    order = torch.zeros(2 * 2000, 2, dtype=torch.int64, device=card.torch)
    draw_order_(order, 5, 2000)
    for place in order.cpu().view(2000, 4).t():
        assert ((place.bincount(minlength=5) - 400).abs() < 90).all()


@pytest.mark.also_simulated
def test_episode_statistics_are_the_cpus(card):
    collector = ResumableCollector(short("Pendulum"), None, CPU, 3, fuse=False)
    plain, episodes, ended = Episodes(6, CPU.torch), Episodes(6, card.torch), 0
    with card.activate():
        episodes.use_graph(Ranks(card), True, 1)
        for _ in range(5):
            batch = collector.rollout()
            totals = Download(episodes.totals(batch.to(card.torch, non_blocking=False)), card)
            torch.testing.assert_close(totals.result(), expected := plain.totals(batch))
            torch.testing.assert_close(episodes.carried.cpu(), plain.carried)
            ended += expected[2]
    assert ended == 18


def learner_on(card, env, **more):
    settings = {
        **{"env.name": env, "env.num_envs": 8, "rollout_steps": 32, "total_frames": 10**6},
        **{"algo.epochs": 4, "algo.minibatches": 4, "model.hidden": [8], "fuse": True, **more},
    }
    return closing(Learner(load_config("ppo", settings.items()), Ranks(card), None))


@pytest.mark.stand_in
@pytest.mark.parametrize("env", ["py:workloads:pendulum", "torch:CartPole"])
def test_an_iteration_has_few_launches_three_waits_and_flat_memory(card, env, counts):
    def cost(**more):
        costs = []
        with card.activate(), learner_on(card, env, **more) as learner:
            for _ in range(4):
                counts.clear()
                learner.iterate(StopRequest())
                gc.collect()
                memory = torch.cuda.memory_allocated(card.torch)
                costs.append((counts["launches"], counts["synchronisations"], memory))
        assert costs[1] == costs[2] == costs[3]
        return costs[-1][:2]

    launches, waits = cost()
    assert launches <= 100 and waits <= 3
    if env == "py:workloads:pendulum":
        smaller = {"rollout_steps": 5, "algo.epochs": 1, "algo.minibatches": 2}
        # Five replays in place of four, and torch gives each its generator's seed and offset.
        assert cost(**smaller) == (launches + 2, waits)


@pytest.mark.simulated
def test_a_card_without_pinned_memory_gives_the_same_rows(card, monkeypatch):
    def rows():
        settings = {"rollout_steps": 12, "algo.epochs": 2, "algo.stop_kl": 1e-9, "fuse": False}
        with card.activate(), learner_on(card, "gym:CartPole-v1", **settings) as learner:
            found = [learner.iterate(StopRequest())[0] for _ in range(2)]
        return [{k: v for k, v in row.items() if "second" not in k} for row in found]

    usual = rows()
    monkeypatch.setattr(type(card), "can_pin", False)
    assert rows() == [pytest.approx(row, rel=1e-3, abs=1e-6) for row in usual]
    assert usual[1]["updates"] == 4 and usual[1]["episodes"] > 0


def test_a_run_that_diverges_stops_in_that_iteration(card):
    settings = {"algo.epochs": 1, "rollout_steps": 4, "fuse": False}
    with card.activate(), learner_on(card, "torch:Pendulum", **settings) as learner:
        learner.algorithm.optimizer.mean.fill_(torch.nan)
        with pytest.raises(RunError, match="Training diverged at 0 frames: kl is nan"):
            learner.iterate(StopRequest())


@pytest.mark.stand_in
def test_two_ranks_pool_what_one_would_see_of_both_batches(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("""
import torch, warnings
from torchrl_ext import make_env
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks, join_ranks
warnings.filterwarnings("error", "torchrl_ext")

def build(num_envs, ranks, fuse):
    torch.manual_seed(0)
    env = make_env("torch:Pendulum", num_envs, seed=ranks.rank, max_episode_steps=4)
    torch.manual_seed(0)
    config, model = PPOConfig(epochs=1, minibatches=1), ModelConfig(hidden=[8])
    return PPO.for_run(env, config, model, ranks, total_updates=1, fuse=fuse)

def prepare(ppo, batch):
    ppo._preparation.begin(batch)
    explained = ppo._preparation.finish(batch, ppo.optimizer.lr[None])[1]
    modules = ppo.agent.observations, ppo._preparation.return_scale
    states = [{k: v.cpu() for k, v in each.state_dict().items()} for each in modules]
    return ppo._minibatches.data["advantage"].cpu(), [states, explained]

with join_ranks("cuda") as ranks, torch.no_grad():
    ppo, alone = build(3, ranks, True), build(6, Ranks(CPU), False)
    env = make_env("torch:Pendulum", 6, seed=0, max_episode_steps=4)
    collector = ResumableCollector(env, alone.policy, CPU, 5, fuse=False)
    for _ in range(3):
        batch = collector.rollout()
        batch["next", "reward"][3:] += 50  # The ranks' means differ.
        own = batch.chunk(2)[ranks.rank].to(ranks.device.torch, non_blocking=False)
        (advantage, pooled), (both, expected) = prepare(ppo, own), prepare(alone, batch)
    report = [advantage, pooled], [both.chunk(2)[ranks.rank], expected]
    torch.save(report, f"{ranks.rank}.pt")
""")
    finish(torchrun(tmp_path, script))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    for actual, expected in (first, second):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(first[0][1], second[0][1], rtol=0, atol=0)
