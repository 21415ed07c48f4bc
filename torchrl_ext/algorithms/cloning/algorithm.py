"""Behaviour cloning: the actor learns the actions of logged episodes, and no env is stepped."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.algorithms.base import AlgorithmBase, RunContext
from torchrl_ext.algorithms.cloning.examples import Examples
from torchrl_ext.algorithms.memory import Need, minibatch_need, weight_needs
from torchrl_ext.algorithms.replay.demonstrations import Demonstrations
from torchrl_ext.algorithms.updates import Updates
from torchrl_ext.config.cloning import CloningConfig
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import Plan
from torchrl_ext.modules import batch_norm
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.heads import make_head
from torchrl_ext.modules.inputs import Inputs
from torchrl_ext.modules.normalizer import merged

VALUES_AT_ONCE = 1 << 22  # Of the observations whose statistics are measured.


class Cloning(AlgorithmBase):
    """The agent is PPO's without its critic. Its standard deviation is not learnt."""

    collects = False
    makes_clones = True

    @classmethod
    def make_agent(
        cls, env: EnvBase, config: CloningConfig, model: ModelConfig, inputs: Inputs | None = None
    ) -> Agent:
        agent = Agent(env, model, make_head(env, model), inputs)
        agent.has_critic = False
        return agent

    @classmethod
    def memory_needs(
        cls, agent: Agent, config: CloningConfig, model: ModelConfig, num_envs: int, steps: int
    ) -> Iterator[Need]:
        yield from weight_needs(agent)
        yield minibatch_need(agent, config.batch_size, "lower algo.batch_size")
        yield from Examples.memory_needs(agent, config)

    def begin_run(self, run: RunContext) -> None:
        agent, config, ranks = self.agent, self.config, self.ranks
        if config.demonstrations is None:
            raise UsageError(
                "bc needs logged episodes. Add algo.demonstrations=FILE.npz or "
                "algo.demonstrations=minari:DATASET_ID."
            )
        run.load_weights(agent)  # The head's bounds say which sample an action is.
        logged = Demonstrations(config.demonstrations, agent, run.env, ranks, acting_only=True)
        self._digest, self._examples = logged.digest, Examples(logged, agent, config, ranks)
        self._measure_observations()
        self.optimizer = FlatAdam(agent.parameters(), config.lr, config.max_grad_norm, epsilon=1e-8)
        self._minibatches, self._updates_done, self._frames_drawn = self._examples.minibatches, 0, 0
        streams = config.batch_size // config.sequence_steps
        self._hidden_state = agent.initial_hidden_states(streams).get("actor")
        state = {
            "agent": agent,
            "optimizer": self.optimizer,
            "data": self._minibatches,
            "hidden_state": self.rank_state_dict(),
        }
        self._updates = Updates(self._learn, state, ranks, run.fuse, run.total_updates)

    def start_warnings(self, total_frames: int, batch_frames: int) -> Iterator[str]:
        if batch_norm.running_norms(self.agent):
            yield "bc never updates the statistics of BatchNorm layers. Use LayerNorm."

    @torch.no_grad()
    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        config, written = self.config, self.optimizer.written()
        lr = config.lr * (1 - progress) if config.lr_schedule == "linear" else config.lr
        self.optimizer.lr.fill_(lr)
        self._examples.draw(self._updates_done)
        undone = [*written, *self.rank_state_dict().values()]
        self._updates.warm_up(undone, self._minibatches.rewind)
        self._minibatches.rewind()
        loss, norm = self._updates.run(config.updates_per_iteration).mean(0).tolist()
        self._updates.synchronize(written)
        self._updates_done += config.updates_per_iteration
        self._frames_drawn += config.iteration_frames * self.ranks.world_size
        return {
            "imitation_loss": loss,
            "grad_norm": norm,
            "epochs": self._frames_drawn / self._examples.total,
            "lr": lr,
            "updates": config.updates_per_iteration,
        }

    def update_plan(self) -> Plan:
        return self._updates.plan

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "updates": self._updates_done,
            "frames": self._frames_drawn,
            "digest": self._digest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["digest"] != self._digest:
            raise UsageError(
                f"{self.config.demonstrations} has changed since this run was saved. Restore it, "
                "or go on from these weights with init_from, in another run_dir."
            )
        self.optimizer.load_state_dict(state["optimizer"])
        self._updates_done, self._frames_drawn = state["updates"], state["frames"]

    def rank_state_dict(self) -> dict[str, Tensor]:
        return {} if self._hidden_state is None else {"actor": self._hidden_state}

    def _measure_observations(self) -> None:
        """Statistics that came with the weights stay as they are."""
        for name, normalizer in self.agent.observations.normalizers.items():
            values = self._examples.frames.get(f"now.{name}")
            if values is None or normalizer.get_extra_state()[0].any():
                continue
            totals: Any = (0, 0.0, 0.0)
            for part in values.split(max(1, VALUES_AT_ONCE // max(1, values[0].numel()))):
                mean, variance = normalizer.measure(part).cpu().double().numpy()
                totals = merged(totals, len(part), mean, variance)
            normalizer.absorb(np.array(totals[1:]), len(values), self.ranks)

    def _outputs(self, inputs: dict[str, Tensor], starts: Tensor) -> Tensor:
        actor = self.agent.actor
        if self._hidden_state is None:
            return actor(inputs, None)[0]
        outputs, streams = [], len(self._hidden_state)
        steps = zip(*(x.split(streams) for x in (starts, *inputs.values())), strict=True)
        state = self._hidden_state.clone()
        for start, *values in steps:
            output, state = actor(dict(zip(inputs, values, strict=True)), state * ~start)
            outputs.append(output)
        self._hidden_state.copy_(state.detach())
        return torch.cat(outputs)

    def _learn(self) -> Tensor:
        agent, optimizer = self.agent, self.optimizer
        with torch.enable_grad():
            data = self._minibatches.next()
            raw = {name: data[f"now.{name}"] for name in agent.acting_names}
            inputs = agent.preprocess(raw)
            with agent.autocast():
                outputs = self._outputs(inputs, data["starts"])
            loss = agent.head.distance(agent.masked(outputs, raw), data["sample"])
            gradients = optimizer.gradients(loss)
        flat = self._updates.average(torch.cat([*gradients, loss.detach()[None]]))
        gradient, mean_loss = flat.split([len(optimizer.weights), 1])
        return torch.cat([mean_loss, optimizer.step(gradient)[None]])
