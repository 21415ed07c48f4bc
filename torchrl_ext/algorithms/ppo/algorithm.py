"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.accelerator_preparation import CardPreparation
from torchrl_ext.algorithms.ppo.cpu_preparation import CpuPreparation
from torchrl_ext.algorithms.ppo.curiosity import Curiosity
from torchrl_ext.algorithms.ppo.extension import Extension
from torchrl_ext.algorithms.ppo.symmetry import Symmetry
from torchrl_ext.algorithms.ppo.value_normalization import ValueNormalization, ValueScale
from torchrl_ext.algorithms.updates import Updates
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.fusion import Plan
from torchrl_ext.modules import batch_norm
from torchrl_ext.modules.agent import ActorCritic, Policy

ADAPTIVE_LR_RANGE = (1e-5, 1e-2)


def _mean_kl(metrics: Tensor) -> float:
    """Summed exactly, so that all ranks stop after the same epoch whatever their kernels do."""
    return statistics.fmean(metrics[:, 0].tolist())


class PPO:
    """PPO for one rank.

    The observation statistics stay fixed from a rollout to the end of its update, so the first
    minibatch sees exactly the policy that acted.
    """

    replay = None
    metrics: tuple[str, ...] = ("kl", "clip_fraction", "policy_loss", "value_loss", "entropy")

    def __init__(
        self,
        env: EnvBase,
        config: PPOConfig,
        model: ModelConfig,
        ranks: Ranks,
        *,
        total_updates: int,
        fuse: bool | str = "auto",
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.config, self.ranks = config, ranks
        device, (num_envs,) = ranks.device.torch, env.batch_size
        self.agent = agent = self.make_agent(env, config, model).to(device)
        agent.autocast = autocast
        critic = sum(each.numel() for each in agent.critic.parameters() if each.requires_grad)
        apart = critic * config.separate_grad_norms  # Its weights come last.
        self.optimizer = FlatAdam(
            agent.parameters(), config.lr, config.max_grad_norm, apart, config.adam_eps
        )
        for tensor in (*agent.parameters(), *agent.buffers()):
            ranks.broadcast_(tensor.data)
        self.policy = self._make_policy(env)
        self.extensions = self._make_extensions(fuse, total_updates)
        self._loss_hooks = [each for each in self.extensions.values() if each.changes_loss]
        self.metrics += tuple(n for each in self.extensions.values() for n in each.loss_metrics)
        self._preparation = (
            CpuPreparation(self.policy, num_envs, config, ranks)
            if ranks.device == CPU
            else CardPreparation(self.policy, num_envs, config, ranks, fuse, total_updates)
        )
        self._minibatches = self._preparation.minibatches
        state: dict[str, object] = {
            "agent": agent,
            "optimizer": self.optimizer,
            "data": self._minibatches,
        }
        self._updates = Updates(self._learn, state, ranks, fuse, total_updates)
        self._has_batch_norm = model.version > 1 and bool(batch_norm.running_norms(agent))

    @staticmethod
    def make_agent(env: EnvBase, config: PPOConfig, model: ModelConfig) -> ActorCritic:
        agent = ActorCritic(env, model)
        if config.normalize_values:
            agent.critic.body.add_module("scale", ValueScale())
        return agent

    @torch.no_grad()
    def update(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        config, minibatches = self.config, self._minibatches
        if config.lr_schedule == "linear":
            self.optimizer.lr.fill_(config.lr * (1 - progress))
        for extension in self.extensions.values():
            batch = extension.rewarded(batch, progress)
        self._preparation.begin(batch)
        for extension in self.extensions.values():
            extension.prepare(minibatches.data)
        written = (self.optimizer.weights, *self.optimizer.state().values())
        self._updates.warm_up(written, minibatches.rewind)
        minibatches.rewind()
        if config.stop_kl is None:
            rows = [self._updates.run(config.epochs * config.minibatches)]
        else:
            rows = [self._updates.run(config.minibatches)]
            while len(rows) < config.epochs and _mean_kl(rows[-1]) <= config.stop_kl:
                rows.append(self._updates.run(config.minibatches))
        self._updates.synchronize(written)
        metrics = torch.cat(rows)
        numbers = torch.cat([metrics.mean(0), self.optimizer.lr[None]])
        *means, lr, explained_variance = self._preparation.finish(batch, numbers)
        if self._has_batch_norm:
            batch_norm.refresh(self.agent, batch, self.ranks)
        extra = {"explained_variance": explained_variance, "lr": lr, "updates": len(metrics)}
        for extension in self.extensions.values():
            extra |= extension.metrics()
        return {**dict(zip([*self.metrics, "grad_norm"], means, strict=True)), **extra}

    @property
    def plan(self) -> Plan:
        return self._updates.plan

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent.state_dict(),
            "optimizer": self.optimizer.state(),
            "return_scale": self._preparation.return_scale.state_dict(),
            **{name: extension.state_dict() for name, extension in self.extensions.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self._preparation.return_scale.load_state_dict(state["return_scale"])
        for name, tensor in self.optimizer.state().items():
            tensor.copy_(state["optimizer"][name])
        for name, extension in self.extensions.items():
            extension.load_state_dict(state[name])

    def rank_state(self) -> dict[str, Tensor]:
        return self._preparation.carried

    def load_weights(self, state: dict[str, Any]) -> None:
        self._preparation.return_scale.load_state_dict(state["return_scale"])

    def count_weights(self) -> int:
        return len(self.optimizer.weights)

    def _make_policy(self, env: EnvBase) -> Policy:
        return Policy(self.agent, env.batch_size[0])

    def _make_extensions(self, fuse: bool | str, total_updates: int) -> dict[str, Extension]:
        config, agent, found = self.config, self.agent, dict[str, Extension]()
        if config.rnd.enabled:
            found["rnd"] = Curiosity(agent, config.rnd, self.ranks, fuse, total_updates)
        if config.normalize_values:
            found["value_scale"] = ValueNormalization(agent, self.ranks)
        if config.symmetry.mirror is not None:
            found["symmetry"] = Symmetry(agent, config.symmetry)
        return found

    def _evaluate(self, role: str, inputs: dict[str, Tensor], data: Data) -> Tensor:
        network = getattr(self.agent, role)
        with self.agent.autocast():
            if network.hidden_state_size:
                return network.unroll(inputs, data[role], data["starts"])
            return network(inputs, None)[0]

    def _loss(self, data: Data) -> tuple[Tensor, list[Tensor]]:
        """The loss of a minibatch, and its `metrics`."""
        agent, config, real = self.agent, self.config, data["advantage"].numel()
        for extension in self._loss_hooks:
            data = extension.augmented(data)
        frames = data
        if "starts" in data:
            frames = {k: v.flatten(0, 1) for k, v in data.items() if k not in ("actor", "critic")}
        raw = {name: frames["observation", name] for name in agent.observations.names}
        inputs = agent.preprocess(raw)
        outputs = agent.masked(self._evaluate("actor", inputs, data), raw)
        value = self._evaluate("critic", inputs, data).squeeze(-1)
        errors = (value - frames["target"]).square()
        if (limit := config.value_clip) is not None:
            near = frames["value"] + (value - frames["value"]).clamp(-limit, limit)
            errors = torch.maximum(errors, (near - frames["target"]).square())
        terms = {"value_loss": errors.mean(), **self._policy_terms(outputs, frames, real)}
        for extension in self._loss_hooks:
            extension.adjust(terms, frames, outputs)
        loss = terms["loss"] + config.value_coef * terms["value_loss"]
        return loss, [terms[name] for name in self.metrics]

    def _policy_terms(self, outputs: Tensor, frames: Data, real: int) -> dict[str, Tensor]:
        """The actor's "loss", and metrics. Only the first `real` frames are the policy's own."""
        head, config = self.agent.head, self.config
        log_ratio = head.log_prob(outputs, frames["sample"]) - frames["log_prob"]
        ratio, advantage = log_ratio.exp(), frames["advantage"]
        clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
        entropy = head.entropy(outputs)
        return {
            "loss": policy_loss - config.entropy_coef * entropy,
            "kl": (ratio - 1 - log_ratio)[:real].mean(),
            "clip_fraction": (ratio != clipped)[:real].float().mean(),
            "policy_loss": policy_loss,
            "entropy": entropy,
        }

    def _learn(self) -> Tensor:
        """One minibatch. The metrics travel with the gradient, so all ranks decide alike."""
        optimizer = self.optimizer
        with torch.enable_grad():
            loss, measured = self._loss(self._minibatches.next())
            gradients = optimizer.gradients(loss)
        flat = self._updates.average(torch.cat([*gradients, torch.stack(measured)]))
        gradient, metrics = flat.split([len(optimizer.weights), len(measured)])
        if self.config.lr_schedule == "adaptive":
            self._adapt_lr(metrics[0])
        return torch.cat([metrics, optimizer.step(gradient)[None]])

    def _adapt_lr(self, kl: Tensor) -> None:
        config, (low, high) = self.config, ADAPTIVE_LR_RANGE
        small = kl < config.target_kl / 2
        if config.version > 1:  # Before the first step the KL is 0, but for rounding.
            small = small & self._minibatches.past_first()
            low, high = min(low, config.lr), max(high, config.lr)
        factor = torch.where(kl > 2 * config.target_kl, 1 / 1.5, torch.where(small, 1.5, 1.0))
        self.optimizer.lr.mul_(factor).clamp_(low, high)
