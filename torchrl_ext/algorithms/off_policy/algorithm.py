"""What algorithms that learn from a replay buffer with one of TorchRL's losses share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.objectives import SoftUpdate

from torchrl_ext.algorithms.adam import BETAS, FlatAdam, flatten_
from torchrl_ext.algorithms.base import AlgorithmBase, RunContext
from torchrl_ext.algorithms.cloning.warm_up import CriticWarmUp
from torchrl_ext.algorithms.memory import (
    SMALLER_BATCH,
    Need,
    minibatch_need,
    weight_needs,
)
from torchrl_ext.algorithms.off_policy.distributional import Support
from torchrl_ext.algorithms.off_policy.output_layers import output_layers, output_path
from torchrl_ext.algorithms.off_policy.value_range import FittedRange, GivenRange, ValueRange
from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.algorithms.replay.frames import OUTCOMES
from torchrl_ext.algorithms.replay.n_step import STEPS
from torchrl_ext.algorithms.replay.priorities import WEIGHT
from torchrl_ext.algorithms.updates import Updates
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import Plan
from torchrl_ext.modules import batch_norm
from torchrl_ext.modules.agent import Agent, Explorer
from torchrl_ext.modules.heads import Head
from torchrl_ext.modules.inputs import Inputs
from torchrl_ext.modules.networks import Network

RAW = "raw"  # Where a minibatch has the frames as the buffer gave them.


class OffPolicy(AlgorithmBase):
    """One rank of such an algorithm. The buffer holds raw observations and the policy's samples.

    A subclass has `make_head`, `make_loss` and `learn`.

    Attributes:
        metrics: The names of what `learn` returns.
        parts: For each optimiser, the names of the loss's parameters that it trains.
        critics: How many networks of Q-values it trains beside the agent.
        betas: Adam's decay rates.
        has_targets: Whether its loss has target networks.
    """

    metrics: ClassVar[tuple[str, ...]]
    parts: ClassVar[dict[str, tuple[str, ...]]]
    critics: ClassVar[int] = 2
    betas: ClassVar[tuple[float, float]] = BETAS
    has_targets: ClassVar[bool] = True

    @classmethod
    def make_head(cls, env: EnvBase, config: Any, model: ModelConfig) -> Head:
        raise NotImplementedError

    @classmethod
    def make_agent(
        cls, env: EnvBase, config: Any, model: ModelConfig, inputs: Inputs | None = None
    ) -> Agent:
        agent = Agent(env, model, cls.make_head(env, config, model), inputs)
        agent.has_critic = cls.critics > 0
        return agent

    @classmethod
    def make_critics(cls, agent: Any, config: Any, model: ModelConfig) -> list[Network]:
        outputs = getattr(config, "atoms", None) or 1
        return [
            Network("critic", agent.observations, outputs, 1.0, model, agent.head.size)
            for _ in range(cls.critics)
        ]

    @classmethod
    def memory_needs(
        cls, agent: Agent, config: Any, model: ModelConfig, num_envs: int, steps: int
    ) -> Iterator[Need]:
        networks = nn.ModuleList([agent, *cls.make_critics(agent, config, model)])
        yield from weight_needs(networks)
        yield minibatch_need(networks, config.batch_size, "lower algo.batch_size")
        yield from Buffer.memory_needs(agent, config, num_envs)
        drawn = 8 * config.updates_per_batch(num_envs * steps) * config.batch_size
        remedy = f"lower algo.updates_per_frame or algo.batch_size, or {SMALLER_BATCH}"
        yield Need(
            "The indices of an iteration's minibatches take", drawn, remedy, config.buffer_on_host
        )

    def begin_run(self, run: RunContext) -> None:
        agent, config, ranks, device = self.agent, self.config, self.ranks, self.ranks.device.torch
        critics = [each.to(device) for each in self.make_critics(agent, config, run.model)]
        self._has_batch_norm = any(map(batch_norm.running_norms, [agent, *critics]))
        self.support = Support(config).to(device) if getattr(config, "atoms", None) else None
        fits_range = self.support is not None and config.value_range is None
        path = output_path(critics[0], self._zero_inputs(critics[0])) if fits_range else ()
        self.loss = loss = self.make_loss([self.keyed_critic(each) for each in critics])
        loss.make_value_estimator(gamma=config.gamma)
        self.optimizers = {
            name: FlatAdam(self._tensors(part), config.lr, config.max_grad_norm, betas=self.betas)
            for name, part in self.parts.items()
        }
        for optimizer in self.optimizers.values():
            ranks.broadcast_(optimizer.weights)
        if self.has_targets:
            SoftUpdate(loss, eps=0.99)  # It only sets the targets up. `move_targets` moves them.
        self._targets = self._flat_targets()
        self.value_range: ValueRange | None = None
        if self.support is not None and fits_range:
            self.value_range = FittedRange(self.support, config, ranks, output_layers(loss, path))
        elif self.support is not None:
            self.value_range = GivenRange(self.support, config, ranks)
        self.policy = Explorer(agent)
        self._total_frames, self._owed = 0, 0.0
        self._head_start: int | None = None
        self._warm_up: CriticWarmUp | None = None
        self._explore()
        self.replay = Buffer(agent, run.env, config, ranks, self.group)
        self.reader = self.replay.reader
        state = {
            "agent": agent,
            "loss": loss,
            "optimizers": self.optimizers,
            "targets": self._targets,
            "data": self.reader,
            "support": self.support,
        }
        self._updates = Updates(
            self.learn, state, ranks, run.fuse, run.total_updates, self.added_loss
        )

    def start_warnings(self, total_frames: int, batch_frames: int) -> Iterator[str]:
        config = self.config
        if self._has_batch_norm:
            yield (
                f"{config.name} never updates the statistics of BatchNorm layers. Use LayerNorm, "
                "or ppo."
            )
        if self.support is None and getattr(config, "value_range", None):
            yield "algo.value_range has no effect without algo.atoms."
        idle_frames = max(0, config.random_frames - 1) // batch_frames * batch_frames
        rank_frames = (total_frames - idle_frames) / self.ranks.world_size
        if rank_frames * config.updates_per_frame < self.group:
            yield (
                f"this run of {total_frames:,} frames will make no update, with "
                f"algo.random_frames={config.random_frames} and algo.updates_per_frame="
                f"{config.updates_per_frame:g}. Raise total_frames, or change those."
            )

    def collector_policy(self, env: EnvBase) -> Explorer:
        return self.policy

    def make_loss(self, critics: list[TensorDictModule]) -> Any:
        """A loss on the agent's device, over the keys of `draw`."""
        raise NotImplementedError

    def learn(self) -> Tensor:
        """One update, from `group` minibatches."""
        raise NotImplementedError

    @property
    def group(self) -> int:
        return 1

    def statistics(self) -> dict[str, Tensor]:
        """The networks' running statistics, which each rank's updates move by its own frames."""
        return {}

    @classmethod
    def epsilon(cls, config: Any, frames: int, head_start: int | None) -> float:
        """The probability of a random action after so many frames of this run.

        A run that starts from another has a `head_start`, in frames of the schedule.
        """
        return float(head_start is None and frames < config.random_frames)

    def head_start(self, state: dict[str, Any], given: frozenset[str]) -> int:
        """That of a run which starts from this state."""
        return 0

    def keyed(
        self, network: Network, out_keys: list[str], then: Any = None, more: Sequence[str] = ()
    ) -> TensorDictModule:
        """A network as the loss calls it.

        `then` turns its outputs, and the entries at `more`, into those of `out_keys`.
        """
        keys = ["action" if n == network.action_name else self._key(n) for n in network.names]
        module = _Positional(network, self.agent.autocast, then)
        return TensorDictModule(module, [*keys, *more], out_keys)

    def keyed_critic(self, critic: Network) -> TensorDictModule:
        if self.support is None:
            return self.keyed(critic, ["state_action_value"])
        return self.keyed(critic, ["state_action_value", "log_probs"], self.support.outputs)

    def keyed_options(self, out_key: str) -> TensorDictModule:
        """An actor with an output for each discrete option, under any action mask."""
        agent = self.agent
        mask = (agent.head.masked, ["allowed"]) if agent.observations.inputs.mask else ()
        return self.keyed(agent.actor, [out_key], *mask)

    def draw(self) -> TensorDictBase:
        """The next minibatch, with observations scaled by the statistics of now."""
        data, observations = self.reader.next(), self.agent.observations

        def seen(prefix: str) -> dict[Any, Tensor]:
            raw = {name: data[prefix + name] for name in observations.names}
            inputs = {self._key(name): value for name, value in observations(raw).items()}
            if observations.inputs.mask:
                inputs["allowed"] = observations.allowed(raw)
            return inputs

        frames: dict[Any, Any] = seen("now.")
        after = seen("next.") | {name: data[name] for name in OUTCOMES}
        frames |= {name: data[name] for name in (STEPS, WEIGHT) if name in data}
        if self.added_loss is not None:
            frames[RAW] = data
        frames |= {"action": data["sample"], "next": after}
        return TensorDict(frames, [self.config.batch_size])

    def report_errors(self, data: TensorDictBase, squared: bool = False) -> None:
        """Give prioritized replay the "td_error" that a loss has written into the last minibatch.

        TorchRL's losses weigh their frames themselves: they take the mean under `WEIGHT`.
        """
        if WEIGHT in data:
            errors = data["td_error"].detach().flatten()
            self.reader.report(errors.sqrt() if squared else errors)

    def descend(
        self,
        part: str,
        loss: Tensor,
        measured: Sequence[Tensor],
        data: TensorDictBase | None = None,
    ) -> Tensor:
        """Step an optimiser on the mean gradient of the ranks. Returns their mean metrics.

        The step that trains the actor passes its minibatch, for any loss that the user adds.
        """
        optimizer = self.optimizers[part]
        gradients = optimizer.gradients(loss)
        if self.added_loss is not None and data is not None:
            gradients = self.added_loss.added_to(gradients, optimizer.parameters, dict(data[RAW]))
        with torch.no_grad():
            flat = self._updates.average(torch.cat([*gradients, torch.stack(list(measured))]))
            gradient, metrics = flat.split([len(optimizer.weights), len(measured)])
            optimizer.step(gradient)
        return metrics

    def move_targets(self, weight: float | Tensor) -> None:
        for part, target in self._targets.items():
            target.lerp_(self.optimizers[part].weights[: len(target)], weight)

    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        self.take_in(batch)
        return self.learn_for(batch.numel(), progress, has_frames=bool(self.replay.count))

    @torch.no_grad()
    def take_in(self, batch: TensorDictBase) -> None:
        """Add it to the buffer, and to the statistics that all ranks share."""
        observations = self.agent.observations
        self.replay.add(batch)
        observations.update(observations.read(batch), self.ranks)

    @torch.no_grad()
    def learn_for(self, frames: int, progress: float, has_frames: bool) -> dict[str, Any]:
        """Move on by so many frames of each rank, with their updates if every buffer has frames."""
        config = self.config
        self._total_frames += frames * self.ranks.world_size
        self._explore()
        if config.lr_schedule == "linear":
            for optimizer in self.optimizers.values():
                optimizer.lr.fill_(config.lr * (1 - progress))
        if self._total_frames >= config.random_frames and has_frames:
            self._owed += frames * config.updates_per_frame / self.group
        count, self._owed = divmod(self._owed, 1)
        means = self._run_updates(int(count)) if count else [None] * len(self.metrics)
        metrics = dict(zip(self.metrics, means, strict=True))
        if self.value_range is not None:
            metrics |= self.value_range.metrics()
        lr = float(next(iter(self.optimizers.values())).lr)
        return metrics | {"lr": lr, "updates": int(count) * self.group}

    def update_plan(self) -> Plan:
        return self._updates.plan

    def count_trained_weights(self) -> int:
        return sum(len(optimizer.weights) for optimizer in self.optimizers.values())

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self._flat_weights() | self.statistics(),
            "optimizers": {name: each.state_dict() for name, each in self.optimizers.items()},
            "frames": self._total_frames,
            "owed": self._owed,
            "head_start": self._head_start,
            "warms_up": self._warm_up is not None,
            "value_range": self.value_range and self.value_range.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_weights(state)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        self._total_frames, self._owed = state["frames"], state["owed"]
        self._head_start = state.get("head_start")
        if state.get("warms_up"):
            self._warm_up_critics()
        if self.value_range is not None:
            self.value_range.load_state_dict(state.get("value_range"))
        self._explore()

    def load_initial_state(self, state: dict[str, Any], given: frozenset[str]) -> None:
        self._load_weights(state)
        if self.value_range is not None:
            self.value_range.start_from(state.get("value_range"))
        self._head_start = self.head_start(state, given)
        self._explore()

    def start_from_clone(self) -> None:
        self.move_targets(1.0)
        self._head_start = 0
        self._explore()
        if self.config.critic_warm_up:
            self._warm_up_critics()

    def rank_state_dict(self) -> dict[str, Tensor]:
        return self.replay.rank_state_dict()

    def replay_buffers(self) -> dict[str, Buffer]:
        return {"main": self.replay}

    def _warm_up_critics(self) -> None:
        critics = self._tensors(["qvalue_network_params"])
        self._warm_up = CriticWarmUp(self.optimizers, critics, self.config.critic_warm_up)

    def _load_weights(self, state: dict[str, Any]) -> None:
        for name, tensor in (self._flat_weights() | self.statistics()).items():
            saved = state["weights"][name]
            if saved.shape != tensor.shape:
                raise UsageError(
                    f"The saved critics do not fit: {name} has {len(saved):,} weights there and "
                    f"{len(tensor):,} here. Give them the same inputs, widths and algo.atoms."
                )
            tensor.copy_(saved)

    def _run_updates(self, count: int) -> list[Any]:
        """The means of their metrics."""
        statistics = list(self.statistics().values())
        written = [*self._targets.values(), *statistics]
        written += [tensor for each in self.optimizers.values() for tensor in each.written()]
        rows = []
        if self._warm_up is not None:
            self._warm_up.advance()
        if self.value_range is not None:
            self.value_range.prepare(self.replay.frames())
        undone = written if self.support is None else [*written, self.support.extremes]
        for loaded in self.replay.loads(count):
            self._updates.warm_up(undone, self.reader.rewind)
            self.reader.rewind()
            rows.append(self._updates.run(loaded))
        if self.value_range is not None:
            self.value_range.review(count * self.group)
        if self.ranks.world_size > 1:
            for tensor in filter(torch.is_floating_point, statistics):
                self.ranks.average_(tensor)
        self._updates.synchronize(written)
        return torch.cat(rows).mean(0).tolist()

    def _zero_inputs(self, critic: Network) -> dict[str, Tensor]:
        shapes = {**self.agent.observations.shapes, critic.action_name: (self.agent.head.size,)}
        device = self.ranks.device.torch
        return {name: torch.zeros(2, *shapes[name], device=device) for name in critic.names}

    def _key(self, name: str) -> str:
        """Where an observation lies in a minibatch. Its own name may mean something to the loss."""
        return f"input_{self.agent.observations.names.index(name)}"

    def _explore(self) -> None:
        self.policy.epsilon.fill_(self.epsilon(self.config, self._total_frames, self._head_start))

    def _tensors(self, names: Sequence[str]) -> list[Any]:
        """The trained parameters under these attributes of the loss, in a fixed order."""
        found = []
        for name in names:
            source = getattr(self.loss, name.removeprefix("target_"))
            if isinstance(source, Tensor):
                found.append(source)
                continue
            keys = sorted((k for k, v in source.items(True, True) if v.requires_grad), key=str)
            found += [getattr(self.loss, name).get(key) for key in keys]
        return found

    def _flat_targets(self) -> dict[str, Tensor]:
        """An optimiser's first parameters may have a target, which lies flat as they do."""
        children = dict(self.loss.named_children())
        return {
            part: flatten_(self._tensors([f"target_{names[0]}"]))
            for part, names in self.parts.items()
            if f"target_{names[0]}" in children
        }

    def _flat_weights(self) -> dict[str, Tensor]:
        weights = {part: optimizer.weights for part, optimizer in self.optimizers.items()}
        return weights | {f"{part}.target": target for part, target in self._targets.items()}


class _Positional(nn.Module):
    def __init__(self, network: Network, autocast: Callable[[], Any], then: Any) -> None:
        super().__init__()
        self.network, self._autocast, self._then = network, autocast, then

    def forward(self, *inputs: Tensor) -> Any:
        with self._autocast():
            outputs, _ = self.network(dict(zip(self.network.names, inputs, strict=False)), None)
        more = inputs[len(self.network.names) :]
        return outputs if self._then is None else self._then(outputs, *more)
