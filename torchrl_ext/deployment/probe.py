"""Notices when the user's own networks no longer compute what they did with the same weights.

A checkpoint holds what its actor made of some fixed inputs. An edit of `model.factory`, or state
that is not in the `state_dict`, then shows when the policy is loaded.
"""

from __future__ import annotations

import math
import warnings

import torch
from torch import Tensor

from torchrl_ext.devices import resolve_device
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.own_actor import OwnAgent
from torchrl_ext.seeds import keeping_generators

ROWS = 8
TOLERANCE = 0.01  # Of the largest output. Devices round differently, as in TF32 convolutions.


def take(agent: Agent) -> Tensor | None:
    """None for a built-in network, and for one that does not repeat itself."""
    if agent.actor.encoders is not None:
        return None
    first, second = _outputs(agent)
    return first if torch.equal(first, second) else None


def check(agent: Agent, saved: Tensor | None, is_chosen: bool) -> None:
    """If the user has named the factory for this very call, a difference is only a warning."""
    if saved is None:
        return
    outputs = _outputs(agent)[0]
    if (outputs - saved).abs().max() <= TOLERANCE * saved.abs().max():
        return
    message = (
        "Your own actor gives other outputs than when it was saved, with the same "
        "weights. Its code has changed, or it has state that is not in its state_dict."
    )
    if not is_chosen:
        key = "algo.name" if isinstance(agent, OwnAgent) else "model.factory"
        raise UsageError(f"{message} Restore it, or to use it as it is, give {key} anew.")
    warnings.warn(f"torchrl_ext: {message}", stacklevel=2)


@torch.no_grad()
def _outputs(agent: Agent) -> list[Tensor]:
    """Of two calls."""
    device, inputs = next(agent.parameters()).device, {}
    for place, name in enumerate(agent.actor.names):
        shape = (ROWS, *agent.observations.shapes[name])
        values = (torch.arange(math.prod(shape), dtype=torch.float64) * 2.4 + place).sin()
        inputs[name] = values.reshape(shape).float().to(device)
    with keeping_generators(resolve_device(device).default_generator()):
        state = agent.initial_hidden_states(ROWS).get("actor")
        return [agent.actor(inputs, state)[0].cpu() for _ in range(2)]
