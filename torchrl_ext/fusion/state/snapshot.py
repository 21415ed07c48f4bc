"""The Python state that a step can reach: finding it, noticing changes, and putting it back.

A snapshot walks attributes, containers, closures and globals, starting from the env and the policy.
Each place where it finds a tensor is a *slot*: an input of the graph, whose values may change
freely. Every other object is described by a *token*, such as a number's value or a list's length.
A trace holds for as long as the tokens stay the same.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor

from torchrl_ext import upstream
from torchrl_ext.fusion.state import scopes
from torchrl_ext.fusion.state.kinds import is_library
from torchrl_ext.fusion.state.names import Names
from torchrl_ext.fusion.state.refs import ConstantRef, ItemRef, Root
from torchrl_ext.fusion.state.walk import NUMBERS, VALUES, LargeAttribute, Walk

LARGE_TOKENS = 1000  # An attribute with more is worth a new trace to leave out.

_MEASURES = (Tensor.size, Tensor.stride, attrgetter("requires_grad"))


class Snapshot(Walk):
    """The state reachable from some roots, at one moment.

    Args:
        roots: Where to start.
        sealed: Says which objects are not to be entered.
        names: What is known of the step's code. Without it, no attribute is left out.
        with_gradients: See `Walk`. `untouched` passes over those slots, as they change so often.

    Attributes:
        addresses: Those of the tensors, at `mark`.
    """

    def __init__(
        self,
        roots: Iterable[Root],
        sealed: Callable[[object], bool],
        names: Names | None = None,
        with_gradients: bool = False,
    ) -> None:
        self.addresses: list[int] = []
        self._distinct: list[Tensor] = []
        self._memory: object = None
        self._geometry: object = None
        self._same_geometry: Callable[[], bool] = bool
        self._stale, roots = False, list(roots)
        while True:
            super().__init__(sealed, names or Names(), with_gradients)
            self.roots: list[Root] = []
            self._rooted: set[tuple[int, object]] = set()
            self.may_give_up = True
            try:
                self.add(roots)
                break
            except LargeAttribute as large:
                self.names.ignore(large.args)
        self.may_give_up = False

    @classmethod
    def of(cls, objects: dict[str, object], sealed: Callable[[object], bool]) -> Snapshot:
        """A snapshot from some objects, by name."""
        return cls((Root(name, ConstantRef(value)) for name, value in objects.items()), sealed)

    def again(self) -> Snapshot:
        """A new snapshot from the same roots."""
        return Snapshot(self.roots, self.sealed, self.names, self.with_gradients)

    def add(self, roots: Iterable[Root]) -> None:
        for root in roots:
            ref = root.ref
            identity = (id(ref.container), ref.key) if isinstance(ref, ItemRef) else (0, root.path)
            if identity not in self._rooted:
                self._rooted.add(identity)
                self.roots.append(root)
                self.start_at(root.ref, root.path)

    def include(self, code: types.CodeType, scope: dict[str, Any]) -> bool:
        """Add what some code is about to use, given its globals. Says whether anything is new."""
        by_user, before = not is_library(scope.get("__name__")), len(self.tokens)
        if grown := self.names.add(code, by_user):
            self.catch_up()
        if by_user:
            self.add(scopes.roots_of_code(code, scope))
            self.include_imports(())
        return grown or len(self.tokens) > before

    def include_imports(self, names: Iterable[str]) -> None:
        """Add some modules, and what the step may read of all that have been found."""
        self.add(scopes.roots_of_imports(names))
        for module in self.modules:  # Grows as it is read.
            self.add(scopes.roots_of_module(module, self.names))

    def differences(self, later: Snapshot) -> list[str]:
        """The paths at which another snapshot of the same roots differs, outermost first."""
        if self.tokens == later.tokens:
            return []
        old, new = dict(self.tokens), dict(later.tokens)
        changed = [path for path in {**old, **new} if old.get(path, old) != new.get(path, new)]
        pairs = zip(self.tokens, later.tokens, strict=False)
        return changed or [next(a[0] for a, b in pairs if a != b)]

    def first_replaced(self, later: Snapshot) -> str | None:
        """The path of a tensor or an object that is another one in a later snapshot."""
        pairs = zip(self.holders, later.holders, strict=False)
        holders = (old.path for old, new in pairs if old.value is not new.value)
        triples = enumerate(zip(self.slots, self.tensors, later.tensors, strict=False))
        slots = (
            s.path for i, (s, old, new) in triples if old is not new and i not in self.gradients
        )
        return next(holders, None) or next(slots, None)

    def unread(self, changed: Iterable[str] = ()) -> set[str]:
        """The attributes that no code has mentioned, and that are large or hold a changed path."""
        paths = set(changed)
        names = {
            name
            for name, tokens in self.spans
            if tokens.stop - tokens.start > LARGE_TOKENS
            or (paths and any(path in paths for path, _ in self.tokens[tokens]))
        }
        # A library may look an attribute up by a name that it was given.
        return names and names - {value for _, _, value in self._tokens_of(str)}

    def dict_sizes(self) -> dict[str, int]:
        return {path: size for path, _, size in self._tokens_of(dict)}

    def plain_values(self) -> Iterator[tuple[str, str]]:
        """The path and the text of each number, flag, string or the like that was found."""
        for path, kind, value in self._tokens_of(*VALUES, *NUMBERS):
            yield path, value if issubclass(kind, NUMBERS) else repr(value)

    def rebind(self, index: int, tensor: Tensor) -> None:
        """Put another tensor into a slot, in the user's own object."""
        self.slots[index].ref.set(tensor)
        self.tensors[index] = tensor

    def mark(self) -> None:
        """Note the present objects and the memory of each tensor, for `untouched`."""
        self.user_objects.mark()
        self.library_objects.mark()
        self._mark_tensors()

    def mark_rebound(self, slots: set[int]) -> None:
        """`mark` after a replay. What a thread or a simulator has changed meanwhile stays new."""
        if slots <= self.gradients.keys():
            for i in slots:
                self.addresses[i] = self.tensors[i].data_ptr()
            return
        expected = {id(self.tensors[i]) for i in slots}
        logs = (self.user_objects, self.library_objects)
        self._stale |= not all(log.mark_expecting(expected) for log in logs)
        self._mark_tensors()

    def untouched(self) -> bool:
        """Whether all is as at `mark`.

        It is far quicker than comparing with `again`, but takes an equal copy for a change.
        """
        return (
            not self._stale
            and self.user_objects.untouched()
            and self.library_objects.untouched()
            and self._tensors_untouched()
        )

    def restore(self) -> None:
        """Put every object back where it was found. What tensors hold is left as it is."""
        for edit in (*self.user_objects.edits(), *self.library_objects.edits()):
            edit.undo()
        for i in self.gradients:
            self.slots[i].ref.set(self.tensors[i])

    def _tokens_of(self, *kinds: type) -> Iterator[tuple[str, type, Any]]:
        for path, token in self.tokens:
            match token:
                case (type() as kind, value) if issubclass(kind, kinds):
                    yield path, kind, value

    def _mark_tensors(self) -> None:
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        followed = (each for i, each in enumerate(self.tensors) if i not in self.gradients)
        self._distinct = list({id(tensor): tensor for tensor in followed}.values())
        self._memory, self._geometry = self._locate(), self._measure()
        self._same_geometry, self._checks = bool, 0

    def _tensors_untouched(self) -> bool:
        if self._locate() != self._memory:
            return False
        if self._same_geometry():
            return True
        if self._measure() != self._geometry:
            return False
        self._checks += 1
        if self._checks == 2:  # A mark that lasts repays making it.
            self._same_geometry = _native_check(self._distinct)
        return True

    def _locate(self) -> object:
        tensors = self._distinct
        return list(map(Tensor.data_ptr, tensors)), sum(map(len, map(vars, tensors)))

    def _measure(self) -> object:
        return [list(map(measure, self._distinct)) for measure in _MEASURES]


def _native_check(tensors: list[Tensor]) -> Callable[[], bool]:
    """torch.compile's guard on sizes, strides and flags. It is quick, but only its yes counts."""
    if (guards := upstream.find("torch:_C._dynamo.guards.TensorGuards")) is None:
        return bool
    made = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return partial(made.check, *tensors)
