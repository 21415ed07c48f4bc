"""A policy as a checkpoint holds it. Every use of trained weights goes through here."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchrl_ext.algorithms import algorithm_class
from torchrl_ext.algorithms.multi_agent.team import SINGLE, Team, agents_of
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.run import Config
from torchrl_ext.config.saved import read_saved
from torchrl_ext.deployment import probe
from torchrl_ext.envs.state import plain, restored
from torchrl_ext.errors import UsageError
from torchrl_ext.modules import weights as names
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.clones import from_clone
from torchrl_ext.modules.inputs import (
    Inputs,
    Observed,
    is_bookkeeping,
    observed_by,
    with_action_masks,
)
from torchrl_ext.modules.weights import Weights, load_weights, save_weights
from torchrl_ext.runs.env_description import DescribedEnv, summarize
from torchrl_ext.runs.migrations import finish_policy
from torchrl_ext.seeds import WEIGHTS, derive_seed, keeping_generators

# The config keys that set some of the weights. If the user gives one, those are not loaded.
SET_BY = {
    "model.action_range": names.LIMITS,
    "model.scale_actions": names.STRETCH,
    "model.action_scale": names.STRETCH,
    "model.log_std_init": names.STANDARD_DEVIATION,
}


def save_policies(agent: Agent | Team, described: dict[str, Any]) -> dict[str, Any]:
    """The "policies" of a checkpoint, from what each is to say about its env."""
    return {group: described[group] | _save(each) for group, each in agents_of(agent).items()}


def _save(agent: Agent) -> dict[str, Any]:
    inputs, weights = agent.observations.inputs.state_dict(), save_weights(agent)
    weights |= {n: plain(x, n) for n, x in weights.items() if not torch.is_tensor(x)}
    return {"inputs": inputs, "weights": weights, "probe": probe.take(agent)}


class SavedPolicy:
    """The reverse of `save_policies`.

    Args:
        checkpoint: Has the "policies", and the "config" that they were trained with.
        env: One at hand, in case the checkpoint does not describe its own.
        group: Which of its policies.

    Attributes:
        state: What `save_policies` gave for it.
        env: Has the specs and spaces that the policy was trained in, and no simulator.
    """

    def __init__(
        self, checkpoint: dict[str, Any], env: EnvBase | None, group: str = SINGLE
    ) -> None:
        self.config = read_saved(checkpoint["config"], "the checkpoint's config")
        self.state = finish_policy(checkpoint["policies"][group], self.config.model, env)
        self.env = DescribedEnv(self.state["env"])
        self._inputs = Inputs.from_state_dict(self.state["inputs"])
        weights = self.state["weights"].items()
        self._weights: Weights = {n: x if torch.is_tensor(x) else restored(x) for n, x in weights}

    def agent(self, config: Config, env: EnvBase, problem: str) -> Agent:
        """The agent as it was trained, which reads its observations where this env has them.

        Args:
            config: The checkpoint's, with any keys that the user has given.
            env: Where it is to act.
            problem: Begins the error, if it does not fit.
        """
        algorithm, inputs = (
            algorithm_class(config.algo),
            self.inputs_for(self.env, config.model),
        )
        with keeping_generators():  # What the user's networks draw as constants is as in training.
            torch.default_generator.manual_seed(derive_seed(self.config.seed, WEIGHTS))
            agent = algorithm.make_agent(self.env, config.algo, config.model, inputs)
        self._load(agent, self._weights, _set_by(config.given), config.given, problem)
        self._refuse_other_actions(env, problem)
        before, now = observed_by(self.env), observed_by(env)
        for name in agent.acting_names:
            found = _counterpart(name, before, now)
            if found is None or _summary(env, now, found) != _summary(self.env, before, name):
                here = "absent" if found is None else _summary(env, now, found)
                raise UsageError(
                    f"{problem} this env: the observation {name!r} is "
                    f"{_summary(self.env, before, name)} there and {here} here. Give the env the "
                    "observations that it was trained with."
                )
            agent.observations.keys[name] = now[found].key
        return agent

    def inputs_for(self, env: EnvBase, model: ModelConfig, is_new: bool = False) -> Inputs | None:
        """The inputs that it was trained with. None if this env or these keys call for others.

        A run that `is_new` also takes any masks of the env, which need no weights.
        """
        if model.input_keys() != self.config.model.input_keys():
            return None
        before, now = observed_by(self.env), observed_by(env)
        if any(not is_bookkeeping(name) for name in now.keys() - before.keys()):
            return None
        same = (
            name in now and _summary(env, now, name) == _summary(self.env, before, name)
            for name in self._inputs.encodings
        )
        if not all(same):
            return None
        return with_action_masks(self._inputs, env, model) if is_new else self._inputs

    def start(
        self, agent: Agent, env: EnvBase, given: Collection[str], problem: str, is_clone: bool
    ) -> None:
        """Give a new run's agent the weights, apart from those that the `given` keys set.

        Its actions stay as they were, if the new env allows them all. `is_clone` says that these
        are a clone's weights, and that the agent is another algorithm's.
        """
        weights = self._weights
        if is_clone:
            weights = from_clone(weights, self._inputs, self.config.model, agent, problem)
        own, anew = save_weights(agent), _set_by(given)
        self._refuse_other_order(env, problem)
        has_other_bounds = summarize(env, [])["action"] != summarize(self.env, [])["action"]
        if has_other_bounds and not names.has_same_bounds(own, weights):
            is_chosen = bool(anew & names.BOUNDS)
            is_kept = not is_chosen and names.lies_within(weights, own)
            if not is_kept:
                anew |= names.BOUNDS
            if not is_chosen:
                _warn_of_bounds(is_kept)
        self._load(agent, weights, anew, given, problem)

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
        self._refuse_other_order(env, "The saved run does not fit")
        self._load(agent, self._weights, set(), ["model.factory"], "The saved run does not fit")

    def _load(
        self, agent: Agent, weights: Weights, anew: set[str], given: Collection[str], problem: str
    ) -> None:
        """The parts of the actions' distribution that are named `anew` stay the agent's own."""
        weights = {n: x for n, x in weights.items() if not names.is_of_actions(n, anew)}
        weights |= {n: x for n, x in save_weights(agent).items() if names.is_of_actions(n, anew)}
        load_weights(agent, weights, self._inputs, problem)
        probe.check(agent, self.state.get("probe"), is_chosen="model.factory" in given)

    def _refuse_other_actions(self, env: EnvBase, problem: str) -> None:
        before, now = _actions(self.env), _actions(env)
        if before != now:
            raise UsageError(f"{problem} this env: its actions are {before} there and {now} here.")

    def _refuse_other_order(self, env: EnvBase, problem: str) -> None:
        before, now = list(_actions(self.env)), list(_actions(env))
        if before != now and set(before) & set(now):
            raise UsageError(
                f"{problem} this env: the parts of its action are {before} there and {now} here. "
                "Give the env's action space those, in that order."
            )


def _set_by(given: Collection[str]) -> set[str]:
    return {name for key in given for name in SET_BY.get(key, ())}


def _warn_of_bounds(is_kept: bool) -> None:
    outcome = "do not allow all of the policy's, so its actions are stretched to them"
    if is_kept:
        outcome = "are wider. It acts as before; to stretch its actions, give model.action_range"
    message = f"torchrl_ext: beside those of init_from, the bounds of this env's actions {outcome}."
    warnings.warn(message, stacklevel=2)


def _actions(env: EnvBase) -> dict[Any, str]:
    """Without the bounds of continuous ones, which the policy has itself."""
    return {key: text.partition(", low")[0] for key, text in summarize(env, [])["action"].items()}


def _summary(env: EnvBase, observed: dict[str, Observed], name: str) -> str:
    """An image is divided by its bound, so that counts too."""
    text, each = summarize(env, [name])["observation"][name], observed[name]
    return f"{text} up to {each.peak:g}" if each.spec.ndim > 3 else text


def _counterpart(name: str, before: dict[str, Observed], now: dict[str, Observed]) -> str | None:
    """What an observation is called now. It may have been renamed, if it has kept its place."""
    old, new = (
        {getattr(each.entry, "name", None) or n: n for n, each in observed.items()}
        for observed in (before, now)
    )
    own = next(word for word, n in old.items() if n == name)
    if own in new:
        return new[own]
    were, are = ([word for word in words if not is_bookkeeping(word)] for words in (old, new))
    if own in were and len(were) == len(are) and are[were.index(own)] not in old:
        return new[are[were.index(own)]]
    return None
