"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.algorithms.base import AlgorithmBase, RunContext
from torchrl_ext.algorithms.memory import (
    SMALLER_BATCH,
    Need,
    minibatch_need,
    weight_needs,
)
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.accelerator_preparation import AcceleratorPreparation
from torchrl_ext.algorithms.ppo.cpu_preparation import CpuPreparation
from torchrl_ext.algorithms.ppo.curiosity import Curiosity
from torchrl_ext.algorithms.ppo.extension import Extension
from torchrl_ext.algorithms.ppo.symmetry import Symmetry
from torchrl_ext.algorithms.ppo.value_normalization import ValueNormalization, ValueScale
from torchrl_ext.algorithms.updates import Updates
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.devices import CPU
from torchrl_ext.fusion import Plan
from torchrl_ext.modules import batch_norm
from torchrl_ext.modules.agent import ActorCritic, Agent, Policy
from torchrl_ext.modules.inputs import Inputs

ADAPTIVE_LR_RANGE = (1e-5, 1e-2)


def _mean_kl(metrics: Tensor) -> float:
    """Summed exactly, so that all ranks stop after the same epoch whatever their kernels do."""
    return statistics.fmean(metrics[:, 0].tolist())


class PPO(AlgorithmBase):
    """PPO for one rank.

    The observation statistics stay fixed from a rollout to the end of its update, so the first
    minibatch sees exactly the policy that acted.
    """

    metrics: tuple[str, ...] = ("kl", "clip_fraction", "policy_loss", "value_loss", "entropy")
    # A clone explores little, so a step of the usual size would change its policy by far too much.
    clone_defaults: ClassVar = {"algo.lr_schedule": "adaptive"}

    @classmethod
    def make_agent(
        cls, env: EnvBase, config: PPOConfig, model: ModelConfig, inputs: Inputs | None = None
    ) -> ActorCritic:
        agent = ActorCritic(env, model, inputs)
        if config.normalize_values:
            agent.critic.body.add_module("scale", ValueScale())
        return agent

    @classmethod
    def memory_needs(
        cls, agent: Agent, config: PPOConfig, model: ModelConfig, num_envs: int, steps: int
    ) -> Iterator[Need]:
        frames = num_envs * steps
        yield from weight_needs(agent)
        remedy = f"raise algo.minibatches, or {SMALLER_BATCH}"
        yield minibatch_need(agent, config.minibatch_frames(frames), remedy)
        order = 8 * config.epochs * (num_envs if model.recurrent else frames)
        remedy = f"lower algo.epochs, or {SMALLER_BATCH}"
        yield Need("The order of the minibatches takes", order, remedy)
        if config.rnd.enabled:
            yield Curiosity.memory_need(agent.observations, config.rnd, frames)

    def begin_run(self, run: RunContext) -> None:
        agent, config, ranks = self.agent, self.config, self.ranks
        apart = 0
        if config.separate_grad_norms:  # The critic's weights come last.
            apart = sum(each.numel() for each in agent.critic.parameters() if each.requires_grad)
        self.optimizer = FlatAdam(
            agent.parameters(), config.lr, config.max_grad_norm, apart, config.adam_eps
        )
        self.optimizers = {"all": self.optimizer}
        self.policy = self._make_policy(run)
        self.extensions = self._make_extensions(run)
        self._loss_hooks = [each for each in self.extensions.values() if each.changes_loss]
        self.metrics += tuple(n for each in self.extensions.values() for n in each.loss_metrics)
        preparation = CpuPreparation if ranks.device == CPU else AcceleratorPreparation
        self._preparation = preparation(self.policy, config, ranks, run)
        self._minibatches = self._preparation.minibatches
        state = {"agent": agent, "optimizer": self.optimizer, "data": self._minibatches}
        self._updates = Updates(
            self._learn, state, ranks, run.fuse, run.total_updates, self.added_loss
        )
        self._has_batch_norm = bool(batch_norm.running_norms(agent))

    def collector_policy(self, env: EnvBase) -> Policy:
        return self.policy

    @torch.no_grad()
    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        config, minibatches = self.config, self._minibatches
        if config.lr_schedule == "linear":
            self.optimizer.lr.fill_(config.lr * (1 - progress))
        for extension in self.extensions.values():
            batch = extension.rewarded(batch, progress)
        self._preparation.begin(batch)
        for extension in self.extensions.values():
            extension.prepare(minibatches.data)
        written = self.optimizer.written()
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

    def update_plan(self) -> Plan:
        return self._updates.plan

    def count_trained_weights(self) -> int:
        return len(self.optimizer.weights)

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._saved_parts().items()}
        return state | {"gamma": self.config.gamma}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._saved_parts().items():
            part.load_state_dict(state[name])

    def load_initial_state(self, state: dict[str, Any], given: frozenset[str]) -> None:
        """The scale of rewards carries over, as the critic's values are in its units.

        It is that of a discounted return, so under another discount it is measured anew.
        """
        config, saved = self.config, state["return_scale"]
        was_scaled = bool(saved["_extra_state"][0])  # How many returns it has seen.
        same_gamma = (
            state["gamma"] == config.gamma if "gamma" in state else "algo.gamma" not in given
        )
        if config.normalize_rewards and same_gamma:
            self._preparation.return_scale.load_state_dict(saved)
        if was_scaled != config.normalize_rewards and self.ranks.rank == 0:
            warnings.warn(
                "torchrl_ext: the critic of init_from has learnt with algo.normalize_rewards="
                f"{str(was_scaled).lower()}, so its values are in other units until it has learnt "
                "anew. Set that to keep them.",
                stacklevel=2,
            )

    def rank_state_dict(self) -> dict[str, Tensor]:
        return self._preparation.carried

    def load_rank_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_rank_state_dict(state)
        for role, hidden_state in self.policy.hidden_states.items():
            hidden_state.copy_(state[role])

    def _saved_parts(self) -> dict[str, Any]:
        return_scale = self._preparation.return_scale
        return {"optimizer": self.optimizer, "return_scale": return_scale, **self.extensions}

    def _make_policy(self, run: RunContext) -> Policy:
        return Policy(self.agent, run.env.batch_size[0])

    def _make_extensions(self, run: RunContext) -> dict[str, Extension]:
        config, agent = self.config, self.agent
        found: dict[str, Extension] = {}
        if config.rnd.enabled:
            found["rnd"] = Curiosity(agent.observations, config.rnd, self.ranks, run)
        if config.normalize_values:
            found["value_scale"] = ValueNormalization(agent, self.ranks)
        if config.symmetry.mirror is not None:
            found["symmetry"] = Symmetry(agent, config.symmetry)
        return found

    def _evaluate(self, role: str, inputs: dict[str, Tensor], data: Data) -> Tensor:
        network = getattr(self.agent, role)
        with self.agent.autocast():
            if network.hidden_state_size:
                return self._unroll(role, inputs, data)
            return network(inputs, None)[0]

    def _unroll(self, role: str, inputs: dict[str, Tensor], data: Data) -> Tensor:
        return getattr(self.agent, role).unroll(inputs, data[role], data["starts"])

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
            data = self._minibatches.next()
            loss, measured = self._loss(data)
            gradients = optimizer.gradients(loss)
            if self.added_loss is not None:
                gradients = self.added_loss.added_to(gradients, optimizer.parameters, data)
        flat = self._updates.average(torch.cat([*gradients, torch.stack(measured)]))
        gradient, metrics = flat.split([len(optimizer.weights), len(measured)])
        if self.config.lr_schedule == "adaptive":
            self._adapt_lr(metrics[0])
        return torch.cat([metrics, optimizer.step(gradient)[None]])

    def _adapt_lr(self, kl: Tensor) -> None:
        config = self.config
        low, high = min(ADAPTIVE_LR_RANGE[0], config.lr), max(ADAPTIVE_LR_RANGE[1], config.lr)
        # Before the first step the KL is 0, but for rounding.
        small = (kl < config.target_kl / 2) & self._minibatches.past_first()
        factor = torch.where(kl > 2 * config.target_kl, 1 / 1.5, torch.where(small, 1.5, 1.0))
        self.optimizer.lr.mul_(factor).clamp_(low, high)
