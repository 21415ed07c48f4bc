"""Loads weights that may come from another model or env."""

from __future__ import annotations

from typing import Any

from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.heads.continuous import log_of_scalar


def load_weights(agent: Agent, weights: dict[str, Any], problem: str) -> None:
    """Load an agent's state, or name all that does not fit."""
    own = agent.state_dict()
    weights = dict(_as_learnt_here(name, value, own) for name, value in weights.items())

    def shape(state: dict[str, Any], name: str) -> str:
        return str(list(getattr(state[name], "shape", ()))) if name in state else "absent"

    misfits = [
        f"{name} is {shape(weights, name)} there and {shape(own, name)} here"
        for name in own | weights
        if shape(own, name) != shape(weights, name) and not name.endswith("_extra_state")
    ]
    if misfits:
        more = f"; and {len(misfits) - 4} more" * (len(misfits) > 4)
        raise UsageError(
            f"{problem} this env and model: {'; '.join(misfits[:4])}{more}. Use the observations, "
            "the actions and the model keys that it was trained with."
        )
    agent.load_state_dict(weights)


def _as_learnt_here(name: str, value: Any, own: dict[str, Any]) -> tuple[str, Any]:
    """A deviation carries over from one `model.std_type` to the other."""
    path, _, last = name.rpartition(".")
    if name not in own and last == "log_std" and f"{path}.std" in own:
        return f"{path}.std", value.exp()
    if name not in own and last == "std" and f"{path}.log_std" in own:
        return f"{path}.log_std", log_of_scalar(value)
    return name, value
