"""Envs with Isaac Lab's interface on a card. Only the simulated one counts reads and uploads."""

from itertools import pairwise

import pytest
import torch
from support import npu
from support.isaac.chatty import TERMS, Chatty
from tensordict.nn import TensorDictModule

from torchrl_ext import SyncDataCollector, wrap_env
from torchrl_ext.config.loading import load_config
from torchrl_ext.distributed import Ranks
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.also_simulated,
    pytest.mark.filterwarnings("error:torchrl_ext"),
    pytest.mark.parametrize("mjlab", [False, True], ids=["isaaclab", "mjlab"]),
]

ENVS, STEPS = 2, 6  # Episodes take two and three steps, so each batch is like the last.


def dearest_step(simulator):
    """The most reads and uploads between two steps of the last batch."""
    costs = [after - before for before, after in pairwise(simulator.tallies[-STEPS:])]
    reads = [cost["host reads"] + cost["downloads"] + cost["blocking downloads"] for cost in costs]
    return max(reads), max(cost["uploads"] for cost in costs)


def test_a_step_of_the_collector_reads_and_uploads_nothing(card, mjlab):
    env = wrap_env(simulator := Chatty(ENVS, card, mjlab), info_keys=["speed", "gravity"])
    policy = TensorDictModule(torch.nn.Linear(1, 1).to(card.torch), ["policy"], ["action"])
    collector = SyncDataCollector(env, policy, frames_per_batch=ENVS * STEPS, device=card)
    collector.rollout()
    batch = collector.rollout()
    assert collector.plan.path == "split"
    collector.shutdown()
    assert npu.backend is None or dearest_step(simulator) == (0, 0)

    now, then = (data.apply(torch.Tensor.cpu, device="cpu") for data in (batch, batch["next"]))
    limits = torch.tensor([[2], [3]])
    ages, done = torch.arange(STEPS) % limits, then["done"][..., 0]
    assert torch.equal(now["policy"][..., 0].long(), ages)
    assert torch.equal(then["policy"][..., 0].long(), ages + 1)
    assert torch.equal(done, ages + 1 == limits)
    lengths = (done * limits).sum(0) / done.sum(0).clamp(min=1)
    for k in range(TERMS):
        assert torch.equal(then["info", f"log.Term/{k}"][..., 0], done * (lengths + k))
        assert torch.equal(then["has_info", f"log.Term/{k}"], then["done"])
    assert (then["info", "speed"][..., 0] == 2 * limits).all()
    assert (then["info", "gravity"] == 9.5).all()


def test_so_does_the_trainer_with_a_term_that_comes_late(card, mjlab):
    env = {"name": "py:support.isaac.chatty:make", "kwargs": {"mjlab": mjlab, "late": 9}}
    settings = {
        "env": {**env, "num_envs": ENVS},
        "model": {"hidden": [4]},
        "algo": {"epochs": 1, "minibatches": 1},
        "rollout_steps": STEPS,
        "total_frames": 2 * ENVS * STEPS,
    }
    with card.activate():
        learner = Learner(load_config("ppo", settings.items()), Ranks(card), None)
        first, second = (learner.iterate(StopRequest())[0] for _ in range(2))
        learner.close()
    assert npu.backend is None or dearest_step(learner.env.env) == (0, 0)
    assert "info/log.Late/0" not in first
    logged = [second[f"info/log.{name}"] for name in ("Term/0", "Term/1", "Lengths", "Late/0")]
    assert logged == pytest.approx([2.4, 3.4, 2.4, 7])
