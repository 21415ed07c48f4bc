"""Chooses how a tree runs: with torch, as native code, or as device graphs."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Hashable

import torch

from torchrl_ext.devices import resolve_device
from torchrl_ext.fusion.ir import Layout, Unfusable
from torchrl_ext.fusion.native.compiler import CompileError
from torchrl_ext.fusion.native.lowering import Lowering
from torchrl_ext.fusion.native.primitives import is_host
from torchrl_ext.fusion.predication import NeedsHost, defer_checks
from torchrl_ext.fusion.program import Program
from torchrl_ext.fusion.resident import ResidentProgram
from torchrl_ext.fusion.snapshot import Snapshot
from torchrl_ext.fusion.tree import Tree

_told_about_compiler = False


class Builder:
    """Keeps the programs of a tree up to date.

    Attributes:
        compile: Whether to spend time on native code and device graphs.
        exact: Run each traced step again as the graph, so that how a step rounds does not depend
            on which steps were traced before it.
        remarks: Why a device's part of the step does not run as one graph.
    """

    def __init__(self) -> None:
        self.compile = self.exact = False
        self.remarks: dict[str, None] = {}
        self._native = [True, False]  # The values of `Lowering.draws` that are left to try.
        self._key: Hashable = None
        self._general: Program | None = None
        self._resident: dict[Layout, ResidentProgram] | None = None

    @property
    def compiled(self) -> bool:
        return self.compile and bool(self._native)

    @property
    def last_failure(self) -> str | None:
        return None if self._general is None else self._general.last_failure

    def distrust(self, reason: BaseException) -> None:
        """Native code was wrong. Try without native random draws, then without any."""
        self._native.pop(0)
        if not self._native:
            warnings.warn(f"torchrl_ext: {reason}; it runs uncompiled.", stacklevel=2)

    def program(
        self, tree: Tree, layout: Layout, snapshot: Snapshot, storing: torch.device | None
    ) -> Program | ResidentProgram:
        alone = threading.current_thread() is threading.main_thread()
        key = (tree, tree.version, self.compile, len(self._native), alone)
        if key != self._key:
            self._key, self._general, self._resident = key, None, None
            self.remarks.clear()
        try:
            if self._resident is None:
                made = {at: self._make_resident(tree, at) for at in tree.roots}
                self._resident = {at: program for at, program in made.items() if program}
            if layout in self._resident:
                return self._resident[layout]
            if self._general is None:
                self._general = self._make_general(tree, snapshot, storing, alone)
            return self._general
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Unfusable(f"its graph cannot be built ({error!r})") from error

    def _make_resident(self, tree: Tree, layout: Layout) -> ResidentProgram | None:
        cards = {buffer.device for buffer in tree.capacity if not is_host(buffer)}
        if not self.compile or len(cards) != 1 or tree.calls_hosts:
            return None
        try:
            return ResidentProgram(tree, layout, resolve_device(*cards), self._remark)
        except NeedsHost as reason:
            if any(getattr(block.end, "layout", None) == layout for block in tree.blocks()):
                self._remark(f"it is not one device graph, as {reason}")
            return None

    def _make_general(
        self, tree: Tree, snapshot: Snapshot, storing: torch.device | None, alone: bool
    ) -> Program:
        global _told_about_compiler
        # Weights that something else may write during a run have to be read at every step.
        shared = any(tensor.is_cpu and tensor.is_shared() for tensor in snapshot.tensors)
        steady = alone and not shared and not tree.calls_hosts
        options = (steady, storing, self._remark if self.compile else None, self._resident or ())
        if not all(map(is_host, tree.capacity)):
            tree = defer_checks(tree)
        if self.compiled and any(map(is_host, tree.capacity)):
            lowering = Lowering(self._native[0] and alone, not self.exact)
            try:
                return Program(tree, lowering, *options)
            except CompileError as error:
                self._native.clear()
                if not _told_about_compiler:
                    _told_about_compiler = True
                    warnings.warn(
                        f"torchrl_ext: {error}. Graphs run uncompiled, which is slower; "
                        "install g++ or clang++, or name one in CXX.",
                        stacklevel=2,
                    )
        return Program(tree, None, *options)

    def _remark(self, text: str) -> None:
        self.remarks[text] = None
