"""Makes the host callbacks of a replayed step, and keeps their results in case it is taken back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.backends.base import MISS, Cursor
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.ops import Op
from torchrl_ext.fusion.ir.tree import Block, Sizes
from torchrl_ext.fusion.ir.tree_spec import TreeSpec, flatten, strided_copy, unflatten
from torchrl_ext.fusion.runtime.memory import Memory
from torchrl_ext.fusion.runtime.shared import Shared
from torchrl_ext.fusion.state.records import Edit
from torchrl_ext.fusion.trace.callbacks import NativeCall, RecordedCall, UnguardedCall


class CallbackError(Exception):
    """Its `__cause__` is what a callback raised."""


class Callbacks:
    """The callbacks of one program.

    Args:
        memory: The program's memory.
        cursor: Where it stands.
        positions: The position of each block's first instruction.

    Attributes:
        shared: The state that a callback might change.
        calling: Whether a callback is under way.
        native: For each block whose call a driver could make: its function, and where to go on.
    """

    def __init__(self, memory: Memory, cursor: Cursor, positions: dict[Block, int]) -> None:
        self.shared, self.calling = Shared((), ()), False
        self._memory, self._cursor, self._positions = memory, cursor, positions
        self._made: list[Callable[[], RecordedCall]] = []  # Lazy, as few steps are taken back.
        self._made_in_step = -1
        self.native: dict[Block, tuple[tuple[int, int, int], int]] = {}
        self._contents: dict[int, tuple[list[Tensor], list[Tensor]]] = {}  # Around those calls.

    def take_calls(self, undo: bool) -> list[RecordedCall]:
        """The calls made in the step that is under way. Asking forgets them.

        Args:
            undo: Whether to take back what they have written, for a step that is to run again.
        """
        current = self._made_in_step == self._cursor.step
        self._made_in_step = -1
        calls = self.last_calls() if current else []
        for i, call in reversed(list(enumerate(calls))):
            if undo and i in self._contents:
                writes = self.shared.writes(*self._contents[i])
                calls[i] = call._replace(redo=_undo(writes, call.redo))
        return calls

    def last_calls(self) -> list[RecordedCall]:
        """The calls of the step that has just ended."""
        return [record() for record in self._made]

    def bind(self, block: Block, op: Op, sizes: Sizes) -> Callable[[], int]:
        """A function that makes the call which ends a block, and returns where to go on."""
        memory, generators, cursor = self._memory, self._memory.generators, self._cursor
        callback, spec = op.target, op.kwargs["spec"]
        strided = spec.strides is not None
        inputs = list(map(memory.resolver(block), op.args))
        # For each structure that a result has had: the tensors that take it, and the next position.
        exits: dict[Any, tuple[list[Tensor], int]] = {
            outcome: (
                list(map(memory.resolver(branch), branch.ops[0].outputs)),
                self._positions[branch],
            )
            for before, outcome, branch in block.cases()
            if before == sizes
        }
        shortcut = None
        usual: Any = next(iter(exits), None)
        if usual is not None:
            outputs = dict(zip(usual.leaves, exits[usual][0], strict=True))
            shortcut = callback.shortcut(dict(zip(spec.leaves, inputs, strict=True)), outputs)
        call = shortcut or (lambda: callback(unflatten(spec, map(torch.clone, inputs))))
        usual_exit: Any = exits.get(usual)
        guarded = not isinstance(shortcut, UnguardedCall)
        if isinstance(shortcut, NativeCall):
            self.native[block] = shortcut.native, usual_exit[1]

        def record(result: Any, outcome: Any, states: Any, redo: Any) -> RecordedCall:
            kept = unflatten(outcome, exits[outcome][0]) if outcome in exits else result
            given = unflatten(spec, inputs).clone()
            kept = strided_copy(kept) if strided else kept.clone()
            return RecordedCall(callback, given, kept, states, redo, strided)

        record_usual = partial(record, None, usual, [], None)

        def action() -> int:
            if guarded:
                generators.push()
                before = self.shared.contents()
            self.calling = True
            try:
                result = call()
            except Exception as error:
                raise CallbackError from error
            finally:
                self.calling = False
                if guarded:
                    generators.pull()
            if self._made_in_step != (step := cursor.step):
                self._made_in_step, self._made, self._contents = step, [], {}
            if result is None and not guarded:
                self._made.append(record_usual)
                return usual_exit[1]
            states = generators.states() if guarded else []
            if result is None:  # The shortcut has filled the outputs.
                outcome, way = usual, usual_exit
            else:
                outcome, tensors = _flatten_or_none(result, strided)
                if (way := exits.get(outcome)) and tensors:
                    torch._foreach_copy_(way[0], tensors)
            redo = None
            if guarded and before:
                self._contents[len(self._made)] = before, self.shared.contents()
            if guarded and not self.shared.untouched():  # Python has to run this step.
                redo = _undo(self.shared.edits())
            self._made.append(partial(record, result, outcome, states, redo))
            return MISS if way is None or redo is not None else way[1]

        return action


def _undo(edits: list[Edit], then: Callable[[], None] | None = None) -> Callable[[], None]:
    """Undo the edits. The function returned redoes them, and goes on with `then`."""
    for edit in edits:
        edit.undo()

    def redo() -> None:
        for edit in edits:
            edit.redo()
        if then is not None:
            then()

    return redo


def _flatten_or_none(data: TensorDictBase, strides: bool) -> tuple[TreeSpec | None, list[Tensor]]:
    try:
        return flatten(data, strides)
    except Unfusable:
        return None, []
