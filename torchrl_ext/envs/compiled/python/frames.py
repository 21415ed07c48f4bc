"""The variables of one call, and the functions that are defined inside a step."""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchrl_ext.envs.compiled.errors import Line
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import Position, now, refuse
from torchrl_ext.envs.compiled.python.dispatch import Symbolic
from torchrl_ext.envs.compiled.python.heap import lift, lift_shared
from torchrl_ext.envs.compiled.python.objects import Table
from torchrl_ext.envs.compiled.python.source import Source
from torchrl_ext.envs.compiled.python.values import MISSING


@dataclass(eq=False)
class Function(Symbolic):
    """A function whose source is read.

    Attributes:
        real: The function itself, or the real one inside which it is defined.
        defaults: The values of its parameters that have one, by name.
        parent: The call inside which it is defined.
    """

    source: Source
    real: types.FunctionType
    defaults: dict[str, Any]
    parent: Frame | None = None

    @property
    def is_own(self) -> bool:
        """Whether this is code of the env, and not of this package."""
        return not self.real.__globals__.get("__name__", "").startswith("torchrl_ext.")


class Frame:
    """One call of a function, or one comprehension.

    Attributes:
        end: Where `return` leads.
        loops: For each loop around the present statement, where `break` and `continue` lead.
        consumer: What a generator yields to.
    """

    def __init__(self, function: Function, names: frozenset[str], parent: Frame | None) -> None:
        self.function, self.names, self.parent = function, names, parent
        self.variables = Table(dict)
        self.file = function.real.__code__.co_filename
        self.is_own = function.is_own
        self.end = flow.Target()
        self.loops: list[tuple[flow.Target, flow.Target]] = []
        self.consumer: Callable[[Any], None] | None = None

    def position(self, node: Any) -> Position:
        return Position(self.file, node.lineno, node.col_offset, self.is_own)

    def note_branch(self, node: Any, condition: Node) -> None:
        """Keep the conditions of both arms, so that each can be compared with the real env."""
        context = now()
        if self.is_own and flow.possible(condition) and not flow.certain(condition):
            line = Line(self.file, node.lineno)
            for arm, flag in enumerate((build.negate(condition), condition)):
                key = line, (node.col_offset, node.end_col_offset, arm)
                context.branches.setdefault(key, []).append(build.both(context.path, flag))

    def private(self, name: str) -> str:
        owner = self.function.source.owner.lstrip("_")
        is_private = name.startswith("__") and not name.endswith("__") and owner
        return f"_{owner}{name}" if is_private else name

    def load(self, name: str) -> Any:
        if (frame := self._home(name)) is not None:
            return flow.present(frame.variables.get(name), UnboundLocalError, name)
        real = self.function.real
        if name in real.__code__.co_freevars:
            cell = real.__closure__[real.__code__.co_freevars.index(name)]  # type: ignore[index]
            return lift_shared(flow.really(getattr, cell, "cell_contents"), cell, "cell_contents")
        if name in real.__globals__:
            value = real.__globals__[name]
            return lift_shared(value, real.__globals__, name) if self.is_own else lift(value)
        return flow.present(vars(builtins).get(name, MISSING), NameError, name)

    def store(self, name: str, value: Any) -> None:
        if (frame := self._home(name)) is None:
            refuse(f"{name} outlasts the call, but is no attribute. Keep it in self.{name}.")
        frame.variables.set(name, value)

    def first_argument(self) -> Any:
        arguments: ast.arguments = self.function.source.tree.args
        return self.load([*arguments.posonlyargs, *arguments.args][0].arg)

    def _home(self, name: str) -> Frame | None:
        frame: Frame | None = self
        while frame is not None and name not in frame.names:
            frame = frame.parent
        return frame
