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
from torchrl_ext.algorithms.minibatches import Data, Minibatches
from torchrl_ext.algorithms.returns import advantages, running_sums
from torchrl_ext.algorithms.updates import Updates
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.modules.agent import ActorCritic, Policy
from torchrl_ext.modules.normalizer import CLIP, EPSILON, Normalizer, pooled_moments

METRICS = ("kl", "clip_fraction", "policy_loss", "value_loss", "entropy", "grad_norm")
ADAPTIVE_LR_RANGE = (1e-5, 1e-2)


def _mean_kl(metrics: Tensor) -> float:
    """Summed exactly, so that all ranks stop after the same epoch whatever their kernels do."""
    return statistics.fmean(metrics[:, 0].tolist())


class PPO:
    """PPO for one rank.

    The observation statistics stay fixed from a rollout to the end of its update, so the first
    minibatch sees exactly the policy that acted.
    """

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
        self.optimizer = FlatAdam(agent.parameters(), config.lr, config.max_grad_norm)
        for tensor in (*agent.parameters(), *agent.buffers()):
            ranks.broadcast_(tensor.data)
        self.policy = Policy(agent, num_envs)
        self._return_scale = Normalizer(()).to(device)
        self._carried = {"return": torch.zeros(num_envs, device=device)}
        self._carried |= agent.initial_hidden_states(num_envs)  # As they were before the rollout.
        self._minibatches = Minibatches()
        state = {"agent": agent, "optimizer": self.optimizer, "data": self._minibatches}
        self._updates = Updates(self._learn, state, ranks, fuse, total_updates)

    @staticmethod
    def make_agent(env: EnvBase, config: PPOConfig, model: ModelConfig) -> ActorCritic:
        return ActorCritic(env, model)

    @torch.no_grad()
    def update(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        config, minibatches = self.config, self._minibatches
        if config.lr_schedule == "linear":
            self.optimizer.lr.fill_(config.lr * (1 - progress))
        data, explained_variance = self._prepare(batch)
        minibatches.shuffle(data, config.epochs, config.minibatches)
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
        self.agent.observations.update(self.agent.observations.read(batch), self.ranks)
        metrics = torch.cat(rows)
        *means, lr = torch.cat([metrics.mean(0), self.optimizer.lr[None]]).tolist()
        extra = {"explained_variance": explained_variance, "lr": lr, "updates": len(metrics)}
        return {**dict(zip(METRICS, means, strict=True)), **extra}

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent.state_dict(),
            "optimizer": self.optimizer.state(),
            "return_scale": self._return_scale.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self._return_scale.load_state_dict(state["return_scale"])
        for name, tensor in self.optimizer.state().items():
            tensor.copy_(state["optimizer"][name])

    def rank_state(self) -> dict[str, Tensor]:
        return self._carried

    def experience(self) -> dict[str, Any]:
        return {}

    def load_experience(self, parts: list[dict[str, Any]]) -> None:
        pass

    def _prepare(self, batch: TensorDictBase) -> tuple[Data, float]:
        """What minibatches are cut from, and how much of the returns the critic explains."""
        config, recurrent = self.config, bool(self.policy.hidden_states)
        reward, done, terminated = (
            batch.get(("next", name)).reshape(batch.shape)
            for name in ("reward", "done", "terminated")
        )
        reward = reward.float()
        if config.normalize_rewards:
            discounted = running_sums(reward, done, self._carried["return"], config.gamma)
            self._return_scale.update(discounted, self.ranks)
            reward = (reward * self._return_scale.scale).clamp(-CLIP, CLIP)
        data: Data = {("observation", k): v for k, v in self.agent.observations.read(batch).items()}
        data |= {name: batch.get(name) for name in ("sample", "log_prob", "value")}
        if recurrent:
            data["starts"] = batch.get("is_init").reshape(batch.shape)
            for role, hidden_state in self.policy.hidden_states.items():
                data[role] = self._carried[role].clone()
                self._carried[role].copy_(hidden_state)
        value, next_value = batch.get("value"), self._next_values(batch, done & ~terminated)
        gae = advantages(
            reward, value, next_value, terminated, done, config.gamma, config.gae_lambda
        )
        target = gae + value
        _, mean, variance = pooled_moments(torch.stack([gae, target]).flatten(1).t(), self.ranks)
        if config.normalize_advantages:
            gae = (gae - float(mean[0])) / (float(variance[0]) ** 0.5 + EPSILON)
        data |= {"advantage": gae, "target": target}
        explained = 1 - float(variance[0]) / (float(variance[1]) + EPSILON)
        return data if recurrent else {k: v.flatten(0, 1) for k, v in data.items()}, explained

    def _next_values(self, batch: TensorDictBase, truncated: Tensor) -> Tensor:
        """The value after each step. Only time limits and the last step need the critic again."""
        agent, names = self.agent, self.agent.critic.names
        truncated[:, -1] = True
        rows = truncated.flatten().nonzero().squeeze(1)

        def pick(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, rows)

        now, final = agent.observations.read(batch, names), {}
        for name, following in agent.observations.read(batch.get("next"), names).items():
            # An env that has no final observation gives NaN. The last one before it stands in.
            final[name] = torch.where(
                (following := pick(following)).isnan(), pick(now[name]), following
            )
        hidden_state = pick(batch.get("critic_hidden_state")) if self.policy.hidden_states else None
        with agent.autocast():
            last, _ = agent.critic(agent.preprocess(final), hidden_state)
        shifted = batch.get("value").roll(-1, 1).flatten()
        return shifted.index_copy_(0, rows, last.flatten()).view(batch.shape)

    def _evaluate(self, role: str, inputs: dict[str, Tensor], data: Data) -> Tensor:
        network = getattr(self.agent, role)
        with self.agent.autocast():
            if network.hidden_state_size:
                return network.unroll(inputs, data[role], data["starts"])
            return network(inputs, None)[0]

    def _loss(self, data: Data) -> tuple[Tensor, list[Tensor]]:
        """The loss of a minibatch, and the first five of METRICS."""
        agent, config = self.agent, self.config

        def flat(key: Any) -> Tensor:
            return data[key].flatten(0, 1) if "starts" in data else data[key]

        inputs = agent.preprocess(
            {name: flat(("observation", name)) for name in agent.observations.names}
        )
        outputs = self._evaluate("actor", inputs, data)
        log_ratio = agent.head.log_prob(outputs, flat("sample")) - flat("log_prob")
        ratio, advantage = log_ratio.exp(), flat("advantage")
        clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()

        value = self._evaluate("critic", inputs, data).squeeze(-1)
        errors = (value - flat("target")).square()
        if (limit := config.value_clip) is not None:
            near = flat("value") + (value - flat("value")).clamp(-limit, limit)
            errors = torch.maximum(errors, (near - flat("target")).square())
        value_loss, entropy = errors.mean(), agent.head.entropy(outputs)

        loss = policy_loss + config.value_coef * value_loss - config.entropy_coef * entropy
        kl, clip_fraction = (ratio - 1 - log_ratio).mean(), (ratio != clipped).float().mean()
        return loss, [kl, clip_fraction, policy_loss, value_loss, entropy]

    def _learn(self) -> Tensor:
        """One minibatch. The metrics travel with the gradient, so all ranks decide alike."""
        optimizer = self.optimizer
        with torch.enable_grad():
            loss, measured = self._loss(self._minibatches.next())
            gradients = optimizer.gradients(loss)
        flat = self._updates.average(torch.cat([*gradients, torch.stack(measured)]))
        gradient, metrics = flat.split([len(optimizer.weights), len(measured)])
        if self.config.lr_schedule == "adaptive":
            kl, target = metrics[0], self.config.target_kl
            factor = torch.where(kl > 2 * target, 1 / 1.5, torch.where(kl < target / 2, 1.5, 1.0))
            optimizer.lr.mul_(factor).clamp_(*ADAPTIVE_LR_RANGE)
        return torch.cat([metrics, optimizer.step(gradient)[None]])
