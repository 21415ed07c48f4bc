"""A call's arguments, flat, and the copies of them that a graph reads."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import Unfusable, costs, distinct, is_library, is_plain, namespace
from torchrl_ext.jit.history import with_history
from torchrl_ext.jit.numbers import Number, tensor_of
from torchrl_ext.jit.pytree import TENSOR, Flattener, Structure

MAX_COPIED_BYTES = 64 << 20  # Copying more of the CPU's memory takes longer than any Python saved.
LENT_BYTES = 1 << 20  # A larger argument that is only read is used where it lies.

# It keeps the GIL, which halves the cost of a small copy.
copy_memory = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class Call(NamedTuple):
    """What the user asks for. With `mapped`, the first argument has a row for each call."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mapped: bool = False

    def single(self, index: int) -> Call:
        if not self.mapped:
            return self
        return Call(self.function, (self.args[0][index], *self.args[1:]), self.kwargs)

    def make(self) -> Any:
        """Call the user's function. Walks up the stack stop at this frame."""
        return self.function(*self.args, **self.kwargs)


class Flat(NamedTuple):
    """What a replay needs of `Arguments`."""

    nodes: Sequence[Any]
    leaves: Sequence[Any]
    tensors: Sequence[Tensor]


class Experience:
    """What a function's earlier arguments have shown, by their order among those of a kind."""

    def __init__(self) -> None:
        self._numbers: dict[int, Any] = {}  # None if they vary.
        self._instances: dict[int, Any] = {}  # Likewise.
        self._lists: dict[int, tuple[list[Any], int] | None] = {}  # None if they grow.
        self.begin()

    def begin(self) -> None:
        self._orders = [itertools.count() for _ in range(3)]

    def varies(self, value: Any) -> bool:
        if self._numbers.setdefault(i := next(self._orders[0]), value) != value:
            self._numbers[i] = None
        return self._numbers[i] is None

    def is_new(self, value: Any) -> bool:
        if self._instances.setdefault(i := next(self._orders[1]), value) is not value:
            self._instances[i] = None
        return self._instances[i] is None

    def grows(self, value: list[Any]) -> bool:
        """Whether one has been passed again, and was longer then."""
        last = self._lists.get(i := next(self._orders[2]), ([], 0))
        has_grown = last is None or (last[0] is value and len(value) > last[1])
        self._lists[i] = None if has_grown else (value, len(value))
        return has_grown


class Arguments(Flattener):
    """A tensor is a leaf if a copy with its strides is as good. Any other is state, as a module is.

    Attributes:
        structure: All but the values of the leaves.
        tensors: The leaves that are no numbers.
    """

    def __init__(self, call: Call, experience: Experience | None = None) -> None:
        self._experience = experience or Experience()
        self._experience.begin()
        super().__init__(self._experience.varies)
        self.call = call
        self.structure = self.add((call.args, call.kwargs))
        self.tensors: list[Tensor] = [leaf for leaf in self.leaves if type(leaf) is Tensor]

    def is_log(self, value: list[Any]) -> bool:
        return self._experience.grows(value)

    def is_data(self, value: Any) -> bool:
        """A batch, and not an agent: it holds tensors and values, and is seldom passed twice."""
        is_record = dataclasses.is_dataclass(type(value)) and not isinstance(value, Hashable)
        if not (self._experience.is_new(value) or is_record):
            return False
        (contents := _Data()).add(list(namespace(value).values()))
        return not contents.objects and bool(contents.leaves)

    def is_constant(self, value: Any) -> bool:
        """The user's own enums, strings and numbers may have attributes, which are state."""
        if not (is_constant := super().is_constant(value)) or is_library(type(value).__module__):
            return is_constant
        self.kinds[type(value)] = None
        return not getattr(value, "__dict__", None)

    def describe_tensor(self, tensor: Tensor) -> Structure | None:
        if type(tensor) is not Tensor or not is_plain(tensor) or vars(tensor):
            return None
        if tensor.is_conj() or tensor.is_neg():
            return None
        needs_gradient = tensor.requires_grad
        if tensor.is_leaf and (needs_gradient or tensor.grad is not None):
            return None
        kind = needs_gradient, tensor.is_inference()
        return TENSOR, tensor.dtype, tensor.shape, tensor.stride(), tensor.device, kind

    def check(self, calls: int) -> None:
        """Refuse those that no graph can take, or that are too large to copy for so many calls."""
        for each in self.objects:
            if is_tensor_collection(each) or isinstance(each, np.ndarray):
                raise Unfusable(
                    f"it is given a {type(each).__name__}. Pass tensors and plain TensorDicts, "
                    "as to_tensordict(), exclude() or torch.as_tensor() give them",
                    about=(type(each),),
                )
        tensors = (t for t in self.tensors if not _can_lend(t))
        copied = sum(extent(t) * t.itemsize for t in tensors if t.is_cpu or extent(t) > t.numel())
        if copied > MAX_COPIED_BYTES * calls:
            raise Unfusable(
                f"its arguments span {copied >> 20} MiB, which each call would copy. Pass one "
                "contiguous minibatch, or use map()"
            )


class _Data(Flattener):
    """Lists as objects all that a batch would not hold."""

    def is_data(self, value: Any) -> bool:
        return not self.objects and len(self.nodes) < 256

    def describe_tensor(self, tensor: Tensor) -> Structure | None:
        return None if tensor.requires_grad and tensor.is_leaf else super().describe_tensor(tensor)


