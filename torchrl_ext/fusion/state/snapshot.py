"""The Python state that a step can reach: finding it, noticing changes, and putting it back.

A snapshot walks attributes, containers, closures and globals, starting from the env and the policy.
Each place where it finds a tensor is a *slot*: an input of the graph, whose values may change
freely. Every other object is described by a *token*, such as a number's value or a list's length.
A trace holds for as long as the tokens stay the same.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor

from torchrl_ext.fusion.state import kinds, scopes, skips
from torchrl_ext.fusion.state.names import Names
from torchrl_ext.fusion.state.refs import ConstantRef, ItemRef, Root
from torchrl_ext.fusion.state.tensor_marks import TensorMarks
from torchrl_ext.fusion.state.undo_log import Places
from torchrl_ext.fusion.state.walk import NUMBERS, VALUES, LargeAttribute, Walk

LARGE_TOKENS = 1000  # An attribute with more is worth a new trace to leave out.


class Snapshot(Walk):
    """The state reachable from some roots, at one moment.

    Args:
        roots: Where to start.
        sealed: Says which objects are not to be entered.
        names: What is known of the step's code. Without it, no attribute is left out.
        with_gradients: See `Walk`. `untouched` passes over those slots, as they change so often.
        followed: See `Walk`.

    Attributes:
        addresses: Those of the tensors, at `mark`.
    """

    def __init__(
        self,
        roots: Iterable[Root],
        sealed: Callable[[object], bool],
        names: Names | None = None,
        with_gradients: bool = False,
        followed: Collection[str] = (),
    ) -> None:
        self.addresses: list[int] = []
        self._rebound: set[int] = set()
        self._lasting = self._passing = TensorMarks()
        self._places: dict[Hashable, Places] = {}  # Of the rebound slots, in the undo log.
        self._stale, roots = False, list(roots)
        while True:
            super().__init__(sealed, names or Names(), with_gradients, followed)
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
        return Snapshot(self.roots, self.sealed, self.names, self.with_gradients, self.followed)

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
        by_user, before = not kinds.is_library(scope.get("__name__")), len(self.tokens)
        if grown := self.names.add(code, by_user):
            self.catch_up()
        if by_user:
            self.add(scopes.roots_of_code(code, scope))
            self.include_imports(())
            for cache in list(self.caches.values()):
                self.add(scopes.roots_of_cache(cache, self.names, self.roots))
        return grown or len(self.tokens) > before

    def include_imports(self, names: Iterable[str]) -> None:
        """Add some modules, and what the step may read of all that have been found."""
        self.add(scopes.roots_of_imports(names))
        for module in self.modules:  # Grows as it is read.
            self.add(scopes.roots_of_module(module, self.names))
        self.add(scopes.roots_of_libraries(self.libraries.values(), self.names))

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

    def edited_and_dropped(self, later: Snapshot) -> str | None:
        """The path of an object that has changed since, and that a later snapshot lacks."""
        kept, edited = {id(each.value) for each in later.holders}, self.objects.edited()
        for path, _, value, _ in self.holders:
            if id(value) not in kept and not kinds.is_code(value):
                kind: Any = type(value)  # What a library notes in its own objects is its business.
                is_own = kind is types.SimpleNamespace or not skips.library_code(kind)
                attributes = kinds.namespace(value) if is_own and kind.__dictoffset__ else None
                if id(value) in edited or id(attributes) in edited:
                    return path
        return None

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
        self.objects.mark()
        self._mark_tensors(set())
        self._places = {}

    def mark_rebound(self, slots: set[int], layout: Hashable) -> None:
        """`mark` after a replay. What a thread or a simulator has changed meanwhile stays new.

        Args:
            slots: Those that it has given new tensors.
            layout: Equal whenever the same slots share a tensor.
        """
        tensors = self.tensors
        for i in slots:
            self.addresses[i] = tensors[i].data_ptr()
        if not (slots := slots - self.gradients.keys()):
            return
        if slots != self._rebound:
            self._mark_tensors(slots)
            self._places = {}
        self._passing = TensorMarks(tensors[i] for i in slots)
        if layout in self._places:
            self.objects.mark_places(self._places[layout], tensors)
            return
        sound, found = self.objects.mark_expecting({id(tensors[i]): i for i in slots})
        self._stale |= not sound
        if found is not None:
            self._places[layout] = found

    def distrust(self) -> None:
        """Its objects have changed since it was taken, so only its tokens are of use."""
        self._stale = True

    def untouched(self) -> bool:
        """Whether all is as at `mark`.

        It is far quicker than comparing with `again`, but takes an equal copy for a change.
        """
        return (
            not self._stale
            and self.objects.untouched()
            and all(skips.followed(ref.get()) == form for ref, form in self.places.values())
            and self._lasting.untouched()
            and self._passing.untouched()
        )

    def restore(self) -> None:
        """Put every object back where it was found. What tensors hold is left as it is."""
        for edit in self.objects.edits():
            edit.undo()
        for i in self.gradients:
            self.slots[i].ref.set(self.tensors[i])

    def _tokens_of(self, *kinds: type) -> Iterator[tuple[str, type, Any]]:
        for path, token in self.tokens:
            match token:
                case (type() as kind, value) if issubclass(kind, kinds):
                    yield path, kind, value

    def _mark_tensors(self, rebound: set[int]) -> None:
        self.addresses, self._rebound = list(map(Tensor.data_ptr, self.tensors)), set(rebound)
        passing = rebound | self.gradients.keys()
        self._lasting = TensorMarks(t for i, t in enumerate(self.tensors) if i not in passing)
        self._passing = TensorMarks()
