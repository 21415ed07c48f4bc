"""The class that the user's own algorithms derive from."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.base import AlgorithmBase, RunContext
from torchrl_ext.distributed.collectives import adopt_rank_zero
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import load_function
from torchrl_ext.fusion import Plan
from torchrl_ext.modules import batch_norm
from torchrl_ext.modules.agent import Policy

RESERVED = {name for name in vars(AlgorithmBase) if name[0] != "_"}
RESERVED -= {"state_dict", "load_state_dict"}


class Prediction(NamedTuple):
    log_prob: Tensor
    entropy: Tensor
    value: Tensor


class Algorithm(AlgorithmBase):
    """An algorithm of your own, for `algo.name=py:FILE:CLASS`. Define `setup` and `update`.

    The annotated attributes of an inner class `Config` become its `algo` keys. The trainer builds
    an actor and a critic from the `model` keys, and collects with them. Learn with `predict`,
    `value` and `step`. Checkpoints hold what `state_dict` returns, for `load_state_dict`.

    Attributes:
        config: The values of its keys.
        agent: The actor and the critic, as one module.
        ranks: This process's place among the ranks.
        progress: The share of `total_frames` that was done before this batch.

    Examples:
        >>> import torch
        >>> from torchrl_ext import Algorithm, train
        >>> class Greedy(Algorithm):
        ...     class Config:
        ...         lr: float = 1e-2
        ...     def setup(self):
        ...         self.optimizer = torch.optim.Adam(self.agent.parameters(), self.config.lr)
        ...     def update(self, batch):
        ...         reward = batch["next", "reward"].squeeze(-1)
        ...         loss = -(self.predict(batch).log_prob * reward).mean()
        ...         self.step(self.optimizer, loss)
        ...         return {"policy_loss": loss}
        >>> summary = train("ppo", {"algo.name": Greedy, "total_frames": 2048})
    """

    class Config:
        pass

    progress = 0.0
    _optimizer_steps = 0

    def setup(self) -> None:
        """Make optimisers and any further networks. It is called once, on every rank."""

    def update(self, batch: TensorDictBase) -> Mapping[str, Any] | None:
        """Learn from this rank's [envs, steps] frames. Returns metrics, by name."""
        raise UsageError(f"{type(self).__name__} needs a method update(self, batch).")

    def predict(self, frames: TensorDictBase) -> Prediction:
        """What the agent now makes of some frames of a batch, with gradients.

        Returns:
            The `log_prob` of each action taken, the mean `entropy`, and each frame's `value`.
        """
        agent, raw = self.agent, self._read(frames)
        inputs, sample = agent.preprocess(raw), frames.get(agent.keys["sample"])
        with agent.autocast():
            outputs, value = (network(inputs, None)[0] for network in (agent.actor, agent.critic))
        outputs = agent.masked(outputs, raw)
        log_prob = agent.head.log_prob(outputs, sample.reshape(len(outputs), -1))
        entropy = agent.head.entropy(outputs)
        return Prediction(log_prob.reshape(frames.shape), entropy, value.reshape(frames.shape))

    def value(self, frames: TensorDictBase) -> Tensor:
        """The critic's value of each frame's observations, such as those of `batch["next"]`."""
        inputs = self.agent.preprocess(self._read(frames))
        with self.agent.autocast():
            return self.agent.critic(inputs, None)[0].reshape(frames.shape)

    def step(
        self, optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float | None = None
    ) -> None:
        """Take a step on the mean of all ranks' gradients. Every rank has to call it alike."""
        groups = optimizer.param_groups
        weights = [each for group in groups for each in group["params"] if each.requires_grad]
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        flat = self.ranks.average_(torch.cat([each.reshape(-1) for each in gradients]))
        for each, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            each.grad = part.view_as(each)
        if max_grad_norm is not None:
            nn.utils.clip_grad_norm_(weights, max_grad_norm)
        optimizer.step()
        self._optimizer_steps += 1

    def state_dict(self) -> dict[str, Any]:
        """By default: each attribute that is a number or a tensor, or has a `state_dict`.

        That of rank 0 is saved, and all ranks load it. The agent is saved anyway.
        """
        return {
            name: value.state_dict() if hasattr(value, "state_dict") else value
            for name, value in vars(self).items()
            if name not in ("agent", "_optimizer_steps")
            and (hasattr(value, "state_dict") or isinstance(value, Tensor | int | float))
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, on resuming."""
        for name, saved in state.items():
            own = getattr(self, name, None)
            if hasattr(own, "load_state_dict"):
                own.load_state_dict(saved)  # type: ignore[union-attr]
            elif isinstance(own, Tensor) and own.shape == saved.shape:
                own.detach().copy_(saved)
            elif isinstance(saved, Tensor):
                setattr(self, name, saved.to(self.ranks.device.torch))
            else:
                setattr(self, name, saved)

    @classmethod
    def weights_kind(cls, config: Any) -> str:
        """The class's name, as its file may have moved."""
        return config.name.rpartition(":")[2]

    @classmethod
    def instance_for(cls, config: Any) -> Any:
        own = load_function(config.name[len("py:") :])()
        if not isinstance(own, Algorithm):
            raise UsageError(f"{config.name} has to be a subclass of torchrl_ext.Algorithm.")
        _refuse_reserved_names(own)
        return own

    def begin_run(self, run: RunContext) -> None:
        self.config = copy.deepcopy(self.config)  # What it changes there is no setting of the run.
        agent = self.agent
        self.setup()
        if getattr(self.agent, "_orig_mod", self.agent) is not agent:
            raise UsageError("setup has replaced self.agent, which collects. Use another name.")
        self.agent = agent  # It has no `forward`, so torch.compile had nothing to compile.
        _refuse_reserved_names(self)

    def collector_policy(self, env: EnvBase) -> Policy:
        return Policy(self.agent, env.batch_size[0])

    def update_plan(self) -> Plan:
        return Plan("stock", "the update is your own, and runs as it is written")

    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        agent, ranks = self.agent, self.ranks
        self.progress, self._optimizer_steps = progress, 0
        raw = agent.observations.read(batch)
        for name, after in agent.observations.read_next(batch).items():
            batch.set(("next", agent.observations.keys[name]), after)
        with torch.enable_grad():
            metrics = as_metrics(self.update(batch) or {}, f"{type(self).__name__}.update")
        _refuse_reserved_names(self)
        with torch.no_grad():
            adopt_rank_zero(ranks, [each.data for each in agent.parameters()])
            agent.observations.update(raw, ranks)
            if batch_norm.running_norms(agent):
                batch_norm.refresh(agent, batch, ranks)
        given = sorted(name for name, value in metrics.items() if value is not None)
        sums = ranks.sum(torch.tensor([0, *map(metrics.get, given)], dtype=torch.float64))
        means = dict(zip(given, (sums[1:] / ranks.world_size).tolist(), strict=True))
        return {"updates": self._optimizer_steps, **metrics, **means}

    def _read(self, frames: TensorDictBase) -> dict[str, Tensor]:
        observations = self.agent.observations
        return {
            name: value.reshape(-1, *observations.raw[name].shape)
            for name, value in observations.read(frames).items()
        }


def _refuse_reserved_names(own: Algorithm) -> None:
    classes = set(type(own).__mro__) - set(Algorithm.__mro__)
    if taken := RESERVED & {name for each in (own, *classes) for name in vars(each)}:
        raise UsageError(
            f"{type(own).__name__} has a {min(taken)!r}, and the trainer uses that name. Rename it."
        )


def as_metrics(given: Any, source: str) -> dict[str, float | None]:
    """The user's metrics as plain numbers, under names that no spreadsheet takes for a formula."""
    if not isinstance(given, Mapping):
        raise UsageError(f"{source} gave a {type(given).__name__}, not metrics by name.")
    metrics: dict[str, float | None] = {}
    for name, value in given.items():
        if not (isinstance(name, str) and name[:1].isalpha() and name.isprintable()):
            raise UsageError(f"{source} gave the metric {name!r}. A name begins with a letter.")
        name = name.strip()  # As tables are read.
        try:
            value = value.detach() if isinstance(value, Tensor) else value
            metrics[name] = value if value is None or type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"The metric {name!r} of {source} is not one number.") from None
    return metrics
