"""Follows the state of one step from run to run."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import replace

from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.traces import Layout, storage_id
from torchrl_ext.fusion.ir.tree_spec import TreeSpec, is_plain
from torchrl_ext.fusion.state import renewal, scopes
from torchrl_ext.fusion.state.caches import ResultRef
from torchrl_ext.fusion.state.kinds import is_library
from torchrl_ext.fusion.state.names import Names
from torchrl_ext.fusion.state.pins import Code, Pins
from torchrl_ext.fusion.state.refs import ConstantRef, Root, WeakRef
from torchrl_ext.fusion.state.settings_ref import SettingsRef
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.switches import NO_GARBAGE_COLLECTION

MAX_LAYOUTS = 64  # That are remembered.


class Tracker:
    """Keeps a snapshot and its layout up to date.

    Args:
        roots: The objects whose state the step may use, by the names that messages give them.
        sealed: Says which objects are not to be entered.
        with_gradients: Whether the `grad` of each parameter is state too.
        followed: See `Walk`.

    Attributes:
        snapshot: The state as it was last seen; None before the first look.
        replaced: The positions of the holders that some trace replaces.
        pins: The names in libraries that the step uses.
        walked: How many objects all its snapshots have visited.
    """

    def __init__(
        self,
        roots: dict[str, object],
        sealed: Callable[[object], bool],
        with_gradients: bool = False,
        followed: Collection[str] = (),
    ) -> None:
        self.roots = [
            Root(path, value if isinstance(value, WeakRef | SettingsRef) else ConstantRef(value))
            for path, value in roots.items()
        ]
        self.roots += scopes.roots_of_hooks()
        self.pins = Pins()
        self.snapshot: Snapshot | None = None
        self.replaced: set[int] = set()
        self.walked = 0
        self._sealed, self._names = sealed, Names(may_ignore=True)
        self._with_gradients, self._followed = with_gradients, followed
        self._layout: Layout | None = None
        self._later: dict[Hashable, Layout] = {}  # By an earlier one, and the new tensors.

    @property
    def _all_roots(self) -> list[Root]:
        return self.roots if self.snapshot is None else self.snapshot.roots

    def look(self) -> Snapshot:
        """A new snapshot. It is not adopted."""
        with NO_GARBAGE_COLLECTION:  # A large walk would set off full collections.
            snapshot = Snapshot(
                self._all_roots, self._sealed, self._names, self._with_gradients, self._followed
            )
        self.walked += len(snapshot.tokens)
        return snapshot

    def inherit(self, other: Tracker) -> None:
        """Take the names that the other's code mentions. It has roots for the same code."""
        self._names = copy.deepcopy(other._names)
        self.roots += other._all_roots[len(self.roots) :]

    def expect(self, codes: Collection[Code]) -> None:
        """Leave out at once the attributes of the user's objects that none of this code names."""
        for code, scope in codes:
            self._names.add(code, not is_library(scope.get("__name__")))
        if codes:
            snapshot = self.look()
            for code, scope in codes:
                snapshot.include(code, scope)
            self.roots = snapshot.roots
            self._names.ignore(snapshot.unread(every=True))

    def whole(self) -> Snapshot:
        """The same with nothing left out, so that paths do not depend on what has happened."""
        roots = (each for each in self._all_roots if type(each.ref) is not ResultRef)
        return Snapshot(roots, self._sealed)

    def adopt(self, snapshot: Snapshot) -> Snapshot:
        self.snapshot, self._layout, self._later = snapshot, None, {}
        snapshot.mark()
        return snapshot

    def is_current(self) -> bool:
        """Whether the snapshot holds, once it has taken in new tensors and equal containers."""
        if (snapshot := self.snapshot) is None:
            return False
        for ref, _ in snapshot.places.values():
            with suppress(IndexError):
                snapshot.objects.mark_place(ref, ref.get())
        if snapshot.untouched():
            return True
        if self._follow_tensors(snapshot) and snapshot.untouched():
            return True
        if not renewal.follow_equal_containers(snapshot):
            return False
        snapshot.replacements += 1
        self._follow_tensors(snapshot)
        return snapshot.untouched()

    def _follow_tensors(self, snapshot: Snapshot) -> bool:
        if not (replaced := snapshot.follow_tensors()):
            return False
        if self._with_gradients or len(self._later) > MAX_LAYOUTS:
            self._later = {}
        before = self._layout
        if before is not None and not before.holds_for(snapshot.tensors, replaced):
            # Python's resets lead from one layout to the same other, again and again.
            is_loop = not self._with_gradients
            self._layout = self._layout_after(before, replaced) if is_loop else None
        return True

    def refresh(self) -> list[str]:
        """Catch up with the user's objects. Returns the paths whose tokens have changed."""
        if self.is_current():
            return []
        old = self.snapshot
        new = self.adopt(self.look())
        return [] if old is None else old.differences(new)

    def patched(self) -> str | None:
        """A name of a library that has changed since this was last asked, if there is one."""
        if self.snapshot is None:
            return None
        if (name := self.pins.changed(self.snapshot.objects.scan)) is not None:
            self.pins.mark()
        return name

    def pin(self, codes: Collection[Code], builtins: Collection[str]) -> None:
        """Call this with the code and the built-in functions that have run in a step."""
        assert self.snapshot is not None
        self.pins.add(codes, builtins, self.snapshot)

    def follow_gradients(self) -> bool:
        """Catch up with the gradients that were set or cleared outside the step, if any were."""
        snapshot = self.snapshot
        assert snapshot is not None
        tensors, addresses, moved = snapshot.tensors, snapshot.addresses, False
        before = self._layout
        for i, leaf in snapshot.gradients.items():
            if (gradient := leaf.grad) is None:
                if not addresses[i]:
                    continue
            elif gradient is tensors[i] and gradient.data_ptr() == addresses[i]:
                if before is not None and gradient.stride() != before.slots[i].stride:
                    moved = True
                continue
            elif not is_plain(gradient):
                raise Unfusable(f"{snapshot.slots[i].path} is sparse or of a subclass")
            tensors[i], moved = snapshot.slots[i].ref.get(), True
            addresses[i] = tensors[i].data_ptr()
        if moved and before is not None:
            self._layout = self._layout_after(before, snapshot.gradients)
        return moved

    def _layout_after(self, before: Layout, slots: Collection[int]) -> Layout:
        """The layout, if nothing but these slots has changed since it was `before`."""
        assert self.snapshot is not None
        tensors = self.snapshot.tensors
        first: dict[int, int] = {}
        new = [tensors[i] for i in slots]
        storages = [each.untyped_storage() for each in new]
        key = (  # All that a layout has, but far quicker to make.
            before,
            tuple(slots),
            *map(first.setdefault, map(storage_id, tensors), itertools.count()),
            *((t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in new),
            *(each.nbytes() for each in storages),
        )
        is_own = all(each.resizable() for each in storages)  # No overlaps.
        if not is_own or (layout := self._later.get(key)) is None:
            layout = Layout.of(before.carry, tensors)
            if is_own:
                self._later[key] = layout
        return layout

    def leave_out(self, names: set[str]) -> bool:
        """Stop following the attributes that the step cannot read. Says whether there were any."""
        if ignored := self._names.ignore(names):
            self.adopt(self.look())
        return ignored

    @property
    def has_layout(self) -> bool:
        return self._layout is not None

    def lies_as_in(self, layout: Layout) -> bool:
        """Whether the slots are known to."""
        return self._layout is not None and self._layout.slots == layout.slots

    def layout(self, carry: TreeSpec) -> Layout:
        assert self.snapshot is not None
        layout = self._layout
        if layout is None:
            layout = Layout.of(carry, self.snapshot.tensors)
        elif layout.carry is not carry and layout.carry != carry:
            if (key := (layout, carry)) not in self._later:
                self._later[key] = replace(layout, carry=carry)
            layout = self._later[key]
        self._layout = layout
        return layout

    def set_layout(self, layout: Layout | None) -> None:
        """Say how the slots lie now that some were rebound, or None if that is not known."""
        self._layout = layout

    def renew(self, positions: Collection[int] | None = None) -> None:
        """Put copies in the place of some holders: by default, of all that are `replaced`."""
        if chosen := self.replaced if positions is None else positions:
            assert self.snapshot is not None
            renewal.renew(self.snapshot, chosen)
