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
from torchrl_ext.fusion.backends.cpp import compiler, threads
from torchrl_ext.fusion.backends.cpp.kernels import CppKernel
from torchrl_ext.fusion.backends.cpp.scan import bind_scan, scan_source
from torchrl_ext.fusion.backends.cpp.tile_table import TileTable, tile_source
from torchrl_ext.fusion.backends.cpp.tiling import TiledKernel
from torchrl_ext.fusion.ir.ops import View

STAGE_DEPTH = 16
STAGE_BELOW_BYTES = 128
FLUSH = -3  # In place of a position.


class Opcode(IntEnum):
    PYTHON, KERNEL, COPY, BRANCH, STORE, FINISH, SKIP, TILED, CALL = range(9)


class Machine(ctypes.Structure):
    """The struct of that name in driver.cpp. It also serves as the `Cursor`."""

    _fields_ = [
        *(
            (name, ctypes.c_int64)
            for name in (
                *("step", "stop", "flushed", "steps", "rows", "row_bytes", "depth", "width"),
                *("entry", "finished", "columns", "table", "threads", "scratch_bytes", "scratch"),
                *("parallel_for", "resize_pool", "pool_threads"),
            )
        ),
        ("tuner", ctypes.c_int64 * 9),
    ]


def driver_source() -> str:
    return compiler.read("threads.h", "driver.cpp")


def runtime_sources() -> list[str]:
    """The functions that every driver needs."""
    return [driver_source(), tile_source(), scan_source()]


class CppDriver:
    """A `Driver`: a table of instructions, and the C++ loop that runs it.

    Args:
        functions: The address of each of `runtime_sources` and of each kernel, by their source.
    """

    def __init__(self, functions: dict[str, int]) -> None:
        self._functions = functions
        self.cursor: Any = Machine()
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        loop = signature(functions[driver_source()])
        self.run: Callable[[int], int] = functools.partial(loop, ctypes.addressof(self.cursor))
        self.scan = bind_scan(functions[scan_source()])
        self._rows: dict[int, tuple[int, int, int, int]] = {}
        self._operands: list[Address] = []
        self._allocations: dict[Any, int] = {}  # Those of the operands, numbered.
        self._scalars: list[np.ndarray] = []
        self._stages: tuple[object, list[Tensor]] = (None, [])
        self._tables: list[TileTable] = []
        self._calls: dict[int, np.ndarray] = {}

    def add_kernel(
        self, at: int, kernel: CppKernel | TiledKernel, address: Callable[[View], Address]
    ) -> None:
        operands = list(map(address, kernel.operands))
        if isinstance(kernel, TiledKernel):
            self._tables.append(table := TileTable(kernel, self._functions))
            self.cursor.scratch_bytes = max(self.cursor.scratch_bytes, kernel.scratch_bytes)
            self._add(at, Opcode.TILED, operands, self._functions[tile_source()], table.address)
        else:
            self._scalars.append(scalars := np.array(kernel.scalars, dtype=np.float64))
            self._add(
                at, Opcode.KERNEL, operands, self._functions[kernel.source], scalars.ctypes.data
            )

    def add_copy(self, at: int, target: Address, source: Address, nbytes: int) -> None:
        self._add(at, Opcode.COPY, [target, source], nbytes)

    def add_branch(self, at: int, flag: Address, if_false: int, if_true: int) -> None:
        self._add(at, Opcode.BRANCH, [flag], if_false, if_true)

    def add_store(self, at: int, row: Sequence[Address]) -> None:
        self._add(at, Opcode.STORE, row)

    def add_finish(self, at: int, following: int) -> None:
        self._add(at, Opcode.FINISH, [], following)

    def link(self, length: int, pointer: Callable[[Any], int]) -> None:
        if not self._allocations:
            self._lay_out(length)
        starts = np.array([*map(pointer, self._allocations), 0], dtype=np.int64)
        self._pointers[:] = starts[self._homes] + self._offsets
        while self._calls:  # They are bound to the old memory.
            self._write_row(self._calls.popitem()[0])

    def _lay_out(self, length: int) -> None:
        """Make the table. After that, memory that has moved changes only the pointers."""
        places = self._allocations
        homes = [places.setdefault(allocation, len(places)) for allocation, _ in self._operands]
        self._homes = np.array([*homes, -1])
        self._offsets = np.array([*(offset for _, offset in self._operands), 0], dtype=np.int64)
        self._pointers = np.zeros_like(self._offsets)
        self._table = np.zeros((length, 4), dtype=np.int64)
        self.cursor.table, self._first_pointer = self._table.ctypes.data, self._pointers.ctypes.data
        for at in self._rows:
            self._write_row(at)

    def _write_row(self, at: int) -> None:
        code, first, a, b = self._rows.get(at, (Opcode.PYTHON, 0, 0, 0))
        self._table[at] = (code, self._first_pointer + 8 * first, a, b)

    def skip(self, at: int) -> None:
        self._rows[at] = self._table[at] = (Opcode.SKIP, 0, 0, 0)

    def call_natively(self, at: int, native: tuple[int, int, int], following: int) -> None:
        self._calls[at] = call = np.array([*native, 0], dtype=np.int64)
        self._table[at] = (Opcode.CALL, 0, call.ctypes.data, following)

    def begin(self, columns: list[Tensor], rows: int, steps: int) -> None:
        machine = self.cursor
        machine.flushed = machine.step
        if self._tables:
            self._share_among(threads.thread_count())
        if self._stages[0] != (rows, steps):
            machine.rows, machine.steps, machine.width = rows, steps, len(columns)
            machine.depth = max(1, min(STAGE_DEPTH, steps // 4))
            self._columns = np.zeros((len(columns), 4), dtype=np.int64)
            stages = []
            for row, column in zip(self._columns, columns, strict=True):
                row[2] = nbytes = column.nbytes // (rows * steps)
                if rows > 1 and 0 < nbytes < STAGE_BELOW_BYTES:
                    row[3] = pitch = rows * nbytes // 128 * 128 + 192  # An odd count of lines.
                    stage = torch.empty(machine.depth * pitch, dtype=torch.uint8, device="cpu")
                    stages.append(stage)
                    row[1] = stage.data_ptr()
            self._stages = ((rows, steps), stages)
            machine.columns = self._columns.ctypes.data
            machine.row_bytes = self._columns[:, 2].sum()
        self._columns[:, 0] = [column.data_ptr() for column in columns]

    def flush(self) -> None:
        self.run(FLUSH)

    def _share_among(self, count: int) -> None:
        machine = self.cursor
        machine.pool_threads = torch.get_num_threads()
        if count != machine.threads:
            nbytes = count * machine.scratch_bytes
            self._scratch = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            machine.threads, machine.scratch = count, self._scratch.data_ptr()
            machine.parallel_for, machine.resize_pool = threads.pool() if count > 1 else (0, 0)

    def _add(
        self, at: int, code: Opcode, operands: Sequence[Address], a: int = 0, b: int = 0
    ) -> None:
        self._rows[at] = (code, len(self._operands), a, b)
        self._operands += operands
