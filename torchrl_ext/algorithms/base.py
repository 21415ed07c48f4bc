"""What the trainer asks of every algorithm, built in or the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.addition import AddedLoss
from torchrl_ext.algorithms.memory import Need, count_weights, weight_needs
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.from_config import with_episode_starts
from torchrl_ext.fusion import Plan
from torchrl_ext.modules.agent import ActorCritic, Agent
from torchrl_ext.modules.inputs import Inputs

if TYPE_CHECKING:
    from torchrl_ext.algorithms.replay.buffer import Buffer


class RunContext(NamedTuple):
    """The run that an algorithm is built for.

    Attributes:
        total_updates: How many updates it has, which decides whether fusing them pays.
        sources: The agent of each of the algorithm's `source_keys`.
        load_weights: Gives an agent those that the run starts from, if it has any. The trainer does
            that after `begin_run` in any case.
    """

    env: EnvBase
    model: ModelConfig
    total_updates: int
    fuse: bool | str
    sources: Mapping[str, Agent]
    load_weights: Callable[[Agent], None]
    rollout_steps: int
    iterations: int


class AlgorithmBase:
    """One rank of an algorithm. Its class answers what is asked before there is a run.

    A subclass has `begin_run`, `collector_policy`, `learn_from`, `update_plan`, `state_dict` and
    `load_state_dict`. The agent is saved apart from it.

    Attributes:
        source_keys: The `algo` keys that name other runs, whose policies act beside its own. A run
            that names no env takes that of the first.
        added_loss: That of a user's class which extends it.
        collects: If not, no env is stepped, batches are empty, and its config has the
            `iteration_frames` that each rank learns from at a time.
        makes_clones: Whether its agent is an actor alone, for other kinds to start from.
        clone_defaults: None if it cannot start from one of those. Or else the config keys whose
            defaults differ then.
    """

    source_keys: tuple[str, ...] = ()
    collects, makes_clones = True, False
    clone_defaults: ClassVar[dict[str, Any] | None] = None
    config: Any
    agent: Any
    ranks: Ranks
    added_loss: AddedLoss | None = None

    @classmethod
    def prepare_env(cls, env: EnvBase, model: ModelConfig) -> EnvBase:
        """The env, with whatever further observations the algorithm needs."""
        return with_episode_starts(env) if model.recurrent or cls.source_keys else env

    @classmethod
    def make_agent(
        cls, env: EnvBase, config: Any, model: ModelConfig, inputs: Inputs | None = None
    ) -> Agent:
        """An untrained agent. It refuses an env whose actions the algorithm cannot learn."""
        return ActorCritic(env, model, inputs)

    @classmethod
    def memory_needs(
        cls, agent: Agent, config: Any, model: ModelConfig, num_envs: int, steps: int
    ) -> Iterator[Need]:
        """For batches of [num_envs, steps]. It is called on the meta device, as the agent was."""
        return weight_needs(agent)

    @classmethod
    def weights_kind(cls, config: Any) -> str:
        """A run can start from the weights of another of the same kind."""
        return config.name

    @classmethod
    def saved_epsilon(cls, config: Any, state: dict[str, Any]) -> float:
        """The probability of a uniformly random action, when `state_dict` gave this."""
        return 0.0

    @classmethod
    def for_run(
        cls,
        env: EnvBase,
        config: Any,
        model: ModelConfig,
        ranks: Ranks,
        *,
        total_updates: int,
        fuse: bool | str = "auto",
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        inputs: Inputs | None = None,
        sources: Mapping[str, Agent] | None = None,
        load_weights: Callable[[Agent], None] = lambda _: None,
        rollout_steps: int = 1,
        iterations: int = 1,
    ) -> Self:
        """The algorithm, with the same first weights on every rank."""
        agent = cls.make_agent(env, config, model, inputs).to(ranks.device.torch)
        agent.autocast = autocast
        for tensor in (*agent.parameters(), *agent.buffers()):
            ranks.broadcast_(tensor.data)
        algorithm = cls()
        algorithm.config, algorithm.agent, algorithm.ranks = config, agent, ranks
        sizes = rollout_steps, iterations
        run = RunContext(env, model, total_updates, fuse, sources or {}, load_weights, *sizes)
        algorithm.begin_run(run)
        return algorithm

    def begin_run(self, run: RunContext) -> None:
        """Make the optimisers, and all else that it needs beside the agent."""
        raise NotImplementedError

    def start_warnings(self, total_frames: int, batch_frames: int) -> Iterator[str]:
        """What the user should hear before a run of so many frames, over all ranks."""
        return iter(())

    def collector_policy(self, env: EnvBase) -> nn.Module:
        raise NotImplementedError

    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        """One iteration's updates. Returns metrics that are the same on every rank, or None."""
        raise NotImplementedError

    def update_plan(self) -> Plan:
        raise NotImplementedError

    def count_trained_weights(self) -> int:
        return count_weights([self.agent])

    def state_dict(self) -> dict[str, Any]:
        """What all ranks hold alike."""
        raise NotImplementedError

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def finite_part(self, state: dict[str, Any]) -> Any:
        """What has to be finite of a `state_dict`, or else the run has diverged."""
        return state

    def load_initial_state(self, state: dict[str, Any], given: frozenset[str]) -> None:
        """For `init_from`: take what another run's `state_dict` has learnt beside its agent.

        The config keys that the user has `given`, such as "algo.alpha_init", win over it.
        """

    def start_from_clone(self) -> None:
        """In place of `load_initial_state`, when the agent has been given a clone's actor."""

    def rank_state_dict(self) -> dict[str, Tensor]:
        """The tensors that belong to the running episodes of this rank's envs."""
        return {}

    def load_rank_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.rank_state_dict().items():
            tensor.copy_(state[name])

    def replay_buffers(self) -> dict[str, Buffer]:
        """This rank's, by name. Checkpoints hold their frames."""
        return {}
