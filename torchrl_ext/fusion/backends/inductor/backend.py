"""Compiles runs of ops with Inductor. `upstream.py` lists the private names that this uses."""

from __future__ import annotations

import copy
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchrl_ext import upstream
from torchrl_ext.devices import CPU, Device
from torchrl_ext.devices.base import rewinding
from torchrl_ext.fusion.backends.base import Backend, Kernel
from torchrl_ext.fusion.backends.inductor.graph import TensorFunction, is_number
from torchrl_ext.fusion.errors import CompileError
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.interpreter import Resolver
from torchrl_ext.fusion.ir.ops import Buffer, Op

# They hold for these compilations alone.
OPTIONS = {
    "deterministic": True,  # Otherwise timing picks a reduction's blocks, and so how it rounds.
    "emulate_precision_casts": True,  # Round bfloat16 where the uncompiled ops do.
    "loop_ordering_after_fusion": False,  # It fails on an optimiser's foreach ops in torch 2.11.
    "shape_padding": False,  # It decides by timing, and adds launches.
    "size_asserts": False,  # The sizes are fixed.
    "triton.cudagraphs": False,  # The runtime captures whole steps.
}
SECONDS_BEFORE_NOTICE = 3

_compiled: dict[str, Callable[..., object]] = {}  # By source. Inductor keeps its own on disk.
_notice_given = threading.Event()


@dataclass(eq=False, kw_only=True)
class InductorKernel(Kernel):
    """A whole run of ops. Inductor decides how many launches it takes."""

    function: TensorFunction
    device: torch.device

    @cached_property
    def traced(self) -> tuple[Any, list[Tensor]]:
        """Its FX graph, and example inputs that hold no memory."""
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        with _plain_torch():
            with FakeTensorMode(shape_env=ShapeEnv()):  # Inductor caches nothing without the env.
                inputs = [
                    torch.empty(v.size, dtype=v.dtype, device=self.device) for v in self.views
                ]
            return make_fx(lambda *args: self.function(*args), tracing_mode="fake")(*inputs), inputs

    @property
    def source(self) -> str:
        graph, inputs = self.traced
        return f"# NAME, on {[(tensor.dtype, len(tensor)) for tensor in inputs]}\n{graph.code}"


class InductorBackend(Backend):
    """Takes the aten ops of one device, apart from random ones.

    Args:
        device: That device. With the CPU, Inductor writes C++.
    """

    name, suffix = "inductor", ".py"

    def __init__(self, device: Device) -> None:
        self.device = device
        self.target = device.torch  # What it generates code for.

    def lower(self, op: Op, invariant: set[Buffer]) -> list[Op] | None:
        if op.rng is not None or not op.outputs or op.target is schemas.RECEIVE:
            return None
        # A batch norm writes its statistics without saying so, which functionalisation would miss.
        if op.target.namespace != "aten" or (op.writes and not op.target._schema.is_mutable):
            return None
        # A fused optimiser is one kernel already, and Inductor cannot trace it.
        if op.writes and schemas.name_of(op.target).startswith("_fused_"):
            return None
        elementwise = torch.Tag.pointwise in op.target.tags
        views = (v for v in (*op.reads, *op.outputs) if not (elementwise and is_number(v)))
        here = all(view.buffer.device == self.device.torch for view in views)
        return [op] if here and not schemas.sizes_depend_on_values(op) else None

    def fuse(self, lowered: list[Op], live_out: set[Buffer]) -> list[InductorKernel]:
        function = TensorFunction(lowered, live_out)
        kernel = InductorKernel(function.inputs, function=function, device=self.target)
        return [kernel] if function.inputs else []

    def load(self, kernels: Sequence[InductorKernel]) -> None:
        with rewinding({each.default_generator() for each in (CPU, self.device)}):
            try:
                with _notice(), warnings.catch_warnings(action="ignore"):
                    if missing := upstream.inductor_obstacle() or self.device.prepare_inductor():
                        raise CompileError(missing, self.name)
                    for kernel in kernels:
                        if (key := self._key(kernel)) not in _compiled:
                            _compiled[key] = self.compile(*kernel.traced)
            except (torch.OutOfMemoryError, CompileError):
                raise
            except Exception as error:
                lines = f"{type(error).__name__}: {error}".strip().splitlines()
                raise CompileError(f"compiling failed ({lines[0][:300]})", self.name) from error

    def bind(self, kernel: InductorKernel, tensor: Resolver) -> Callable[[], object]:
        return partial(_compiled[self._key(kernel)], *map(tensor, kernel.views))

    def compile(self, graph: Any, inputs: list[Tensor]) -> Callable[..., object]:
        from torch._guards import TracingContext, detect_fake_mode, tracing
        from torch._inductor.compile_fx import compile_fx
        from torch._inductor.virtualized import V

        from torchrl_ext.fusion.backends.inductor.heuristics import Heuristics

        options = {**OPTIONS, **self.device.inductor_options}
        context = TracingContext(detect_fake_mode(inputs))
        with _plain_torch(), tracing(context), V.set_choices_handler(Heuristics()):
            # It takes the graph over and changes it, so it gets a copy.
            compiled: Any = compile_fx(copy.deepcopy(graph), inputs, config_patches=options)
        return compiled

    def _key(self, kernel: InductorKernel) -> str:
        return f"{type(self)} {self.target} {torch.get_num_threads()} {kernel.source}"


@contextmanager
def _plain_torch() -> Iterator[None]:
    """The ops hold their own casts and gradients, whatever modes the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextmanager
def _notice() -> Iterator[None]:
    def tell() -> None:
        if not _notice_given.is_set() and os.environ.get("LOCAL_RANK", "0") == "0":
            _notice_given.set()
            logging.getLogger("torchrl_ext").warning(
                "torchrl_ext: compiling with Inductor; later runs take the kernels from its cache."
            )

    timer = threading.Timer(SECONDS_BEFORE_NOTICE, tell)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
