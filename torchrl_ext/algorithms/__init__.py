"""The algorithms, and what the training loop asks of one."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torchrl_ext.algorithms.ppo_config import PPOConfig

if TYPE_CHECKING:
    from tensordict import TensorDictBase
    from torch import nn

    from torchrl_ext.modules.agent import Agent


class Algorithm(Protocol):
    """Built as `cls(env, config, model, ranks, iterations=, fuse=, autocast=)`."""

    agent: Agent
    policy: nn.Module  # For the collector.

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        """Learn from a batch, and return metrics that are the same on every rank."""

    def state_dict(self) -> dict[str, Any]:
        """What all ranks hold alike."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def rank_state(self) -> dict[str, Any]:
        """The tensors that belong to this rank's envs. Loading writes into them."""


class Entry(NamedTuple):
    config: type
    module: str  # Imported only when a run starts, because torch is slow to import.
    name: str

    def load(self) -> Any:
        return getattr(import_module(f"{__name__}.{self.module}"), self.name)


ALGORITHMS = {"ppo": Entry(PPOConfig, "ppo", "PPO")}
