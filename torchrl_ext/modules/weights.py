"""An agent's weights under the names that checkpoints use, where observations go by name."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.heads.continuous import GaussianHead, log_of_scalar
from torchrl_ext.modules.inputs import Inputs

Weights = dict[str, Any]

MOST_SHOWN = 4  # Of the things that do not fit.
# The parts of a distribution over continuous actions.
LIMITS, STRETCH, STANDARD_DEVIATION = ("low", "high"), ("centre", "reach"), ("log_std", "std")
BOUNDS = {*LIMITS, *STRETCH}


def checkpoint_names(keys: Iterable[str], inputs: Inputs) -> list[str]:
    """The name of each key of an agent's `state_dict`. What a user has added keeps its own."""
    prefixes = {"head.": "actions."}
    for i, name in enumerate(inputs.encodings):
        prefixes[f"observations.parts.{i}."] = f"observations.{name}."
    for role, names in (("actor", inputs.actor), ("critic", inputs.critic)):
        prefixes[f"{role}.body."] = f"{role}.layers."
        for i, name in enumerate(names):
            prefixes[f"{role}.encoders.{i}."] = f"{role}.encoders.{name}."
    start = re.compile("^(" + "|".join(map(re.escape, prefixes)) + ")")
    return [start.sub(lambda match: prefixes[match[0]], key) for key in keys]


def save_weights(agent: Agent) -> Weights:
    state = agent.state_dict()
    return dict(
        zip(checkpoint_names(state, agent.observations.inputs), state.values(), strict=True)
    )


def is_of_actions(name: str, parts: Collection[str]) -> bool:
    return name.startswith("actions.") and name.rpartition(".")[2] in parts


def is_action_bound(name: str) -> bool:
    """These belong to the env, are not learnt, and may be infinite."""
    return is_of_actions(name, BOUNDS)


def has_same_bounds(first: Weights, second: Weights) -> bool:
    one, other = (
        {n: x.tolist() for n, x in w.items() if is_action_bound(n)} for w in (first, second)
    )
    return one == other


def lies_within(inner: Weights, outer: Weights) -> bool:
    """Whether the limits of the second allow every action that those of the first do."""
    low, high, outer_low, outer_high = (
        [bound for name, x in weights.items() if is_of_actions(name, [end]) for bound in x.tolist()]
        for weights in (inner, outer)
        for end in LIMITS
    )
    ends = zip(outer_low, low, high, outer_high, strict=False)
    return len(low) == len(outer_low) and all(a <= b and c <= d for a, b, c, d in ends)


def load_weights(agent: Agent, weights: Weights, inputs: Inputs, problem: str) -> None:
    """Load weights that were learnt on these inputs, or name all that does not fit.

    An observation may have been renamed, if it has kept its place.
    """
    is_stretched = any(is_of_actions(name, STRETCH) for name in weights)
    for head in agent.head.modules():
        if isinstance(head, GaussianHead) and is_stretched != (head.centre is not None):
            head.centre, head.reach = (head.low.clone() if is_stretched else None for _ in STRETCH)
    state, own_inputs = agent.state_dict(), agent.observations.inputs
    names = checkpoint_names(state, inputs)
    own = dict(zip(names, state.values(), strict=True))
    weights = dict(_as_learnt_here(name, value, own) for name, value in weights.items())
    weights = {name: x for name, x in weights.items() if name in own or not _is_added(name)}
    weights = {name: x for name, x in own.items() if _is_added(name)} | weights
    misfits = [*_misfit_inputs(inputs, own_inputs), *_misfit_shapes(weights, own)]
    if misfits:
        if len(misfits) > MOST_SHOWN:
            misfits[MOST_SHOWN:] = [f"and {len(misfits) - MOST_SHOWN} more"]
        raise UsageError(
            f"{problem} this env and model: {'; '.join(misfits)}. Use the observations, "
            "the actions and the model keys that it was trained with."
        )
    state.update(zip(list(state), map(weights.get, names), strict=True))
    agent.load_state_dict(state)  # Unlike a plain dict, it tells each module its version.


def _is_added(name: str) -> bool:
    """By the `setup` of a user's algorithm. No action depends on it, so either side may lack it."""
    return not re.match(r"(observations|actions|(actor|critic)\.(layers|encoders|cell))\.", name)


def _misfit_shapes(saved: Weights, own: Weights) -> Iterator[str]:
    def shape(weights: Weights, name: str) -> str:
        if name not in weights:
            return "absent"
        free = name.endswith("_extra_state")  # A module checks that for itself.
        return "present" if free else str(list(weights[name].shape))

    for name in own | saved:
        if shape(saved, name) != shape(own, name):
            yield f"{name} is {shape(saved, name)} there and {shape(own, name)} here"


def _misfit_inputs(saved: Inputs, own: Inputs) -> Iterator[str]:
    """Weights of the right shapes can still get another's observation, or one in other units."""
    for role in ("actor", "critic"):
        there, here = getattr(saved, role), getattr(own, role)
        changed = [(old, new) for old, new in zip(there, here, strict=False) if old != new]
        moved = any(old in own.encodings or new in saved.encodings for old, new in changed)
        if moved or (role == "actor" and len(there) != len(here)):
            yield f"model.{role}_keys are {there} there and {here} here"
    for (name, new), old in zip(own.encodings.items(), saved.encodings.values(), strict=False):
        if old != new:
            yield f"{name} is {old.describe()} there and {new.describe()} here"


def _as_learnt_here(name: str, value: Any, own: Weights) -> tuple[str, Any]:
    """A standard deviation carries over from one `model.std_type` to the other."""
    path, _, last = name.rpartition(".")
    if name not in own and last == "log_std" and f"{path}.std" in own:
        return f"{path}.std", value.exp()
    if name not in own and last == "std" and f"{path}.log_std" in own:
        return f"{path}.log_std", log_of_scalar(value)
    return name, value
