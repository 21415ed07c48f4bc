"""Which agents share a policy."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torchrl_ext.envs.spaces import RESERVED
from torchrl_ext.errors import UsageError, nearest

UNNUMBERED = "agents"  # The kind of an agent whose name has no number to take off.
_NUMBERED = re.compile(r"([^\W\d_].*?)[\W_]*\d+")
_TAKEN = {*RESERVED, "state", "step_count"}  # A group's name is a key beside these.


def group_agents(spaces: Mapping[str, Any], given: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The agents of each group. A group's name is fit to be a key, and part of a file's name.

    Args:
        spaces: Each agent's observation and action spaces, by its name.
        given: The user's groups. Without any, agents of one kind and of equal spaces form one.
    """
    if given:
        _check(spaces, given)
        return {name: list(agents) for name, agents in given.items()}
    found: list[tuple[str, list[str]]] = []
    for agent, own in spaces.items():
        kind = match[1] if (match := _NUMBERED.fullmatch(agent)) else UNNUMBERED
        alike = (agents for other, agents in found if other == kind and spaces[agents[0]] == own)
        if (agents := next(alike, None)) is None:
            found.append((kind, [agent]))
        else:
            agents.append(agent)
    counts, groups = Counter(kind for kind, _ in found), dict[str, list[str]]()
    for kind, agents in found:
        name = re.sub(r"\W+", "_", kind if counts[kind] == 1 else agents[0])
        while not _is_fit(name) or name.lower() in map(str.lower, groups):
            name = f"group_{name}"
        groups[name] = agents
    return groups


def _is_fit(name: str) -> bool:
    return bool(re.fullmatch(r"[^\W_]\w*", name)) and name not in _TAKEN


def _check(spaces: Mapping[str, Any], groups: Mapping[str, list[str]]) -> None:
    listed = Counter(agent for agents in groups.values() for agent in agents)
    for agent in [*listed, *spaces]:
        if agent not in spaces:
            raise UsageError(
                f"env.groups names {agent!r}, which is no agent of this env."
                f"{nearest(agent, spaces)} It has {', '.join(spaces)}."
            )
        if listed[agent] != 1:
            raise UsageError(
                f"env.groups names {agent!r} {listed[agent]} times. Put each agent in one group."
            )
    for name, agents in groups.items():
        if not _is_fit(name):
            raise UsageError(
                f"A group cannot be called {name!r}. Use letters, digits and _, and none of "
                f"{', '.join(sorted(_TAKEN))}."
            )
        if not agents:
            raise UsageError(f"The group {name!r} of env.groups has no agents. Leave it out.")
        for agent in agents:
            if spaces[agent] != spaces[agents[0]]:
                raise UsageError(
                    f"{agents[0]} and {agent} have different spaces, so they cannot share the "
                    f"policy of the group {name!r}. Give each a group of its own in env.groups."
                )
