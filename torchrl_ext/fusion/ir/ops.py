"""Ops and guards, and the memory that they work on.

A trace speaks of memory, not of tensors. Each storage is a `Buffer` and each tensor a strided
`View` of one. So ops such as `reshape` or `select` need no record, and aliasing and in-place writes
keep their meaning.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion.errors import Stack


class Buffer(NamedTuple):
    """One storage, without its size.

    | `kind`   | Holds                                      | `name`                           |
    |----------|--------------------------------------------|----------------------------------|
    | state    | a tensor that the step found in an object  | the first slot that refers to it |
    | carry    | an entry that the last step handed on      | its key, dtype and size          |
    | temp     | the result of an op                        | a serial number                  |
    | callback | an argument or a result of a host callback | a serial number                  |
    | const    | a tensor built from Python's numbers       | its `Constant`                   |
    | rng      | the state of a generator                   | the generator's identity         |

    Passes add kinds of their own. Only a "temp" buffer may be dropped or share its memory.
    """

    kind: str
    name: Hashable
    device: torch.device


class View(NamedTuple):
    """A tensor: where its elements lie in a buffer. Strides and the offset count elements."""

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
    def byte_offset(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The bytes that the buffer must have."""
        last = sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize if self.numel else 0

    @property
    def contiguous(self) -> bool:
        dense = View.dense(self.buffer, self.dtype, self.size).stride
        return all(n == 1 or a == b for n, a, b in zip(self.size, self.stride, dense, strict=True))

    @property
    def memory_order(self) -> list[int] | None:
        """Its dimensions from the outermost in, if it fills a range without gaps or repeats."""
        order = sorted(range(len(self.size)), key=lambda dim: -self.stride[dim])
        size, stride = (tuple(values[d] for d in order) for values in (self.size, self.stride))
        return order if self._replace(size=size, stride=stride).contiguous else None

    def whole(self, nbytes: int) -> View:
        """All of the buffer, flat."""
        dtype = self.dtype if nbytes % self.dtype.itemsize == 0 else torch.uint8
        return View.dense(self.buffer, dtype, (nbytes // dtype.itemsize,))

    def empty(self) -> Tensor:
        """A new tensor of this size. It serves for a view without elements."""
        return torch.empty(self.size, dtype=self.dtype, device=self.buffer.device)

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        """The real tensor, given the storage that stands for the buffer."""
        empty = torch.empty(0, dtype=self.dtype, device=self.buffer.device)
        return empty.set_(storage, self.offset, self.size, self.stride)


class Constant:
    """A tensor that Python built from numbers during the step. Equal contents compare equal.

    Attributes:
        number: Its value, if it lies on the CPU and has no dimensions.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        content = self.tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
        self.number = self.tensor.item() if self.tensor.is_cpu and not tensor.ndim else None
        self._digest = hashlib.sha256(content).hexdigest()

    @property
    def view(self) -> View:
        return View.of(Buffer("const", self, self.tensor.device), self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return self._digest


class SourceLine(NamedTuple):
    """Where an op comes from. Messages show it as "file.py:12", or else as its label."""

    label: str = "the step"
    path: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.number}" if self.path else self.label


UNKNOWN_LINE = SourceLine()


@dataclass(eq=False)
class Op:
    """One aten op, with views in place of tensors.

    Attributes:
        target: The overload, such as `aten.add.Tensor`.
        results: The tensors that it returned in new storage, flat; None for any other result.
            Several may lie in one buffer.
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
    where: SourceLine = UNKNOWN_LINE

    def renamed(self, names: dict[Buffer, Buffer]) -> Op:
        if not any(buffer in names for buffer in self.buffers):
            return self
        kwargs = {name: rename(value, names) for name, value in self.kwargs.items()}
        args, results, writes = (rename(p, names) for p in (self.args, self.results, self.writes))
        return Op(self.target, args, kwargs, results, writes, self.rng, self.where)

    @cached_property
    def reads(self) -> tuple[View, ...]:
        return tuple(views_in((self.args, tuple(self.kwargs.values()))))

    @cached_property
    def outputs(self) -> tuple[View, ...]:
        return (*(view for view in self.results if view is not None), *self.writes)

    @cached_property
    def results_share_a_buffer(self) -> bool:
        buffers = [view.buffer for view in self.results if view is not None]
        return len(set(buffers)) < len(buffers)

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
    """A point where Python learnt something from tensors, as in `if done.any()`.

    The ops that follow are valid only if a replay finds the same `outcome` there.

    | `kind`   | `outcome`                                                   |
    |----------|-------------------------------------------------------------|
    | value    | the number, flag or whole tensor that `op` read             |
    | count    | the same, for a number of elements, as in `int(mask.sum())` |
    | shape    | the shapes of the op's results, as for `mask.nonzero()`     |
    | callback | the `TreeSpec` of what a host callback returned             |
    """

    kind: str
    op: Op
    outcome: Hashable
    stack: Stack = ()  # Where Python did.

    @property
    def sizes(self) -> bool:
        """Whether the outcome is likely to change only the sizes in what follows."""
        return self.kind in ("count", "shape")

    @property
    def reads_a_fraction(self) -> bool:
        """Whether the outcome is one float, and no whole number."""
        is_float = self.op.target is torch.ops.aten._local_scalar_dense.default and (
            self.op.reads[0].dtype.is_floating_point
        )
        return is_float and not str(self.outcome).endswith((".0", "nan", "inf"))


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from views_in(item)


def map_views(function: Callable[[View], Any], value: Any, sequence: type = list) -> Any:
    """An op's argument with a function applied to each view, and tuples made into `sequence`."""
    if isinstance(value, View):
        return function(value)
    if isinstance(value, tuple):
        return sequence(map_views(function, item, sequence) for item in value)
    return value


def rename(value: Any, names: dict[Buffer, Buffer]) -> Any:
    """An op's argument, or any tuple of views, with some buffers replaced by others."""
    return map_views(lambda v: v._replace(buffer=names.get(v.buffer, v.buffer)), value, tuple)


def on_cpu(memory: Any) -> bool:
    """Whether a buffer or an allocation lies in the CPU's memory."""
    return memory.device == CPU.torch


def is_transfer(op: Op) -> bool:
    """Whether an op only copies between the CPU and an accelerator."""
    return (
        op.target is torch.ops.aten._to_copy.default
        and on_cpu(op.reads[0].buffer) != on_cpu(op.outputs[0].buffer)
        and op.reads[0].numel > 0
    )


def route(op: Op) -> tuple[frozenset[torch.device], ...]:
    """The devices that an op uses; for a transfer, where it comes from and where it goes.

    A constant without dimensions does not count, as a kernel takes it like one of Python's numbers.
    """
    reads = [view for view in op.reads if view.size or view.buffer.kind != "const"]
    sides = (op.reads, op.outputs) if is_transfer(op) else ((*reads, *op.outputs),)
    return tuple(frozenset(view.buffer.device for view in side) for side in sides)


def accelerator_of(op: Op) -> torch.device | None:
    """The accelerator on which an op runs, if it uses no other device."""
    devices = {device for side in route(op) for device in side}
    return devices.pop() if len(devices) == 1 and CPU.torch not in devices else None


def outcome_of(value: Any) -> Hashable:
    """A guard's result in a form that can key a dict, NaN included."""
    if isinstance(value, Tensor):
        value = value.tolist()
    return value if isinstance(value, int) else repr(value)
