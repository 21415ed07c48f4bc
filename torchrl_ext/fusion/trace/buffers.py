"""Names the storages and generators that a traced step uses, and keeps what it overwrites."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from torchrl_ext.devices import resolve_device
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import UNKNOWN_LINE, Buffer, SourceLine, View
from torchrl_ext.fusion.ir.traces import storage_id
from torchrl_ext.fusion.ir.tree_spec import is_plain
from torchrl_ext.fusion.state.reach import byte_bounds
from torchrl_ext.fusion.state.shared_memory import SharedMemory
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.walk import generator_id


class Buffers:
    """The buffers of one trace.

    Args:
        snapshot: The state before the step.
        refuse: Called with the reason when the step does what cannot be replayed.

    Attributes:
        by_storage: The buffer for each `storage_id`.
        storages: That of each buffer which is no temporary. Those are freed as in a plain step.
        inputs: Those that the step did not make, as they were before any write.
        written: The inputs that it wrote in place.
        before: An alias of each slot's tensor, which survives `tensor.data = ...`.
    """

    def __init__(self, snapshot: Snapshot, refuse: Callable[[str], None]) -> None:
        self.by_storage: dict[int, Buffer] = {}
        self.storages: dict[Buffer, torch.UntypedStorage] = {}
        self.inputs: dict[Buffer, torch.UntypedStorage] = {}
        self.written: set[Buffer] = set()
        self.before: list[Tensor] = []
        self.generators: dict[Buffer, torch.Generator] = {}
        self._start_states: dict[Buffer, Tensor] = {}
        self._busy: set[Buffer] = set()
        self._drawn: set[Buffer] = set()
        self._snapshot, self._refuse, self._serial = snapshot, refuse, 0
        self._shared = SharedMemory()
        # They keep the ids of temporaries from being reused.
        self._freed: list[StorageWeakRef] = []

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self.by_storage

    def set_busy(self, generators: Collection[torch.Generator]) -> None:
        """Another thread draws from these. So the step may not."""
        self._busy = set(map(_rng_buffer, generators))

    def begin(self, views: list[View], carry: list[Tensor]) -> None:
        for view, tensor in zip(views, carry, strict=True):
            self._name(tensor, view.buffer, given=True)
        self.note_state()
        for tensor in carry:
            self._note_generator(resolve_device(tensor.device).default_generator())
        self._note_generator(torch.default_generator)

    def undo(self, own_draws_only: bool = False) -> None:
        for tensor, alias in zip(self._snapshot.tensors, self.before, strict=False):
            if not tensor.is_set_to(alias):
                tensor.data = alias
        for buffer in self.written:
            if buffer.kind == "state":
                self.storages[buffer].copy_(self.inputs[buffer])
        for buffer, state in self._start_states.items():
            if buffer in self._drawn or not own_draws_only:
                self.generators[buffer].set_state(state)

    def written_paths(self) -> set[str]:
        """The slots whose memory the step wrote in place."""
        pairs = zip(self._snapshot.slots, self.before, strict=False)
        return {
            slot.path for slot, old in pairs if self.by_storage[storage_id(old)] in self.written
        }

    def abstract(self, value: Any, where: SourceLine) -> Any:
        """An op's argument with views in place of tensors."""
        if isinstance(value, Tensor):
            return self.view(value, where)
        if isinstance(value, list | tuple):
            return tuple(self.abstract(item, where) for item in value)
        if isinstance(value, torch.Generator):  # Each call wraps it in a new object.
            return self.generators.get(_rng_buffer(value), value)
        return value

    def view(self, tensor: Tensor, where: SourceLine = UNKNOWN_LINE) -> View:
        if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
            if is_plain(tensor):
                self._refuse(f"{where} uses a lazy conjugate")
            else:
                self._refuse(f"{where} uses a tensor that is sparse, nested or of a subclass")
            return View.dense(Buffer("temp", -1, tensor.device), tensor.dtype, ())
        if tensor not in self:
            self.note_state()
        if tensor not in self:
            if tensor.numel():
                self._refuse(f"{where} uses a tensor whose origin cannot be traced")
            return self.create(tensor, "temp")
        return View.of(self.by_storage[storage_id(tensor)], tensor)

    def create(self, tensor: Tensor, kind: str) -> View:
        self._serial += 1
        buffer = Buffer(kind, self._serial, tensor.device)
        self._name(tensor, buffer, given=kind == "callback")
        return View.of(buffer, tensor)

    def results(self, returned: list[Any]) -> tuple[View | None, ...]:
        """Name the new storages among what an op returned, and give each tensor in them its view.

        Several may lie in one, as the weight gradients of cuDNN's recurrent layers do.
        """
        is_new = [isinstance(item, Tensor) and item not in self for item in returned]
        views: list[View | None] = []
        for item, new in zip(returned, is_new, strict=True):
            if not new:
                views.append(None)
            elif item in self:
                views.append(self.view(item))
            else:
                views.append(self.create(item, "temp"))
        return tuple(views)

    def note_state(self) -> None:
        """Take in the slots and generators that have joined the snapshot."""
        for i in range(len(self.before), len(self._snapshot.tensors)):
            tensor = self._snapshot.tensors[i]
            self.before.append(tensor.detach())
            if tensor not in self:
                self._name(tensor, Buffer("state", i, tensor.device), given=True)
        for generator in self._snapshot.generators.values():
            self._note_generator(generator)

    def before_write(self, tensor: Tensor, where: SourceLine) -> None:
        """Copy an input before it is first written in place, for `undo` and `verify`."""
        buffer = self.view(tensor, where).buffer
        if buffer.name == -1 or buffer in self.written:  # The first is a tensor that was refused.
            return
        storage = tensor.untyped_storage()
        if tensor.is_cpu and not storage.resizable():  # Its memory is someone else's as well.
            other = next(self._sharing(storage), None)
            if other or buffer.kind != "state":
                self._refuse(f"{where} writes memory that it shares with {other or 'NumPy'}")
        if buffer in self.inputs:
            if self._shared.holds(tensor):
                self._refuse(f"{where} writes {self.label(buffer)}, which other processes share")
            whole = View.dense(buffer, torch.uint8, (storage.nbytes(),)).over(storage)
            self.inputs[buffer] = whole.clone().untyped_storage()
            self.written.add(buffer)

    def check_kept(self, tensor: Tensor, path: str) -> None:
        """A graph would put a copy into this slot, which no longer follows the array."""
        storage = tensor.untyped_storage()
        if tensor.is_cpu and not storage.resizable() and self.view(tensor).buffer.kind == "temp":
            for other in self._sharing(storage):
                self._refuse(f"the step makes {path} share its memory with {other}")

    def generator_of(
        self, where: SourceLine, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Buffer:
        """The generator that a random op draws from."""
        given = [g for g in (*args, *kwargs.values()) if isinstance(g, torch.Generator)]
        if given:
            self.note_state()
            self._note_generator(resolve_device(given[0].device).default_generator())
            if (buffer := _rng_buffer(given[0])) not in self.generators:
                self._refuse(f"{where} draws from a generator whose origin cannot be traced")
        else:
            first = next(schemas.tensors_in(args), None)
            device = kwargs.get("device") or ("cpu" if first is None else first.device)
            buffer = self._note_generator(resolve_device(device).default_generator())
        if buffer in self._busy:
            self._refuse(
                f"{where} draws from the same generator as another thread. Give one of the two a "
                "torch.Generator of its own"
            )
        self._drawn.add(buffer)
        return buffer

    def label(self, buffer: Buffer) -> str:
        if buffer.kind != "state" or not isinstance(buffer.name, int):
            return "a tensor"
        return self._snapshot.slots[buffer.name].path

    def _sharing(self, storage: torch.UntypedStorage) -> Iterator[str]:
        """The arrays, and the slots with other storages, that lie in the same memory."""
        bounds = {path: byte_bounds(array) for path, array in self._snapshot.arrays.items()}
        for buffer, other in self.storages.items():
            if buffer.kind == "state" and other._cdata != storage._cdata:
                bounds[self.label(buffer)] = other.data_ptr(), other.data_ptr() + other.nbytes()
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        return (path for path, (low, high) in bounds.items() if max(low, start) < min(high, end))

    def _name(self, tensor: Tensor, buffer: Buffer, given: bool) -> None:
        self.by_storage[storage_id(tensor)] = buffer
        if given:
            self.storages[buffer] = self.inputs[buffer] = tensor.untyped_storage()
        else:
            self._freed.append(StorageWeakRef(tensor.untyped_storage()))

    def _note_generator(self, generator: torch.Generator) -> Buffer:
        buffer = _rng_buffer(generator)
        if buffer not in self.generators:
            self.generators[buffer] = generator
            self._start_states[buffer] = generator.get_state()
        return buffer


def _rng_buffer(generator: torch.Generator) -> Buffer:
    return Buffer("rng", generator_id(generator), generator.device)
