"""The Python state that a step can reach: finding it, noticing changes, and putting it back.

A snapshot walks attributes, containers, closures and globals, starting from the env and the policy.
Each place where it finds a tensor is a *slot*: an input of the graph, whose values may change
freely. Every other object is described by a *token*, such as a number's value or a list's length.
A trace holds for as long as the tokens stay the same.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from torchrl_ext.fusion.ir.tree_spec import is_bare
from torchrl_ext.fusion.state import kinds, scopes, skips
from torchrl_ext.fusion.state.names import Names
from torchrl_ext.fusion.state.refs import AttributeRef, ConstantRef, ItemRef, Root
from torchrl_ext.fusion.state.tensor_marks import TensorMarks
from torchrl_ext.fusion.state.walk import NUMBERS, VALUES, LargeAttribute, Walk

LARGE_TOKENS = 1000  # An attribute with more is worth a new trace to leave out.
_NAMED_BY_TRACING = set(dir(TensorDict))  # It makes those, whether the step does or not.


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
        replacements: How often it has taken in other tensors or containers without a walk.
        keep_identity: The slots whose tensors `rebind` gives other memory, as `data =` does.
        renewed: For some holders that `renew` has replaced, the slots and holders inside them.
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
        self.replacements = 0
        self.keep_identity: Collection[int] = ()
        self.renewed: dict[frozenset[int], tuple[list[int], list[int]]] = {}
        self._rebound: set[int] = set()
        self._lasting = self._passing = TensorMarks()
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

    def replaced(self, later: Snapshot) -> Iterator[str]:
        """The paths of the objects and tensors that are other ones in a later snapshot."""
        pairs = zip(self.holders, later.holders, strict=False)
        holders = (old.path for old, new in pairs if old.value is not new.value)
        triples = enumerate(zip(self.slots, self.tensors, later.tensors, strict=False))
        slots = (
            s.path for i, (s, old, new) in triples if old is not new and i not in self.gradients
        )
        return chain(holders, slots)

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

    def unread(self, changed: Iterable[str] = (), every: bool = False) -> set[str]:
        """The attributes that no code has mentioned, and that are large or hold a changed path.

        Leaving any out costs a new trace. So then, or with `every`, it adds those of all objects
        that only the user's code uses.
        """
        paths = set(changed)
        names = {
            name
            for name, tokens, _ in self.spans
            if tokens.stop - tokens.start > LARGE_TOKENS
            or (paths and any(path in paths for path, _ in self.tokens[tokens]))
        }
        if self.with_gradients and (names or every):
            shared = {span.name for span in self.spans if not span.is_own}
            names |= {span.name for span in self.spans} - shared - _NAMED_BY_TRACING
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
        if index in self.keep_identity:
            self.tensors[index].data = tensor
            return
        self.slots[index].ref.set(tensor)
        self.tensors[index] = tensor

    def expect_other_memory(self, slots: Collection[int]) -> None:
        """Set `keep_identity`, while all is untouched."""
        self.keep_identity = slots
        if not self._rebound.issuperset(slots):
            self._mark_tensors(self._rebound.union(slots))
            self._passing = TensorMarks([self.tensors[i] for i in self._rebound])

    def mark(self) -> None:
        """Note the present objects and the memory of each tensor, for `untouched`."""
        self.objects.mark()
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self._mark_tensors(set())

    def mark_rebound(self, slots: Collection[int]) -> None:
        """`mark` some slots with new tensors. Any other change, as a thread's, stays one."""
        tensors, is_any_marked = self.tensors, False
        for i in slots:
            self.addresses[i] = tensors[i].data_ptr()
            if i not in self.gradients and i not in self.keep_identity:
                self.objects.mark_place(self.slots[i].ref, tensors[i])
            is_any_marked |= i not in self.gradients
        if not is_any_marked:
            return
        if new := set(slots) - self._rebound - self.gradients.keys():
            self._stale |= not self._lasting.untouched()
            self._mark_tensors(self._rebound | new)
        self._passing = TensorMarks([tensors[i] for i in self._rebound])

    def follow_tensors(self) -> list[int]:
        """Take in the plain tensors that have replaced others, and give their slots."""
        replaced = []
        for i, (path, ref) in enumerate(self.slots):
            if type(ref) is not ItemRef and type(ref) is not AttributeRef:
                continue
            try:
                old, new = self.tensors[i], ref.get()
            except IndexError:
                return []
            if new is old or f"{path}.grad" in self.followed:
                continue
            if is_bare(old) and is_bare(new):  # Both have the same token, with nothing under it.
                replaced.append(i)
        if not replaced or self._stale or not self._passing.untouched():
            return []
        for i in replaced:
            self.tensors[i] = self.slots[i].ref.get()
        self.mark_rebound(replaced)
        self.replacements += 1
        return replaced

    def distrust(self) -> None:
        """Its objects have changed since it was taken, so only its tokens are of use."""
        self._stale = True

    def untouched(self) -> bool:
        """Whether all is as at `mark`.

        It is far quicker than comparing with `again`, but takes an equal container for a change.
        """
        if self._stale or not self.objects.untouched():
            return False
        for ref, form in self.places.values():
            rule = skips.kept if type(form) is skips.Kept else skips.followed
            if rule(ref.get()) != form:
                return False
        return self._lasting.untouched() and (not self._rebound or self._passing.untouched())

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
        self._rebound = rebound
        passing = rebound | self.gradients.keys()
        self._lasting = TensorMarks(t for i, t in enumerate(self.tensors) if i not in passing)
        self._passing = TensorMarks()
