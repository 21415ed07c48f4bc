"""The instructions that Python carries out. Each is bound to its memory when first reached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.devices.capture import Captured
from torchrl_ext.devices.resolve import resolve_device
from torchrl_ext.devices.transfer import Transfer
from torchrl_ext.fusion.eager import Resolver, Scratch, agree, bind, bind_guard
from torchrl_ext.fusion.forms import Form, flatten, unflatten
from torchrl_ext.fusion.hosts import Answer, Inert
from torchrl_ext.fusion.ir import Op, Unfusable
from torchrl_ext.fusion.ledger import Ledger
from torchrl_ext.fusion.memory import Memory
from torchrl_ext.fusion.native.driver import Machine
from torchrl_ext.fusion.schedule import Branch, Cells, Run, crosses, route
from torchrl_ext.fusion.tree import Block, Sizes

Action = Callable[[], int]  # Returns the position of the next instruction.

MISS = 0  # The position of the instruction that gives up on a step.
TOLERANCE = 1e-3  # Between native code and torch, after a whole run of ops.
STRIKES = 3  # Rounding can tip a comparison or an argmax, so one difference proves nothing.
WORDS_END = 5016  # Where the words of a generator's state end, and its spare normal follows.


class Miscompiled(Exception):
    """Native code keeps disagreeing with torch."""


class HostError(Exception):
    """Carries what a host call raised."""


class Actions:
    """Makes the actions of one program, and holds what they share within a step."""

    def __init__(
        self, memory: Memory, machine: Machine, on_failure: Callable[[str], None] | None
    ) -> None:
        self._on_failure = on_failure
        self.positions: dict[Block, int] = {}
        self.cells: dict[Block, Cells] = {}
        self.shared = Ledger()
        self._memory = memory
        self._machine = machine
        self._sizes: Sizes = ()
        self._calls: list[Callable[[], Answer]] = []
        self._calls_step = -1

    def answers(self) -> list[Answer]:
        """The host calls made in the step that is under way. Asking forgets them."""
        current = self._calls_step == self._machine.step
        self._calls_step = -1
        return [call() for call in self._calls] if current else []

    def run(self, run: Run, following: int) -> Action:
        memory, tensor = self._memory, self._memory.resolver(run.cells)
        draws = any(op.rng in memory.held for op in run.ops)

        def for_sizes(sizes: Sizes) -> Action:
            calls = self._bind_all([run.block.variant(op, sizes) for op in run.ops], tensor, varies)
            calls = [memory.push, *calls, memory.pull] if draws else calls

            def action() -> int:
                for call in calls:
                    call()
                return following

            return action

        varies = any(op in run.block.variants for op in run.ops)
        return self._by_sizes(for_sizes) if varies else for_sizes(())

    def branch(self, branch: Branch) -> Action:
        block, guard = branch.block, branch.guard

        def for_sizes(sizes: Sizes) -> Action:
            op = block.variant(guard.op, sizes)
            if guard.kind == "host":
                return self._host(branch, op, sizes)
            read = bind_guard(guard, op, self._memory.resolver(branch.cells))

            def action() -> int:
                outcome = read()
                if guard.sizes:
                    self._sizes = (*sizes, outcome)
                child = block.children.get((sizes, outcome))
                return MISS if child is None else self.positions[child]

            return action

        return self._by_sizes(for_sizes) if block.sized else for_sizes(())

    def check(
        self, run: Run, at: int, end: int, passed: Callable[[], None]
    ) -> tuple[Action, Action]:
        """Actions for both sides of some kernels, which compare them with torch on real data."""
        memory, tensor = self._memory, self._memory.resolver(run.cells)
        expected: list[tuple[Tensor, Tensor]] = []
        states: list[Tensor] = []
        strikes = 0

        def before() -> int:
            scratch = Scratch(run.ops, lambda buffer: memory.find(run.cells, buffer))
            memory.push()
            try:
                for op in run.ops:
                    bind(op, scratch)()
                states[:] = [generator.get_state() for generator, _ in memory.held.values()]
            finally:
                for generator, state in memory.held.values():
                    generator.set_state(state)
                memory.pull()
            expected[:] = [(tensor(view), scratch(view)) for view in run.checked]
            return at + 1

        def after() -> int:
            nonlocal strikes
            drawn = [
                (mine, theirs)
                for (_, mine), theirs in zip(memory.held.values(), states, strict=True)
            ]
            words = [(mine[:WORDS_END], theirs[:WORDS_END]) for mine, theirs in drawn]
            if all(agree(mine, theirs, TOLERANCE) for mine, theirs in (*expected, *words)):
                passed()
            else:
                for mine, theirs in (*expected, *drawn):
                    mine.copy_(theirs)
                if (strikes := strikes + 1) == STRIKES:
                    raise Miscompiled(f"native code for {run.ops[0].where} disagrees with torch")
            expected.clear()
            return end + 1

        return before, after

    def _bind_all(
        self, ops: list[Op], tensor: Resolver, varies: bool
    ) -> list[Callable[[], object]]:
        """Ops that all take one route: as one transfer, as one device graph, or one by one."""
        devices = {device for side in route(ops[0]) for device in side}
        cards = [resolve_device(device) for device in devices - {CPU.torch}]
        if all(map(crosses, ops)):
            targets, sources = (
                [tensor(o.outputs[0]) for o in ops],
                [tensor(o.reads[0]) for o in ops],
            )
            return [Transfer(cards[0], targets, sources)]
        calls = [bind(op, tensor) for op in ops]
        if self._on_failure is None or varies or len(devices) != 1 or not cards or len(ops) < 3:
            return calls

        def work() -> None:
            for call in calls:
                call()

        used = {op.rng for op in ops}
        generators = [g for buffer, g in self._memory.generators.items() if buffer in used]
        return [Captured(cards[0], work, generators, self._on_failure)]

    def _by_sizes(self, make: Callable[[Sizes], Action]) -> Action:
        made: dict[Sizes, Action] = {}

        def action() -> int:
            if self._sizes not in made:
                made[self._sizes] = make(self._sizes)
            return made[self._sizes]()

        return action

    def _host(self, branch: Branch, op: Op, sizes: Sizes) -> Action:
        memory, host, form = self._memory, op.target, op.kwargs["form"]
        inputs = list(map(memory.resolver(branch.cells), op.args))
        exits: dict[Any, tuple[list[Tensor], int]] = {
            outcome: (
                list(map(memory.resolver(self.cells[child]), child.ops[0].outputs)),
                self.positions[child],
            )
            for (key, outcome), child in branch.block.children.items()
            if key == sizes
        }
        shortcut = None
        usual: Any = None
        if exits:
            usual = next(iter(exits))
            outputs = dict(zip(usual.leaves, exits[usual][0], strict=True))
            shortcut = host.shortcut(dict(zip(form.leaves, inputs, strict=True)), outputs)
        call = shortcut or (lambda: host(unflatten(form, map(torch.clone, inputs))))
        usual_exit, watched = exits.get(usual), not isinstance(shortcut, Inert)

        def action() -> int:
            if watched:
                memory.push()
            try:
                result = call()
            except Exception as error:
                raise HostError from error
            finally:
                if watched:
                    memory.pull()
            states = memory.generator_states() if watched else []
            if result is None:
                outcome, way = usual, usual_exit
            else:
                outcome, tensors = _flatten_or_none(result)
                if (way := exits.get(outcome)) and tensors:
                    torch._foreach_copy_(way[0], tensors)
            redo = None
            if watched and self.shared and not self.shared.untouched():
                redo = self._undo_shared()

            def answer() -> Answer:
                kept = result if way is None else unflatten(outcome, way[0])
                return Answer(host, unflatten(form, inputs).clone(), kept.clone(), states, redo)

            if self._calls_step != self._machine.step:
                self._calls_step, self._calls = self._machine.step, []
            self._calls.append(answer)
            return MISS if way is None or redo is not None else way[1]

        return action

    def _undo_shared(self) -> Callable[[], None]:
        """The call changed objects that the graph depends on. Python has to run this step."""
        edits = self.shared.edits()
        for edit in edits:
            edit.undo()

        def redo() -> None:
            for edit in edits:
                edit.redo()

        return redo


def _flatten_or_none(data: TensorDictBase) -> tuple[Form | None, list[Tensor]]:
    try:
        return flatten(data)
    except Unfusable:
        return None, []
