"""The C++ back end, and the table of its lowering rules."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchrl_ext.fusion.backends.base import Backend
from torchrl_ext.fusion.backends.cpp import (
    bfloat16,
    compiler,
    indexing,
    matmul,
    pointwise,
    random,
    reductions,
)
from torchrl_ext.fusion.backends.cpp.call import Call, Rule
from torchrl_ext.fusion.backends.cpp.driver import CppDriver, runtime_sources
from torchrl_ext.fusion.backends.cpp.kernels import CppKernel
from torchrl_ext.fusion.backends.cpp.primitives import C_TYPES, Primitive, Unsupported
from torchrl_ext.fusion.backends.cpp.tile_table import TileTable, tile_source
from torchrl_ext.fusion.backends.cpp.tiling import TiledKernel, fuse
from torchrl_ext.fusion.errors import KernelFault
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.interpreter import Resolver
from torchrl_ext.fusion.ir.ops import Buffer, Op, View, on_cpu

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_TILE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_int64)

STEPS_TO_HOIST = 16  # Laying a large matrix out anew takes as long as several products with it.

RULES: dict[str, Rule] = {
    **pointwise.RULES,
    **reductions.RULES,
    **indexing.RULES,
    **matmul.RULES,
    **random.RULES,
}


class CppBackend(Backend):
    """Takes the ops on the CPU that have a rule.

    Args:
        random: Whether it also takes random ops.
        steps: How many a run has. Work on loop-invariant tensors is done once for each run.
    """

    name, suffix = "cpp", ".cpp"

    def __init__(self, random: bool = True, steps: float = math.inf) -> None:
        self._hoists = steps >= STEPS_TO_HOIST
        self.mirrors_generators = random
        self._serial = itertools.count()
        self._functions: dict[str, int] = {}

    def lower(self, op: Op, invariant: set[Buffer]) -> list[Primitive] | None:
        views = (*op.reads, *op.outputs)
        if not all(on_cpu(view.buffer) for view in views):
            return None
        if schemas.only_allocates(op.target):
            return []
        name = schemas.name_of(op.target)
        rule = RULES.get(name) or RULES.get(name.removesuffix("_"))
        if rule is None or not op.outputs or (op.rng is not None and not self.mirrors_generators):
            return None
        if not all(view.dtype in C_TYPES and view.numel for view in views):
            return None
        arguments: dict[str, Any] = schemas.arguments(op.target, op.args, op.kwargs)
        invariant = invariant if self._hoists else set()
        call = Call(op, name.removesuffix("_"), arguments, invariant, self._temporary)
        try:
            if any(view.dtype is torch.bfloat16 for view in views):
                bfloat16.lower(rule, call)
            else:
                rule(call)
        except Unsupported:
            return None
        return call.primitives

    def fuse(
        self, lowered: list[Primitive], live_out: set[Buffer]
    ) -> list[CppKernel | TiledKernel]:
        return fuse(lowered, live_out, self._temporary)

    def load(self, kernels: Sequence[CppKernel | TiledKernel]) -> CppDriver:
        sources = runtime_sources()
        for kernel in kernels:
            functions = kernel.functions if isinstance(kernel, TiledKernel) else [kernel]
            sources += [function.source for function in functions]
        self._functions = compiler.load(sources)
        return CppDriver(self._functions)

    def bind(self, kernel: CppKernel | TiledKernel, tensor: Resolver) -> Callable[[], None]:
        pointers = [tensor(view).data_ptr() for view in kernel.operands]
        buffers = (ctypes.c_void_p * len(pointers))(*pointers)
        if isinstance(kernel, TiledKernel):
            return self._bind_tiled(kernel, buffers)
        function = _KERNEL(self._functions[kernel.source])
        scalars = (ctypes.c_double * len(kernel.scalars))(*kernel.scalars)

        def launch() -> None:
            if function(buffers, scalars):
                raise KernelFault

        return launch

    def _bind_tiled(self, kernel: TiledKernel, buffers: object) -> Callable[[], None]:
        """On one thread. This serves only until the kernel is checked, and the driver takes it."""
        run, table = _TILE(self._functions[tile_source()]), TileTable(kernel, self._functions)

        def launch() -> None:
            scratch = torch.empty(kernel.scratch_bytes, dtype=torch.uint8, device="cpu")
            for tile in range(kernel.tiles):
                if run(buffers, table.address, scratch.data_ptr(), tile):
                    raise KernelFault

        return launch

    def _temporary(self, dtype: torch.dtype, size: tuple[int, ...], kind: str) -> View:
        name = ("lowered", next(self._serial))
        return View.dense(Buffer(kind, name, torch.device("cpu")), dtype, size)