class Copies:
    """Memory at fixed addresses for arguments of one structure.

    Attributes:
        tensors: One for each leaf and, for a mapped call, last the row that it has come to.
        large: The positions of those that may be worth lending.
    """

    def __init__(self, arguments: Arguments) -> None:
        self._mapped, self._values = arguments.call.mapped, arguments.count
        with torch.inference_mode(False):
            self.tensors = list(map(_allocate, arguments.leaves))
            if self._mapped:
                device = next((each.device for each in self.tensors), CPU.torch)
                self.tensors.append(torch.zeros(1, dtype=torch.int64, device=device))
        # An accelerator copies many tensors in one launch if they have one dtype.
        groups: dict[object, list[tuple[int, Tensor]]] = {}
        self._numbers: list[int] = []
        self._spans: list[tuple[int, int, int]] = []  # On the CPU: the leaf, the address, the size.
        for i, (leaf, copy) in enumerate(zip(arguments.leaves, self.tensors, strict=False)):
            if type(leaf) is not Tensor:
                self._numbers.append(i)
            elif leaf.is_cpu and 0 < extent(leaf) <= 2 * leaf.numel():
                self._spans.append((i, copy.data_ptr(), extent(leaf) * leaf.itemsize))
            else:
                groups.setdefault((copy.dtype, copy.device), []).append((i, distinct(copy)))
        self._groups = [list(zip(*group, strict=True)) for group in groups.values()]
        self._are_bare = not any(t.requires_grad or 0 in t.stride() for t in arguments.tensors)
        self.large = [i for i, _, nbytes in self._spans if nbytes >= LENT_BYTES]

    def cost(self, lent: Collection[int] = ()) -> float:
        """Of one `load`."""
        nbytes = sum(size for i, _, size in self._spans if i not in lent)
        nbytes += sum(t.nbytes for _, targets in self._groups for t in targets if t.is_cpu)
        return costs.TENSOR * (len(self.tensors) + self._values / 4) + nbytes / costs.BYTES

    def lendable(self, arguments: Arguments) -> dict[int, torch.UntypedStorage]:
        """The memory of the large leaves that can take the place of their copies'."""
        leaves = arguments.leaves
        return {i: leaves[i].untyped_storage() for i in self.large if _can_lend(leaves[i])}

    def load(self, arguments: Arguments | Flat, row: int, lent: Collection[int] = ()) -> None:
        leaves = arguments.leaves
        for i, address, nbytes in self._spans:
            if i not in lent:
                copy_memory(address, leaves[i].data_ptr() or _no_memory(), nbytes)
        for positions, targets in self._groups:
            sources = [leaves[i] for i in positions]
            if not self._are_bare:
                sources = [distinct(each.detach()) for each in sources]
            torch._foreach_copy_(targets, sources)
        for i in self._numbers:
            self.tensors[i].fill_(leaves[i])
        if self._mapped:
            self.tensors[-1].fill_(row)

    def stand_ins(self, arguments: Arguments) -> list[Any]:
        """The leaves that a rehearsal gives the function."""
        leaves: list[Any] = []
        for leaf, copy in zip(arguments.leaves, self.tensors, strict=False):
            if type(leaf) is not Tensor:
                leaves.append(Number(copy, type(leaf)))
            elif leaf.requires_grad:
                leaves.append(with_history(copy, type(leaf.grad_fn).__name__))
            else:
                leaves.append(copy.detach())
        return leaves

    def next_row(self, rows: Tensor | TensorDictBase) -> Any:
        """In a rehearsal, the row that a mapped call has come to."""
        row = _row_of(rows, self.tensors[-1])
        self.tensors[-1].add_(1)
        return row


def has_dense_rows(rows: Any) -> bool:
    """Whether a gathered row is as good as the view that `rows[i]` gives."""
    try:
        flat = Arguments(Call(len, (rows,), {}))
    except Unfusable:
        return False
    dense = (each[0].is_contiguous() and not each.requires_grad for each in flat.tensors)
    return not flat.objects and all(dense)


def extent(tensor: Tensor) -> int:
    """How many elements lie from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _can_lend(tensor: Tensor) -> bool:
    """Whether it is large, and lies in its storage as a copy would."""
    nbytes = extent(tensor) * tensor.itemsize
    return tensor.is_cpu and nbytes >= LENT_BYTES and tensor.untyped_storage().nbytes() == nbytes


def _no_memory() -> NoReturn:
    raise Unfusable("it is given a tensor whose storage has been freed. Pass one with values")


def _allocate(leaf: Any) -> Tensor:
    if type(leaf) is not Tensor:
        return tensor_of(leaf)
    memory = torch.zeros(extent(leaf), dtype=leaf.dtype, device=leaf.device)
    return memory.as_strided(leaf.shape, leaf.stride()).detach()


def _row_of(rows: Tensor | TensorDictBase, position: Tensor) -> Any:
    if isinstance(rows, Tensor):
        return rows.index_select(0, position.to(rows.device))[0]
    return rows.apply(
        lambda leaf: _row_of(leaf, position).unsqueeze(0),
        batch_size=[1, *rows.shape[1:]],
        filter_empty=False,
    )[0]
