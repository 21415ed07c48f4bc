"""A policy as a checkpoint holds it. Every use of trained weights goes through here."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.algorithms import algorithm_class
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.saved import read_saved
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.inputs import Inputs, is_bookkeeping, observed_by
from torchrl_ext.modules.weights import is_action_bound, load_weights, save_weights
from torchrl_ext.runs.env_description import DescribedEnv, summarize
from torchrl_ext.runs.migrations import finish_policy

GROUP = "main"  # A checkpoint has a policy for each group of agents. A single agent is this one.


def save_policies(agent: Agent, description: dict[str, Any]) -> dict[str, Any]:
    """The "policies" of a checkpoint."""
    inputs = agent.observations.inputs.state_dict()
    return {GROUP: {"env": description, "inputs": inputs, "weights": save_weights(agent)}}


class SavedPolicy:
    """The reverse of `save_policies`.

    Args:
        checkpoint: Has the "policies", and the "config" that they were trained with.
        env: One at hand, in case the checkpoint does not describe its own.

    Attributes:
        env: Has the specs and spaces that the policy was trained in, and no simulator.
    """

    def __init__(self, checkpoint: dict[str, Any], env: EnvBase | None) -> None:
        self.config = read_saved(checkpoint["config"], "the checkpoint's config")
        state = finish_policy(checkpoint["policies"][GROUP], self.config.model, env)
        self.env = DescribedEnv(state["env"])
        self._inputs, self._weights = Inputs.from_state_dict(state["inputs"]), state["weights"]

    def inputs_for(self, env: EnvBase, model: ModelConfig) -> Inputs | None:
        """The inputs that it was trained with. None if this env or these keys call for others."""
        if model.input_keys() != self.config.model.input_keys():
            return None
        before, now = observed_by(self.env), observed_by(env)
        if any(not is_bookkeeping(name) for name in now.keys() - before.keys()):
            return None
        names = list(self._inputs.encodings)
        if summarize(env, names)["observation"] != summarize(self.env, names)["observation"]:
            return None
        images = [name for name in names if self._inputs.encodings[name].layout is not None]
        return self._inputs if all(now[name].peak == before[name].peak for name in images) else None

    def untrained(self, env: EnvBase, algo: Any, model: ModelConfig) -> Agent:
        return algorithm_class(algo.name).make_agent(env, algo, model, self.inputs_for(env, model))

    def load(self, agent: Agent, problem: str) -> None:
        """Give an agent the weights. If they do not fit, `problem` begins the error."""
        load_weights(agent, self._weights, self._inputs, problem)

    def start(self, agent: Agent, problem: str) -> None:
        """Give a new run's agent the weights. The bounds of actions stay those of its own env."""
        own = {name: value for name, value in save_weights(agent).items() if is_action_bound(name)}
        learnt = {name: value for name, value in self._weights.items() if not is_action_bound(name)}
        load_weights(agent, learnt | own, self._inputs, problem)

    def resume(self, agent: Agent, env: EnvBase) -> None:
        """A run goes on only with the observations and the actions that it had."""
        before = summarize(self.env, list(self._inputs.encodings))
        for kind, new in summarize(env, agent.observations.names).items():
            old = before[kind]
            for name in old | new:
                if old.get(name) != new.get(name):
                    raise UsageError(
                        f"The env has changed since this run was saved: the {kind} {name!r} was "
                        f"{old.get(name, 'absent')} and is now {new.get(name, 'absent')}. Restore "
                        "the env, or choose another run_dir."
                    )
        self.load(agent, "The saved run does not fit")
