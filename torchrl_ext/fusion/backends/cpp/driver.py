"""Python's side of driver.cpp."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.fusion.backends.base import Address
from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.backends.cpp.kernels import CppKernel
from torchrl_ext.fusion.ir.ops import View

STAGE_DEPTH = 16
STAGE_BELOW_BYTES = 128


class Opcode(IntEnum):
    PYTHON, KERNEL, COPY, BRANCH, STORE, FINISH, SKIP = range(7)


class Machine(ctypes.Structure):
    """The struct of that name in driver.cpp. It also serves as the `Cursor`."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("step", "stop", "flushed", "steps", "rows", "depth", "width", "entry", "finished"),
            *("columns", "table"),
        )
    ]


@functools.cache
def driver_source() -> str:
    return (compiler.HERE / "driver.cpp").read_text()


class CppDriver:
    """A `Driver`: a table of instructions, and the C++ loop that runs it.

    Args:
        functions: The address of the compiled driver and of each kernel, by their source.
    """

    def __init__(self, functions: dict[str, int]) -> None:
        self._functions = functions
        self.cursor: Any = Machine()
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        loop = signature(functions[driver_source()])
        self.run: Callable[[int], int] = functools.partial(loop, ctypes.addressof(self.cursor))
        self._rows: dict[int, tuple[int, int, int, int]] = {}
        self._operands: list[Address] = []
        self._scalars: list[np.ndarray] = []
        self._stages: tuple[object, list[Tensor]] = (None, [])

    def add_kernel(self, at: int, kernel: CppKernel, address: Callable[[View], Address]) -> None:
        self._scalars.append(np.array(kernel.scalars, dtype=np.float64))
        function, scalars = self._functions[kernel.source], self._scalars[-1].ctypes.data
        self._add(at, Opcode.KERNEL, list(map(address, kernel.operands)), function, scalars)

    def add_copy(self, at: int, target: Address, source: Address, nbytes: int) -> None:
        self._add(at, Opcode.COPY, [target, source], nbytes)

    def add_branch(self, at: int, flag: Address, if_false: int, if_true: int) -> None:
        self._add(at, Opcode.BRANCH, [flag], if_false, if_true)

    def add_store(self, at: int, row: Sequence[Address]) -> None:
        self._add(at, Opcode.STORE, row)

    def add_finish(self, at: int, following: int) -> None:
        self._add(at, Opcode.FINISH, [], following)

    def link(self, length: int, pointer: Callable[[Any], int]) -> None:
        pointers = [pointer(allocation) + offset for allocation, offset in self._operands]
        self._pointers = np.array([*pointers, 0], dtype=np.int64)
        self._table = np.zeros((length, 4), dtype=np.int64)
        for at, (code, first, a, b) in self._rows.items():
            self._table[at] = (code, self._pointers.ctypes.data + 8 * first, a, b)
        self.cursor.table = self._table.ctypes.data

    def skip(self, at: int) -> None:
        self._rows[at] = self._table[at] = (Opcode.SKIP, 0, 0, 0)

    def begin(self, columns: list[Tensor], rows: int, steps: int) -> None:
        machine = self.cursor
        machine.flushed = machine.step
        if self._stages[0] != (rows, steps):
            machine.rows, machine.steps, machine.width = rows, steps, len(columns)
            machine.depth = max(1, min(STAGE_DEPTH, steps // 4))
            self._columns = np.zeros((len(columns), 4), dtype=np.int64)
            stages = []
            for row, column in zip(self._columns, columns, strict=True):
                row[2] = nbytes = column.nbytes // (rows * steps)
                if rows > 1 and 0 < nbytes < STAGE_BELOW_BYTES:
                    row[3] = pitch = rows * nbytes // 128 * 128 + 192  # An odd count of lines.
                    stages.append(torch.empty(machine.depth * pitch, dtype=torch.uint8))
                    row[1] = stages[-1].data_ptr()
            self._stages = ((rows, steps), stages)
            machine.columns = self._columns.ctypes.data
        self._columns[:, 0] = [column.data_ptr() for column in columns]

    def flush(self) -> None:
        self.run(-1)

    def _add(
        self, at: int, code: Opcode, operands: Sequence[Address], a: int = 0, b: int = 0
    ) -> None:
        self._rows[at] = (code, len(self._operands), a, b)
        self._operands += operands
