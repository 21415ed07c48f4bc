"""Takes a tree through the passes and a back end, to a program that can run."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Hashable, Sequence

import torch

from torchrl_ext.devices import resolve_device
from torchrl_ext.fusion.backends.base import Backend
from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.backends.cpp.backend import CppBackend
from torchrl_ext.fusion.backends.eager import EagerBackend
from torchrl_ext.fusion.dump import Dump
from torchrl_ext.fusion.errors import CompileError, NeedsHost, Unfusable
from torchrl_ext.fusion.ir.ops import on_cpu
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.passes.constant_folding import fold_constants
from torchrl_ext.fusion.passes.dead_code import eliminate_dead_code
from torchrl_ext.fusion.passes.guard_deferral import defer_guards
from torchrl_ext.fusion.passes.instructions import MemoryPlan
from torchrl_ext.fusion.passes.memory_planning import plan_memory
from torchrl_ext.fusion.passes.predication import PredicatedGraph
from torchrl_ext.fusion.passes.scheduling import schedule
from torchrl_ext.fusion.runtime.device_graph import DeviceGraphProgram
from torchrl_ext.fusion.runtime.program import Program
from torchrl_ext.fusion.state.snapshot import Snapshot

EAGER = EagerBackend()

_told_about_compiler = False


def describe_compiler() -> str:
    """Which C++ compiler and cache are in use, or why there is none."""
    try:
        return f"{compiler.find_compiler().command[0]}, cache in {compiler.cache_directory()}"
    except CompileError as error:
        return f"{error}, so graphs on the CPU run uncompiled"


class Builder:
    """Keeps the programs of a tree up to date.

    A layout whose steps lie wholly on one accelerator gets a `DeviceGraphProgram`. All other
    layouts share one `Program`.

    Attributes:
        compile: Whether to spend time on generated code and device graphs.
        exact: Run each traced step again as the graph, so that how a step rounds does not depend
            on which steps were traced before it.
        notes: Why an accelerator's part of the step does not run as one graph, without repeats.
    """

    def __init__(self, dump: Dump) -> None:
        self.compile = self.exact = False
        self.notes: dict[str, None] = {}
        self._dump = dump
        self._cpp_options = [True, False]  # The values of its `random` that are left to try.
        self._key: Hashable = None
        self._program: Program | None = None
        self._device_graphs: dict[Layout, DeviceGraphProgram] | None = None

    @property
    def compiled(self) -> bool:
        return self.compile and bool(self._cpp_options)

    @property
    def last_failure(self) -> str | None:
        return None if self._program is None else self._program.last_failure

    def distrust(self, reason: BaseException) -> None:
        """Generated code was wrong. Leave random ops to torch, or if they are, all ops."""
        self._cpp_options.pop(0)
        if not self._cpp_options:
            warnings.warn(f"torchrl_ext: {reason}; it runs uncompiled.", stacklevel=2)

    def program(
        self, tree: Tree, layout: Layout, snapshot: Snapshot, storing: torch.device | None
    ) -> Program | DeviceGraphProgram:
        """The program for steps from this layout. It is built if the tree has changed.

        Args:
            tree: The traces.
            layout: One of the tree's roots.
            snapshot: The present state.
            storing: The device of the output buffers.
        """
        main_thread = threading.current_thread() is threading.main_thread()
        key = (tree, tree.version, self.compile, len(self._cpp_options), main_thread)
        if key != self._key:
            self._key, self._program, self._device_graphs = key, None, None
            self.notes.clear()
        try:
            if self._device_graphs is None:
                made = {at: self._build_device_graph(tree, at, snapshot) for at in tree.roots}
                self._device_graphs = {at: program for at, program in made.items() if program}
            if layout in self._device_graphs:
                return self._device_graphs[layout]
            if self._program is None:
                self._program = self._build_program(tree, snapshot, storing, main_thread)
            return self._program
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Unfusable(f"its graph cannot be built ({error!r})") from error

    def _build_device_graph(
        self, tree: Tree, layout: Layout, snapshot: Snapshot
    ) -> DeviceGraphProgram | None:
        accelerators = {buffer.device for buffer in tree.capacity if not on_cpu(buffer)}
        if not self.compile or len(accelerators) != 1 or tree.has_callbacks:
            return None
        device = resolve_device(*accelerators)
        try:
            graph = PredicatedGraph(tree, layout, device.torch)
            folded = fold_constants(graph.tree, device.torch)
        except NeedsHost as reason:
            # A layout that no step ends in is only that of the first step, and costs nothing.
            if any(getattr(block.end, "layout", None) == layout for block in tree.blocks()):
                self._note(f"it is not one device graph, as {reason}")
            return None
        self._dump.begin_program(tree, snapshot)
        self._dump.tree("predication", graph.tree)
        self._dump.tree("constant-folding", folded)
        return DeviceGraphProgram(graph, self._lower(folded, [EAGER]), device, self._note)

    def _build_program(
        self, tree: Tree, snapshot: Snapshot, storing: torch.device | None, main_thread: bool
    ) -> Program:
        global _told_about_compiler
        self._dump.begin_program(tree, snapshot)
        # Weights that something else may write during a run have to be read at every step.
        shared = any(tensor.is_cpu and tensor.is_shared() for tensor in snapshot.tensors)
        hoist = main_thread and not shared and not tree.has_callbacks
        options = (storing, self._note if self.compile else None, self._device_graphs or ())
        if not all(map(on_cpu, tree.capacity)):
            self._dump.tree("guard-deferral", tree := defer_guards(tree))
        if self.compiled and any(map(on_cpu, tree.capacity)):
            # A background thread shares its generators with the main one, so cannot mirror them.
            cpp = CppBackend(random=self._cpp_options[0] and main_thread)
            try:
                return Program(self._lower(tree, [cpp, EAGER], hoist), cpp, *options)
            except CompileError as error:
                self._cpp_options.clear()
                if not _told_about_compiler:
                    _told_about_compiler = True
                    warnings.warn(
                        f"torchrl_ext: {error}. Graphs run uncompiled, which is slower; "
                        "install g++ or clang++, or name one in CXX.",
                        stacklevel=2,
                    )
        return Program(self._lower(tree, [EAGER]), EAGER, *options)

    def _lower(self, tree: Tree, backends: Sequence[Backend], hoist: bool = False) -> MemoryPlan:
        """The passes that every program goes through last."""
        self._dump.tree("dead-code", tree := eliminate_dead_code(tree))
        scheduled = schedule(tree, backends, hoist=hoist, after_sizes=not self.exact)
        self._dump.schedule(scheduled, backends[0])
        self._dump.memory(plan := plan_memory(scheduled))
        return plan

    def _note(self, text: str) -> None:
        self.notes[text] = None
