"""All that a step can reach, at one moment, so that what changes afterwards can be undone."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.devices import resolve_device
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.interpreter import as_bytes
from torchrl_ext.fusion.ir.traces import storage_id
from torchrl_ext.fusion.state.records import Edit, edit_of
from torchrl_ext.fusion.state.shared_memory import SharedMemory
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.undo_log import UndoLog
from torchrl_ext.fusion.state.walk import generator_id

MAX_SAVED_BYTES = 16 << 20  # A larger tensor is saved only once the step is known to write it.
_UNCOUNTED = (".running_mean", ".running_var")  # Batch norm raises no version count of these.


class Mark(NamedTuple):
    """A tensor as it was.

    Attributes:
        alias: Of its memory, whatever is assigned to its `data`.
        values: None if they were not saved.
    """

    path: str
    tensor: Tensor
    alias: Tensor
    values: Tensor | None
    requires_grad: bool
    history: object
    version: int


class Changes(NamedTuple):
    """What has changed since a moment.

    Attributes:
        written: The ids of the storages that hold other values.
        drawn: The generators that have moved on.
        obstacle: Why they cannot be undone, if they cannot.
    """

    edits: list[Edit]
    written: set[int]
    drawn: list[torch.Generator]
    obstacle: Unfusable | None

    def undo(self) -> None:
        for edit in self.edits:
            edit.undo()

    def redo(self) -> None:
        for edit in self.edits:
            edit.redo()


class Moment:
    """Objects, gradients, flags, version counts, values and generators.

    Args:
        snapshot: A new one, that nothing else will mark or rebind.
        written: The paths of the slots that the step is known to write in place.
        left_out: The ids of storages that are no part of the user's state.

    Attributes:
        marks: One for each tensor.
        unsaved: The paths of those from `add_tensor` whose values are too large to save.
        storages: The ids of theirs.
        generators: Each with its state, by `generator_id`.
    """

    def __init__(
        self, snapshot: Snapshot, written: Collection[str], left_out: Collection[int]
    ) -> None:
        self.snapshot = snapshot
        self.marks: list[Mark] = []
        self.unsaved: list[str] = []
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self.storages: set[int] = set()
        self._written, self.left_out = written, left_out
        self._slots = 0
        self._foreign: set[int] = set()
        self._containers, self._shared = UndoLog(), SharedMemory()
        self._places: set[str] = set()
        self._saved: dict[int, Tensor] = {}  # The bytes that each had.
        self._memory: list[tuple[Mark, Tensor, Tensor]] = []  # As it is, and as it was.
        self.add_generators([torch.default_generator])
        self.catch_up()

    def catch_up(self) -> None:
        """Take in what has joined the snapshot."""
        snapshot, first = self.snapshot, self._slots
        self._slots = len(snapshot.slots)
        for slot, tensor in zip(snapshot.slots[first:], snapshot.tensors[first:], strict=True):
            if tensor.numel() and storage_id(tensor) not in self.left_out:
                self._add_slot(slot.path, tensor)
        for path, (ref, form) in snapshot.places.items():
            if isinstance(form, type) and path not in self._places:
                self._places.add(path)
                self._containers.add(ref.get())
        self.add_generators(snapshot.generators.values())

    def add_container(self, container: Any) -> None:
        self._containers.add(container)

    def add_tensor(self, path: str, tensor: Tensor) -> None:
        """One that is no state, and may be a small part of its storage."""
        memory = untracked(distinct(tensor))
        if memory.nbytes > MAX_SAVED_BYTES and path not in self._written:
            self.unsaved.append(self._mark(path, tensor, None).path)
            return
        values = memory.clone()
        self._memory.append((self._mark(path, tensor, values.expand(tensor.shape)), memory, values))

    def add_generators(self, generators: Iterable[torch.Generator]) -> None:
        for each in generators:
            if generator_id(each) not in self.generators.keys() | self._foreign:
                self.generators[generator_id(each)] = each, each.get_state()

    def list_generators(self) -> list[torch.Generator]:
        return [generator for generator, _ in self.generators.values()]

    def restart_generators(self, without: Iterable[torch.Generator]) -> None:
        """Take their present states, and leave some of them alone from now on."""
        self._foreign.update(map(generator_id, without))
        generators, self.generators = self.list_generators(), {}
        self.add_generators(generators)

    def resume_generators(self, generators: Iterable[torch.Generator]) -> None:
        """Stop leaving these alone, from their present states on."""
        resumed = [each for each in generators if generator_id(each) in self._foreign]
        self._foreign.difference_update(map(generator_id, resumed))
        self.add_generators(resumed)

    def has_generators(self, generators: Iterable[torch.Generator]) -> bool:
        return self.generators.keys() >= set(map(generator_id, generators))

    @property
    def nbytes(self) -> int:
        return sum(old.nbytes for *_, old in self._memory)

    def has_saved(self, paths: Collection[str]) -> bool:
        return all(mark.values is not None for mark in self.marks if mark.path in paths)

    def undo(self) -> None:
        self.changes(for_redo=False).undo()

    def changes(self, for_redo: bool = True) -> Changes:
        """Without `for_redo` they can only be undone, and take no memory."""
        snapshot, written, drawn, obstacle = self.snapshot, set(), [], None
        edits = [*snapshot.objects.edits(), *self._containers.edits()]
        for i in snapshot.gradients:
            edits += edit_of(snapshot.slots[i].ref, snapshot.tensors[i])
        for mark in self.marks:
            edits += _edits_of(mark)
            obstacle = obstacle or _obstacle_of(mark, self.storages)
        counted = {storage_id(m.alias) for m in self.marks if version_of(m.tensor) != m.version}
        for mark, memory, old in self._memory:
            if torch.equal(_bits(memory), _bits(old)):
                continue
            is_own = storage_id(memory) in counted or mark.path in self._written
            is_own |= mark.path.endswith(_UNCOUNTED)
            if self._shared.holds(memory):
                obstacle = obstacle or Unfusable(
                    f"{mark.path} changes, which other processes share", about=mark.path
                )
            elif memory.is_cpu and not (is_own or memory.untyped_storage().resizable()):
                obstacle = obstacle or Unfusable(
                    f"something else writes memory that it shares in {mark.path}",
                    about=(np.ndarray,),
                )
            else:
                written.add(storage_id(memory))
                new = memory.clone() if for_redo else memory
                edits.append(Edit(partial(memory.copy_, old), partial(memory.copy_, new)))
        for generator, state in self.generators.values():
            if not torch.equal(now := generator.get_state(), state):
                drawn.append(generator)
                set_state = generator.set_state
                edits.append(Edit(partial(set_state, state), partial(set_state, now)))
        return Changes(edits, written, drawn, obstacle)

    def _add_slot(self, path: str, tensor: Tensor) -> None:
        key, storage = storage_id(tensor), tensor.untyped_storage()
        is_new = key not in self._saved
        if is_new and (storage.nbytes() <= MAX_SAVED_BYTES or path in self._written):
            with torch.inference_mode(False):
                memory = as_bytes(storage)
                self._saved[key] = memory.clone()
        saved = self._saved.get(key)
        values = None if saved is None else untracked(tensor, saved.untyped_storage())
        mark = self._mark(path, tensor, values)
        if is_new and saved is not None:
            self._memory.append((mark, memory, saved))

    def _mark(self, path: str, tensor: Tensor, values: Tensor | None) -> Mark:
        flags = tensor.requires_grad, _history_of(tensor), version_of(tensor)
        self.marks.append(Mark(path, tensor, untracked(tensor), values, *flags))
        self.storages.add(storage_id(tensor))
        if not tensor.is_cpu:
            self.add_generators([resolve_device(tensor.device).default_generator()])
        return self.marks[-1]


def untracked(tensor: Tensor, storage: torch.UntypedStorage | None = None) -> Tensor:
    """The same view, of its storage or of another, whose writes autograd does not count."""
    with torch.inference_mode(False):
        made = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        memory: Any = tensor.untyped_storage() if storage is None else storage
        return made.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def distinct(tensor: Tensor) -> Tensor:
    """An expanded tensor without its repeats, so that it can be written."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_versions(tensors: Iterable[Tensor], versions: Iterable[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def _edits_of(mark: Mark) -> list[Edit]:
    tensor, edits = mark.tensor, []
    if storage_id(tensor) != storage_id(mark.alias):
        give = partial(setattr, tensor, "data")
        edits.append(Edit(partial(give, mark.alias), partial(give, untracked(tensor))))
    if (version := version_of(tensor)) != mark.version:
        set_version = partial(set_versions, [tensor])
        edits.append(Edit(partial(set_version, [mark.version]), partial(set_version, [version])))
    if (flag := tensor.requires_grad) != mark.requires_grad and tensor.is_leaf:
        edits.append(Edit(*(partial(tensor.requires_grad_, each) for each in (not flag, flag))))
    return edits


def _obstacle_of(mark: Mark, storages: set[int]) -> Unfusable | None:
    tensor, alias = mark.tensor, mark.alias
    if _history_of(tensor) is not mark.history:
        return Unfusable(
            f"it writes a tensor that needs a gradient into {mark.path}. Detach it, or do that "
            "outside",
            about=mark.path,
        )
    is_moved = _place(tensor) != _place(alias)
    if _form(tensor) != _form(alias) or (is_moved and not _has_new_memory(tensor, storages)):
        return Unfusable(
            f"it gives {mark.path} other memory or another shape, which a graph can only update "
            "in place. Use copy_()",
            about="data",
        )
    return None


def _history_of(tensor: Tensor) -> object:
    """A view's own is made anew after any write, even one that autograd does not record."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def _place(tensor: Tensor) -> tuple[object, ...]:
    return storage_id(tensor), tensor.storage_offset()


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _has_new_memory(tensor: Tensor, known: set[int]) -> bool:
    """As after `weight.data = 0.9 * weight.data`."""
    storage = tensor.untyped_storage()
    return storage_id(tensor) not in known and storage.nbytes() == tensor.nbytes


def _bits(tensor: Tensor) -> Tensor:
    """In these, NaN is equal to itself."""
    dense = tensor.contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
