"""What a trace is made of.

A trace speaks of memory, not of tensors. Each storage is a `Buffer` and each tensor a strided
`View` of one, so view ops need no record, and aliasing and in-place writes keep their meaning.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Unfusable(BaseException):
    """The step cannot be replayed faithfully; the message says why.

    It is no `Exception`, so that user code which catches those lets it through.
    """


class Buffer(NamedTuple):
    """A storage. By `kind`, its name is:

    state: the index of the first slot of the snapshot that held it when the step began;
    carry: the position, dtype and size of a tensor that the last step handed on;
    temp, host: a serial number, for what an op or a host call made;
    const: a `Constant`;
    rng: the identity of a generator, whose state it holds.
    """

    kind: str
    name: Hashable
    device: torch.device


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, buffer: Buffer, tensor: Tensor) -> View:
        offset = int(tensor.storage_offset())
        return cls(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    @classmethod
    def dense(cls, buffer: Buffer, dtype: torch.dtype, size: tuple[int, ...]) -> View:
        stride = tuple(torch.Size(size[i + 1 :]).numel() for i in range(len(size)))
        return cls(buffer, dtype, tuple(size), stride, 0)

    @property
    def numel(self) -> int:
        return torch.Size(self.size).numel()

    @property
    def extent(self) -> int:
        """The bytes that the buffer must have."""
        last = sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize if self.numel else 0

    @property
    def contiguous(self) -> bool:
        dense = View.dense(self.buffer, self.dtype, self.size).stride
        return all(n == 1 or a == b for n, a, b in zip(self.size, self.stride, dense, strict=True))

    def whole(self, nbytes: int) -> View:
        """All of the buffer, flat."""
        dtype = self.dtype if nbytes % self.dtype.itemsize == 0 else torch.uint8
        return View.dense(self.buffer, dtype, (nbytes // dtype.itemsize,))

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.buffer.device)
        return empty.set_(storage, self.offset, self.size, self.stride)


class Constant:
    """A tensor that Python built from numbers during the step. Equal contents compare equal."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        content = self.tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
        self._digest = hashlib.sha256(content).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return self._digest


@dataclass(eq=False)
class Op:
    """One aten op, with views in place of tensors.

    Attributes:
        results: The tensors that it returned in new storage, flat; None for any other result.
        writes: The arguments that it wrote in place.
        rng: The generator that it drew from.
        where: The line of Python that ran it.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: tuple[View | None, ...] = ()
    writes: tuple[View, ...] = ()
    rng: Buffer | None = None
    where: str = ""

    @cached_property
    def reads(self) -> tuple[View, ...]:
        return tuple(views_in((self.args, tuple(self.kwargs.values()))))

    @cached_property
    def outputs(self) -> tuple[View, ...]:
        return (*(view for view in self.results if view is not None), *self.writes)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        buffers = tuple(view.buffer for view in (*self.reads, *self.outputs))
        return buffers if self.rng is None else (*buffers, self.rng)

    @cached_property
    def text(self) -> str:
        """Equal for equal ops. Unlike `==`, it tells 1 from True, and finds NaN equal to NaN."""
        return repr((str(self.target), self.args, self.kwargs, self.results, self.rng))

    @cached_property
    def wiring(self) -> tuple[object, ...]:
        """Equal for ops that differ only in sizes and numbers."""
        return (self.target, *(buffer for buffer in self.buffers if buffer.kind != "const"))


@dataclass(eq=False)
class Guard:
    """A point where Python learnt something from the tensors, and what it learnt.

    By `kind`, the outcome is what `op` returned ("value"), the same for a number of elements
    ("count"), the shapes of its results ("shape"), or the form of a host call's result ("host").
    """

    kind: str
    op: Op
    outcome: Hashable

    @property
    def sizes(self) -> bool:
        """Whether the outcome is likely to change only the sizes in what follows."""
        return self.kind in ("count", "shape")


@dataclass(frozen=True)
class Layout:
    """How the state lies in memory between two steps. A trace holds only for its own."""

    carry: Any  # A Form.
    slots: tuple[View, ...]
    nbytes: tuple[int, ...]  # Of each slot's storage.

    @cached_property
    def _hash(self) -> int:
        return hash((self.carry, self.slots, self.nbytes))

    def __hash__(self) -> int:
        return self._hash


class Ending(NamedTuple):
    """What a step leaves behind."""

    row_form: Any
    row: tuple[View, ...]
    carry: tuple[View, ...]
    layout: Layout
    sources: tuple[Buffer, ...]  # For each slot, the buffer that it now shows.


@dataclass(eq=False)
class Trace:
    """One step, as it ran once."""

    layout: Layout
    nodes: list[Op | Guard]
    ending: Ending
    rebound: set[int]  # The slots that were given another tensor.
    generators: dict[Buffer, torch.Generator]


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from views_in(item)


def map_views(function: Callable[[View], Any], value: Any, sequence: type = list) -> Any:
    if isinstance(value, View):
        return function(value)
    if isinstance(value, tuple):
        return sequence(map_views(function, item, sequence) for item in value)
    return value


def outcome_of(value: Any) -> Hashable:
    """A guard's result in a form that can key a dict, NaN included."""
    return value if isinstance(value, int) else repr(value)
