"""Reads `reset` and `step` again and again, until the layout holds every state that they leave."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torchrl_ext.envs.compiled.rules  # noqa: F401
from torchrl_ext.envs.compiled.boundary import OUTCOME, Boundary
from torchrl_ext.envs.compiled.errors import Reason, Refusal, Restart, TooLarge
from torchrl_ext.envs.compiled.graph.nodes import TRUE
from torchrl_ext.envs.compiled.graph.program import Column, Key, Program
from torchrl_ext.envs.compiled.python.context import Context, Facts, Position, reading
from torchrl_ext.envs.compiled.python.flow import Dead
from torchrl_ext.envs.compiled.state.layout import Layout, Writes
from torchrl_ext.envs.compiled.state.rows import Storer
from torchrl_ext.envs.compiled.state.world import World

T = TypeVar("T")
MAX_ROUNDS, MAX_RESTARTS = 60, 100
MAX_OPERATIONS = 30_000  # Of a step or a reset.
RECURSION_LIMIT = 20_000  # Each call of the env's takes dozens of the compiler's.


@dataclass
class Programs:
    """An env's programs.

    Attributes:
        before: The layout of envs that have just been built.
        layout: That of all later states.
        start: The first reset, which leads from the one to the other.
    """

    before: Layout
    layout: Layout
    start: Program
    reset: Program
    step: Program


class Analysis:
    def __init__(self, world: World, boundary: Boundary) -> None:
        self.world, self.boundary, self.facts = world, boundary, Facts()
        self._is_settling = False

    @contextmanager
    def reading(self) -> Iterator[Context]:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, RECURSION_LIMIT))
        self.world.rewind()
        try:
            with reading(self.world, self.facts) as context:
                context.stack.append(Position("", 0, 0, False))
                try:
                    yield context
                except Refusal as refusal:  # The interpreter's many frames would bury its line.
                    raise refusal.with_traceback(None) from None
                except TooLarge as error:
                    raise Refusal.of(Reason(context.last_line, self._too_large(error))) from None
                finally:
                    self.facts.work += context.work * self._is_settling
        finally:
            sys.setrecursionlimit(limit)

    def _too_large(self, error: TooLarge) -> str:
        text = f"It is too large: {error}."
        if self.facts.growing:
            return (
                f"{text} {self.facts.growing} keeps growing. Use an array of a fixed size for it."
            )
        return f"{text} Use whole arrays in place of long loops."

    def read(
        self,
        source: Layout,
        target: Layout,
        work: Callable[[], Writes | None],
        inputs: dict[Key, Column],
        outputs: dict[Key, Column],
        storer: Storer,
        varied: Collection[str] = (),
    ) -> Program:
        """The program that loads one layout, does the work and stores the other."""
        inputs = source.columns | inputs
        with self.reading() as context:
            try:
                source.load()
                writes = work() or []
                context.path = TRUE
                writes += target.store(storer, varied)
            except Dead:
                writes = []
            return Program(
                inputs,
                target.columns | outputs,
                writes,
                context.faults,
                context.branches,
                context.limits,
            )

    def programs(
        self, before: Layout, also: Callable[[Layout, Storer], Any] | None = None
    ) -> Programs:
        """`also` stores further states, which the layout has to hold as well."""
        self._is_settling = True
        try:
            return retrying(lambda: self._settle(before, also))
        finally:
            self._is_settling, self.facts.work = False, 0

    def _settle(self, before: Layout, also: Callable[[Layout, Storer], Any] | None) -> Programs:
        layout, boundary = Layout(self.world), self.boundary
        observed = boundary.observed
        for _ in range(MAX_ROUNDS):
            storers, places = [Storer() for _ in range(4)], len(self.world.places)
            start = self.read(before, layout, boundary.start, {}, observed, storers[0])
            if not start.writes:
                return Programs(before, layout, start, start, start)
            if also is not None:
                also(layout, storers[3])
            step = self.read(
                layout, layout, boundary.step, boundary.actions, observed | OUTCOME, storers[1]
            )
            if storers[1].has_grown:
                continue
            reset = self.read(layout, layout, boundary.reset, {}, observed, storers[2])
            if len(self.world.places) == places and not any(x.has_grown for x in storers):
                return _within_limits(Programs(before, layout, start, reset, step))
        raise Refusal(
            "This env cannot be compiled. Its state keeps taking new forms. Keep it in numbers, "
            "and in arrays and lists of a fixed size."
        )


def retrying(work: Callable[[], T]) -> T:
    for _ in range(MAX_RESTARTS):
        try:
            return work()
        except Restart:
            continue
    raise Refusal("This env cannot be compiled. It has too many lists that grow. Use arrays.")


def _within_limits(programs: Programs) -> Programs:
    for name in ("reset", "step"):
        if (count := len(getattr(programs, name).nodes())) > MAX_OPERATIONS:
            raise Refusal(
                f"This env cannot be compiled. Its {name} has {count:,} operations, with its loops "
                f"unrolled, of at most {MAX_OPERATIONS:,}. Use whole arrays in place of long loops."
            )
    return programs
