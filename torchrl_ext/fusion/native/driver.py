"""Python's side of driver.cpp."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.fusion.native import compiler
from torchrl_ext.fusion.native.kernels import Kernel

DONE, FAULT = -1, -2
STAGE_DEPTH = 16
STAGE_BELOW_BYTES = 128


class Opcode(IntEnum):
    PYTHON, KERNEL, COPY, BRANCH, STORE, FINISH, SKIP = range(7)


class Machine(ctypes.Structure):
    """Where a run stands. `entry` is the start of this step, `finished` the end of the last."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("step", "stop", "flushed", "steps", "rows", "depth", "width", "entry", "finished"),
            *("columns", "table"),
        )
    ]


class Driver:
    """A table of native instructions, and the code that runs it."""

    def __init__(self, machine: Machine, kernels: Iterable[Kernel]) -> None:
        source = (compiler.HERE / "driver.cpp").read_text()
        self._functions = compiler.load([source, *(kernel.source for kernel in kernels)])
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        self.run = signature(self._functions[source])
        self._machine = machine
        self._rows: dict[int, tuple[int, int, int, int]] = {}
        self._operands: list[tuple[object, int]] = []
        self._scalars: list[np.ndarray] = []
        self._stages: tuple[object, list[Tensor]] = (None, [])

    def set(
        self, at: int, code: Opcode, operands: Sequence[tuple[object, int]], a: int = 0, b: int = 0
    ) -> None:
        """Define an instruction. Each operand is a piece of memory and an offset in bytes."""
        self._rows[at] = (code, len(self._operands), a, b)
        self._operands += operands

    def set_kernel(self, at: int, kernel: Kernel, memory: Sequence[object]) -> None:
        self._scalars.append(np.array(kernel.scalars, dtype=np.float64))
        operands = list(zip(memory, kernel.offsets, strict=True))
        function, scalars = self._functions[kernel.source], self._scalars[-1].ctypes.data
        self.set(at, Opcode.KERNEL, operands, function, scalars)

    def link(self, length: int, address: Callable[[Any], int]) -> None:
        """Write the table, with the present address of each piece of memory."""
        pointers = [address(piece) + offset for piece, offset in self._operands]
        self._pointers = np.array([*pointers, 0], dtype=np.int64)
        self._table = np.zeros((length, 4), dtype=np.int64)
        for at, (code, first, a, b) in self._rows.items():
            self._table[at] = (code, self._pointers.ctypes.data + 8 * first, a, b)
        self._machine.table = self._table.ctypes.data

    def skip(self, at: int) -> None:
        """Make an instruction do nothing from now on."""
        self._rows[at] = self._table[at] = (Opcode.SKIP, 0, 0, 0)

    def aim(self, columns: list[Tensor], rows: int, steps: int) -> None:
        """Choose the columns that STORE writes."""
        machine = self._machine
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
