"""A clone's weights, for an agent that has a critic or another head, and is to act just alike."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.modules import weights as names
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.heads.continuous import NO_BOUND, SquashedHead, TanhHead
from torchrl_ext.modules.inputs import Inputs
from torchrl_ext.modules.weights import Weights

# The statistics of a clone's observations weigh at least as much as so many frames. A few episodes'
# would be swept away by the first batches, and the actor's inputs with them.
LEAST_FRAMES = 1e6


def from_clone(
    clone: Weights, inputs: Inputs, model: ModelConfig, agent: Agent, problem: str
) -> Weights:
    """For the agent. What the clone lacks stays the agent's own.

    Args:
        clone: Its weights.
        inputs: Its inputs.
        model: Its `model` keys.
        agent: The new run's.
        problem: Begins an error.
    """
    state = agent.state_dict()
    own = dict(zip(names.checkpoint_names(state, inputs), state.values(), strict=True))
    weights = clone | {name: x for name, x in own.items() if name.startswith("critic.")}
    for name, totals in clone.items():
        if name.startswith("observations.") and name.endswith("_extra_state") and totals[0].any():
            weights[name] = torch.cat([totals[:1].clamp_min(LEAST_FRAMES), totals[1:]])
    if isinstance(agent.head, TanhHead):
        return _for_tanh(weights, model, agent, problem)
    table = getattr(agent.head, "combinations", None)
    if table is not None:  # The logit of a combination is the sum of those of its options.
        firsts = torch.tensor([0, *agent.head.counts[:-1]]).cumsum(0)
        for name in _last_layer(model, problem):
            weights[name] = weights[name][table.cpu() + firsts].sum(1)
    return weights


def _for_tanh(weights: Weights, model: ModelConfig, agent: Agent, problem: str) -> Weights:
    bounds = [weights.get(f"actions.{end}") for end in names.LIMITS]
    if all(bound is None for bound in bounds):
        raise UsageError(
            f"{problem} this algorithm, which takes this env's whole numbers for continuous "
            "actions, where the clone chooses among them. Go on with ppo."
        )
    if not (model.squash_mean and all(x is not None and x.abs().max() < NO_BOUND for x in bounds)):
        raise UsageError(
            f"{problem} this algorithm, whose actions are a tanh within bounds. Clone continuous "
            "actions with model.squash_mean=true, and with model.action_range if the env has no "
            "bounds. Or go on with ppo."
        )
    if isinstance(agent.head, SquashedHead):  # Its further outputs are log standard deviations.
        weight, bias = _last_layer(model, problem)
        weights[weight] = _extended(weights[weight], 0.0)
        weights[bias] = _extended(weights[bias], model.log_std_init)
    unused = (*names.STRETCH, *names.STANDARD_DEVIATION)
    return {name: x for name, x in weights.items() if not names.is_of_actions(name, unused)}


def _last_layer(model: ModelConfig, problem: str) -> list[str]:
    if model.factory is not None:
        raise UsageError(
            f"{problem} this algorithm, whose actor has other outputs, and the last layer of "
            "model.factory is unknown. Clone without that key, or go on with ppo."
        )
    return [f"actor.layers.{2 * len(model.hidden)}.{part}" for part in ("weight", "bias")]


def _extended(rows: Tensor, value: float) -> Tensor:
    return torch.cat([rows, torch.full_like(rows, value)])
