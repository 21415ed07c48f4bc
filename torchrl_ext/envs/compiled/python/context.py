"""Where the reading of a program stands, and what earlier readings have learnt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import gymnasium

from torchrl_ext.envs.compiled.errors import Line, Reason, Refusal, Restart
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import TRUE, Node
from torchrl_ext.envs.compiled.graph.program import Fault

FIRST_BOUND = 2
# A message names the line that has called this code.
BASES = gymnasium.spaces.__path__[0], gymnasium.core.__file__


@dataclass
class Facts:
    """What readings and trials have shown. The source is read again whenever it changes.

    Attributes:
        margin: A factor on the bounds.
        bounds: How many rounds the loop at each site has been seen to need.
        sizes: The values that a size has had at each site.
        tails: For the path of a list that keeps growing: how many of its last items are kept.
        whole: The paths of lists that are read as a whole, and so cannot be logs.
        bitmaps: For the path of a set that keeps growing: its `Bitmap`.
        growing: The path of the last list that was given more room.
        work: What the readings for the present layout have cost, in about microseconds.
        by_reference: The ids of tables whose items have to keep their identity.
        dropped: The paths of the slots that keep nothing, each with the reason.
    """

    margin: int = 1
    bounds: dict[Any, int] = field(default_factory=dict)
    sizes: dict[Any, set[int]] = field(default_factory=dict)
    tails: dict[str, int] = field(default_factory=dict)
    whole: set[str] = field(default_factory=set)
    bitmaps: dict[str, Any] = field(default_factory=dict)
    growing: str = ""
    work: int = 0
    by_reference: set[int] = field(default_factory=set)
    dropped: dict[str, Reason] = field(default_factory=dict)


class Position(NamedTuple):
    """Where one call on the stack stands. Messages name the innermost that is the env's own."""

    file: str
    line: int
    column: int
    is_own: bool


class Context:
    """One reading of one program.

    Attributes:
        world: The real objects.
        path: The condition under which the present statement runs.
        alive: False for envs that are known to have met a fault, whose values do not matter.
        exits: The targets of jumps that have not arrived yet.
        handlers: The `except` clauses in force, innermost last, each with its classes.
        recursions: For each function on the stack, the count of its calls to itself.
        heap: What stands for each real object, by its id.
        limits: Loops that have reached their bound, and go on only by the margin.
        counter: That of the `Stream`.
    """

    def __init__(self, world: Any, facts: Facts) -> None:
        self.world, self.facts = world, facts
        self.path = self.alive = TRUE
        self.exits: list[Any] = []
        self.handlers: list[tuple[Any, Any]] = []
        self.stack: list[Position] = []
        self.recursions: dict[Any, Any] = {}
        self.heap: dict[int, Any] = {}
        self.faults: list[Fault] = []
        self.limits: list[Fault] = []
        self.branches: dict[tuple[Line, Any], list[Node]] = {}
        self.counter: Node = TRUE
        self.statements = 0
        self.last_line = Line("", 0)

    @property
    def line(self) -> Line:
        own = [x for x in self.stack if x.is_own and not x.file.startswith(BASES)]
        return Line(own[-1].file, own[-1].line) if own else Line("", 0)

    @property
    def work(self) -> int:
        graph = build.current.get()
        return 40 * self.statements + 12 * len(graph.nodes) + 2 * graph.formulas.total_work

    @property
    def site(self) -> tuple[Position, ...]:
        return tuple(self.stack)


_current: ContextVar[Context] = ContextVar("context")
now = _current.get


@contextmanager
def reading(world: Any, facts: Facts) -> Iterator[Context]:
    graph = build.current.set(build.Graph())
    token = _current.set(context := Context(world, facts))
    try:
        yield context
    finally:
        _current.reset(token)
        build.current.reset(graph)


def reason(text: str, learn: Callable[[], None] | None = None) -> Reason:
    return Reason(now().line, text, learn)


def refuse(why: str | Reason) -> NoReturn:
    why = reason(why) if isinstance(why, str) else why
    why = why if why.line.number else why._replace(line=now().line)
    if why.learn is not None:
        why.learn()
        now().facts.dropped.clear()
        raise Restart
    raise Refusal.of(why)
