"""Algorithms of the user's, on an accelerator."""

import warnings
from contextlib import closing

import pytest
import torch
from support.extended import A2C
from support.own import PPO, PQN, SAC, SMALL, Idle, Predicting, Recurrent, column, train_own
from support.runs import settings_for

from torchrl_ext.config.loading import load_config
from torchrl_ext.distributed import Ranks
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.also_simulated
@pytest.mark.parametrize("kind", [A2C, PQN, SAC, Recurrent, Predicting], ids=range(5))
def test_it_is_fused_and_resumes(card, kind):
    if kind is Predicting:  # Its count of calls is a number on the host.
        warnings.filterwarnings("ignore", ".*uses a tensor on another device")
    settings = {
        "env.name": "torch:Pendulum",
        **SMALL.get(kind, {}),
        "device": str(card),
        "fuse": True,
    }
    built_in = "ppo" if kind is Predicting else "own"
    assert train_own(kind, settings, built_in)["update_path"] == "fused"
    assert train_own(kind, {**settings, "total_frames": 64}, built_in)["frames"] == 64


@pytest.mark.also_simulated
def test_torchs_optimiser_trains_weights_that_were_made_on_the_host(card):
    class Careless(Idle):
        def setup(self):
            self.layer, self.free = torch.nn.Linear(1, 1), torch.zeros((), requires_grad=True)
            torch.nn.init.zeros_(self.layer.bias)
            self.optimizer = torch.optim.SGD([self.layer.bias, self.free], 1)

        def update(self, batch):
            self.step(self.optimizer, -self.layer.bias.sum() - self.free)
            assert self.layer.bias.device == self.free.device == self.device
            return {"sum": self.layer.bias + self.free}

    train_own(Careless, {"device": str(card)})
    assert column("sum") == [2, 4, 6]


@pytest.mark.simulated
@pytest.mark.parametrize("kind", [PPO, SAC], ids=["ppo", "sac"])
def test_more_updates_need_no_more_waits(card, counts, kind):
    def waits(steps):
        own = {"algo.name": kind, **SMALL[kind], "fuse": True, "rollout_steps": steps}
        own |= {"algo.epochs": steps} if kind == PPO else {}
        config = load_config("ppo", settings_for("own", own | {"device": str(card)}).items())
        with card.activate(), closing(Learner(config, Ranks(card))) as learner:
            found = []
            for _ in range(4):  # Some have an audit.
                counts.clear()
                learner.iterate(StopRequest())
                found.append(counts["synchronisations"])
            assert learner.algorithm.update_plan().reason == "the whole function runs as one graph"
        return min(found)

    assert waits(3) == waits(6) <= 8
