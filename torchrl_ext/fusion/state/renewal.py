"""Objects that a step replaces, as in `self.state = State(position)`.

A replay runs no Python, so it puts its tensors into the object that is there. The user may have
kept that one. So before each run a shallow copy takes its place.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.state import kinds
from torchrl_ext.fusion.state.records import is_equal_container
from torchrl_ext.fusion.state.refs import AttributeRef, ConstantRef, ItemRef, redirected
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.walk import Holder, Slot

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque)


def replaced_holders(before: Snapshot, after: Snapshot, rebound: set[int]) -> Iterator[int]:
    """The positions of the holders that a step replaced, and that a replay writes into."""
    replaced = {
        id(new.value)
        for old, new in zip(before.holders, after.holders, strict=True)
        if old.value is not new.value
        and (not rebound.isdisjoint(new.slots) or any(_is_under(p, new.path) for p in after.places))
    }
    for i, (path, ref, value, slots) in enumerate(after.holders):
        if id(value) in replaced and (slots or not path.endswith("()")):  # Not a weak reference.
            if isinstance(ref, ConstantRef) or not _can_copy(type(value)):
                raise Unfusable(f"the step replaces {path}, which a graph can only update in place")
            yield i


def renew(snapshot: Snapshot, positions: Collection[int]) -> None:
    """Put a copy in the place of each of these holders, and make the snapshot follow."""
    copies: dict[int, Any] = {}
    chosen = [snapshot.holders[i] for i in positions]
    for value in {id(holder.value): holder.value for holder in chosen}.values():
        copies[id(value)] = _copy(value, copies)
    for holder in chosen:
        redirected(holder.ref, copies).set(copies[id(holder.value)])
    _follow(snapshot, copies, positions)


def _follow(snapshot: Snapshot, copies: dict[int, Any], positions: Collection[int]) -> None:
    """Make the snapshot refer to the copies that these holders have now."""
    snapshot.objects.redirect(copies)
    snapshot.places = {p: (redirected(r, copies), form) for p, (r, form) in snapshot.places.items()}
    slots, holders = snapshot.slots, snapshot.holders
    if (affected := snapshot.renewed.get(key := frozenset(positions))) is None:
        affected = snapshot.renewed[key] = _inside(slots, copies), _inside(holders, copies)
    for i in affected[0]:
        slots[i] = Slot(slots[i].path, redirected(slots[i].ref, copies))
    for i in {*affected[1], *positions}:
        path, ref, value, inner = holders[i]
        ref = redirected(ref, copies)
        if i in key:
            snapshot.objects.mark_place(ref, value := copies[id(value)])
        holders[i] = Holder(path, ref, value, inner)


def follow_equal_containers(snapshot: Snapshot) -> bool:
    """Take in the lists and dicts that have replaced equal ones. Says whether there were any."""
    uses, found, copies = Counter(id(each.value) for each in snapshot.holders), [], {}
    for i, (_, ref, old, _) in enumerate(snapshot.holders):
        if type(old) not in (list, dict) or type(ref) not in (ItemRef, AttributeRef):
            continue
        try:
            new = ref.get()
        except IndexError:
            return False
        # Which places share an object is among the tokens.
        if uses[id(old)] == 1 and not uses[id(new)] and is_equal_container(new, old):
            uses[id(new)], copies[id(old)] = 1, new
            found.append(i)
    if found:
        _follow(snapshot, copies, found)
    return bool(found)


def _inside(places: Sequence[Slot | Holder], copies: dict[int, Any]) -> list[int]:
    return [i for i, each in enumerate(places) if redirected(each.ref, copies) is not each.ref]


def _is_under(path: str, holder: str) -> bool:
    return path.startswith((holder + ".", holder + "["))


def _can_copy(kind: Any) -> bool:
    return kind in _CONTAINERS or issubclass(kind, dict) or not kinds.instance_layout(kind)[0]


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Unlike `copy.copy`, it runs none of the object's code. Inner dicts are added to `copies`."""
    kind: Any = type(value)
    if kind in _CONTAINERS:
        return value.copy()
    new = next(cls for cls in kind.__mro__ if kinds.is_extension(cls)).__new__(kind)
    if issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        for key, item in base.items(value):
            base.__setitem__(new, key, item)
    if kind.__dictoffset__:
        copies[id(old := kinds.namespace(value))] = attributes = kinds.namespace(new)
        attributes.update(old)
        for name in kinds.REGISTRIES & old.keys():
            copies[id(old[name])] = attributes[name] = old[name].copy()
    for name in kinds.instance_layout(kind)[1]:
        AttributeRef(new, name).set(AttributeRef(value, name).get())
    return new
