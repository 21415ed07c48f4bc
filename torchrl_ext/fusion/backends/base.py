"""What the passes and the runtime ask of a back end.

A back end works in three steps. The scheduler offers it each op (`lower`), and then has it join
the ops in a row that it took (`fuse`). The runtime has the kernels compiled (`load`), and attaches
each to memory (`bind`). A back end may also offer a `Driver`, which runs steps without Python.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor

from torchrl_ext.fusion.ir.interpreter import Resolver
from torchrl_ext.fusion.ir.ops import Buffer, Op, View
from torchrl_ext.fusion.state.glance import Scan

# Besides the position of the next instruction, running one can give these.
MISS = 0  # A guard has an outcome that no trace has had, so Python has to run this step.
DONE = -1  # The last step is over.
FAULT = -2  # A kernel met a value that it cannot take.

Address = tuple[Hashable, int]  # An allocation, and an offset into it in bytes.


@dataclass(eq=False)
class Kernel:
    """One launch. Each back end has a subclass, with what it needs to run it.

    Attributes:
        views: All that it reads or writes. Their buffers have to exist at the same time.
        invariant: Its inputs are loop-invariant, so it need only run before the first step.
        writes: The buffers that it writes, if it can tell. None stands for all that its ops do.
        may_fail: Whether some values make it raise or fault.
    """

    views: list[View] = field(default_factory=list)
    invariant: bool = False
    writes: set[Buffer] | None = field(default=None, kw_only=True)
    may_fail: bool = field(default=True, kw_only=True)

    @property
    def source(self) -> str:
        """The code that was generated for it, if any."""
        return ""


class Backend(ABC):
    """Turns ops into kernels.

    Attributes:
        name: How dumps call it.
        suffix: That of a file with its generated code. A back end with none runs torch's own
            kernels. Those are trusted, and can take other sizes at every step.
        mirrors_generators: Its kernels draw random numbers from a copy of the state of the CPU's
            generators, in an "rng" buffer, which the runtime has to keep in step with the original.
    """

    name: ClassVar[str]
    suffix: ClassVar[str | None] = None
    mirrors_generators = False

    @property
    def generates_code(self) -> bool:
        return self.suffix is not None

    @abstractmethod
    def lower(self, op: Op, invariant: set[Buffer]) -> list[Any] | None:
        """The op in the back end's own terms, or None if it cannot run this op.

        Args:
            op: The op.
            invariant: The buffers whose values stay the same from step to step.
        """

    @abstractmethod
    def fuse(self, lowered: list[Any], live_out: set[Buffer]) -> Sequence[Kernel]:
        """The kernels for some ops in a row.

        Args:
            lowered: What `lower` gave for those ops, joined.
            live_out: The buffers that are read later. Other temporaries need not be written.
        """

    @abstractmethod
    def bind(self, kernel: Any, tensor: Resolver) -> Callable[[], object]:
        """A function that runs the kernel on these tensors. It may raise `KernelFault`."""

    def load(self, kernels: Sequence[Any]) -> Driver | None:
        """Compile all kernels of a program, and return a driver for them if there is one.

        Raises:
            CompileError: The compiler is missing or has failed.
        """
        return None


@dataclass
class Cursor:
    """Where a run stands. A driver has its own with these fields, which Python moves too.

    Attributes:
        step: The step that is under way.
        stop: The step before which the run ends.
        entry: The position of the first instruction of this step.
        finished: The position of the last instruction of the step before.
    """

    step: int = 0
    stop: int = 0
    entry: int = 0
    finished: int = 0


class Driver(Protocol):
    """Runs a program's instructions in native code, so that Python is not needed between kernels.

    Each `add_` method defines the instruction at position `at`. Any position that is not defined
    is left to Python.

    Attributes:
        run: Runs from a position. Returns the next position that needs Python, `DONE` or `FAULT`.
        scan: Looks for changes in Python's containers, for an `UndoLog`.
    """

    run: Callable[[int], int]
    scan: Scan
    cursor: Cursor

    def add_kernel(self, at: int, kernel: Any, address: Callable[[View], Address]) -> None: ...

    def add_copy(self, at: int, target: Address, source: Address, nbytes: int) -> None: ...

    def add_branch(self, at: int, flag: Address, if_false: int, if_true: int) -> None: ...

    def add_store(self, at: int, row: Sequence[Address]) -> None:
        """Copy a step's row into the columns that `begin` was given."""

    def add_finish(self, at: int, following: int) -> None:
        """End the step, and unless it was the last, begin the next at `following`."""

    def skip(self, at: int) -> None:
        """Make an instruction do nothing from now on."""

    def call_natively(self, at: int, native: tuple[int, int, int], following: int) -> None:
        """Until the next `link`, try a `NativeCall`'s function before asking Python."""

    def link(self, length: int, pointer: Callable[[Any], int]) -> None:
        """Look up where each allocation lies now. `length` is the number of positions."""

    def begin(self, columns: list[Tensor], rows: int, steps: int) -> None:
        """Start a run at the cursor's step, into columns of the shape [rows, steps, ...]."""

    def flush(self) -> None:
        """End a run: write the rows that are still held back."""
