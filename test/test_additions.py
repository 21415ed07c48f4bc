"""Two rows of "Adding things" in docs/architecture.md, followed as they are written."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.runs import exported, run
from torchrl.objectives import DDPGLoss

from torchrl_ext import SyncDataCollector, UsageError, load_policy, make_env
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.off_policy.algorithm import OffPolicy
from torchrl_ext.config.off_policy import OffPolicyConfig
from torchrl_ext.config.run import ALGORITHM_CONFIGS
from torchrl_ext.config.schema import key
from torchrl_ext.envs.adapter import ArrayAdapter, first_seed
from torchrl_ext.envs.registry import ADAPTERS, Family, Runs
from torchrl_ext.modules.actions import bounded_specs
from torchrl_ext.modules.heads.continuous import TanhHead

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


class Aim(ArrayAdapter):
    """Pays for an action that is near the number that it shows."""

    def __init__(self, name, num_envs, device):
        super().__init__(num_envs, device, spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)))
        self.goals, self.random = np.zeros((num_envs, 1)), np.random.default_rng()

    def advance(self, action):
        self.store(self.goals, {})
        ended = np.ones(len(action), bool)
        return -np.abs(action - self.goals)[:, 0], ended, ~ended

    def restart(self, mask, seeds):
        if first_seed(seeds) is not None:
            self.random = np.random.default_rng(first_seed(seeds))
        self.goals[mask] = self.random.uniform(-0.8, 0.8, (mask.sum(), 1))
        self.store(self.goals[mask], {}, mask)


@dataclass(kw_only=True)
class DDPGConfig(OffPolicyConfig):
    name: str = key("ddpg", "The algorithm")


class DDPG(OffPolicy):
    metrics = ("value_loss", "policy_loss")
    parts: ClassVar = {"critic": ("value_network_params",), "actor": ("actor_network_params",)}
    critics = 1

    @classmethod
    def make_head(cls, env, config, model):
        return TanhHead(bounded_specs(env, "ddpg", model.action_range is not None), model, 0.3)

    def make_loss(self, critics):
        actor = self.keyed(self.agent.actor, ["action"], torch.tanh)
        return DDPGLoss(actor, *critics, delay_actor=True)

    def learn(self):
        with torch.enable_grad():
            data = self.draw()
            loss, _ = self.loss.loss_value(data)
            critic = self.descend("critic", loss, [loss])
            loss, _ = self.loss.loss_actor(data)
            actor = self.descend("actor", loss, [loss])
        self.move_targets(self.config.tau)
        return torch.cat([critic, actor])


@pytest.fixture(autouse=True)
def _added(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torchrl_ext.envs.aim", SimpleNamespace(make=Aim))
    monkeypatch.setitem(ADAPTERS, "aim", Family("aim", Runs.ON_THREADS))
    monkeypatch.setitem(ALGORITHMS, "ddpg", DDPG)
    monkeypatch.setitem(ALGORITHM_CONFIGS, "ddpg", DDPGConfig)


def test_a_new_simulator_is_collected_from_as_plainly():
    def collect(fuse):
        collector = SyncDataCollector(make_env("aim:it", 4), frames_per_batch=32, fuse=fuse)
        collector.set_seed(0)
        return collector.plan.path, next(iter(collector))["next", "reward"]

    (path, fast), (_, plain) = collect("exact"), collect(False)
    assert path == "split" and torch.equal(fast, plain)


@pytest.mark.slow
def test_a_new_algorithm_learns_there_and_is_a_run_like_any_other():
    settings = {"env.num_envs": 16, "total_frames": 2048, "model.hidden": [32, 32], "fuse": True}
    settings |= {"algo.batch_size": 64, "algo.updates_per_frame": 0.5, "algo.lr": 3e-3}
    settings |= {"eval.episodes": 32, "run_dir": "run"}
    run("aim:it", settings, "ddpg")
    summary = run("aim:it", settings | {"total_frames": 3072}, "ddpg")
    assert summary["update_path"] == "fused" and summary["eval_return"] > -0.2  # Untrained: -0.4.
    goals = torch.tensor([[-0.5], [0.5]])
    torch.testing.assert_close(exported(summary)(goals), load_policy("run")(goals))
    with pytest.raises(UsageError, match="needs at least.*algo.buffer_frames"):
        run("aim:it", {"algo.buffer_frames": 1e15}, "ddpg")
