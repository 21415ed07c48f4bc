"""`TORCHRL_EXT_DUMP=DIR` writes what each stage makes of a step. See docs/architecture.md."""

from __future__ import annotations

import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from torchrl_ext.errors import UsageError
from torchrl_ext.fusion.backends.base import Kernel
from torchrl_ext.fusion.ir.ops import Buffer
from torchrl_ext.fusion.ir.printer import Printer, indent
from torchrl_ext.fusion.ir.traces import Trace
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.passes.instructions import (
    Allocation,
    Branch,
    MemoryPlan,
    Run,
    Schedule,
    Store,
)
from torchrl_ext.fusion.state.snapshot import Snapshot

VARIABLE = "TORCHRL_EXT_DUMP"


class Dump:
    """The dump of one loop, in a folder of its own. Without the variable, it does nothing.

    Args:
        name: What the loop runs, such as "collector". The folder is named after it.

    Raises:
        UsageError: The variable names a folder that cannot be made.
    """

    def __init__(self, name: str) -> None:
        self._root = _make_root()
        self._name = name if "RANK" not in os.environ else f"rank{os.environ['RANK']}-{name}"
        self._folder: Path | None = None
        self._traces = self._programs = self._stages = 0
        self._printer = Printer()

    def trace(self, trace: Trace, before: Snapshot) -> None:
        self._traces += 1
        self._write(f"trace-{self._traces}.txt", _trace_lines(trace, before))

    def refusal(self, reason: str) -> None:
        self._write("refusal.txt", [reason])

    def begin_program(self, tree: Tree, snapshot: Snapshot) -> None:
        """Start a folder for the stages of one program, with the merged traces."""
        self._programs, self._stages = self._programs + 1, 0
        self._printer = Printer([slot.path for slot in snapshot.slots])
        self.tree("merged-traces", tree)

    def tree(self, stage: str, tree: Tree) -> None:
        self._write_stage(stage, self._printer.tree(tree))

    def schedule(self, schedule: Schedule) -> None:
        """The instructions, and the code that back ends have generated for them."""
        compilers = [backend for backend in schedule.backends if backend.generates_code]
        kernels = [kernel for backend in compilers for kernel in schedule.kernels(backend)]
        names = {kernel: f"kernel{i}" for i, kernel in enumerate(kernels, 1)}
        self._write_stage("scheduling", _schedule_lines(schedule, self._printer, names))
        for backend in compilers:
            sources = (k.source.replace("NAME", names[k]) for k in schedule.kernels(backend))
            self._write(f"program-{self._programs}/{self._stages}-kernels{backend.suffix}", sources)

    def memory(self, plan: MemoryPlan) -> None:
        self._write_stage("memory-planning", _memory_lines(plan, self._printer))

    def _write_stage(self, stage: str, lines: Iterable[str]) -> None:
        self._stages += 1
        self._write(f"program-{self._programs}/{self._stages}-{stage}.txt", lines)

    def _write(self, name: str, lines: Iterable[str]) -> None:
        """`lines` are generators, so that a dump that is off costs nothing."""
        if self._root is None:
            return
        try:
            self._folder = self._folder or _claim_folder(self._root, self._name)
            (path := self._folder / name).parent.mkdir(exist_ok=True)
            path.write_text("".join(f"{line}\n" for line in lines), "utf-8", "backslashreplace")
        except OSError as error:  # A full disk is no reason to lose the run.
            self._root = None
            warnings.warn(f"torchrl_ext: {VARIABLE} stops here: {error}.", stacklevel=2)


def _make_root() -> Path | None:
    if not (chosen := os.environ.get(VARIABLE)):
        return None
    root = Path(chosen).expanduser().absolute()
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"{VARIABLE}={chosen} cannot be used: {error.strerror}. Name a folder, or unset it."
        ) from None
    return root


def _claim_folder(root: Path, name: str) -> Path:
    """The first of NAME-1, NAME-2, ... that no loop, in any process, has taken."""
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := root / f"{name}-{number}").mkdir()
            break
    return folder


def _trace_lines(trace: Trace, before: Snapshot) -> Iterator[str]:
    printer = Printer([slot.path for slot in before.slots])
    yield "ops:"
    yield from indent(printer.trace(trace))
    yield "\ntensors found, whose values may change:"
    for slot, view in zip(before.slots, trace.layout.slots, strict=True):
        text = printer.view(view)
        yield f"  {text}" if text.startswith(f"{slot.path}:") else f"  {slot.path} = {text}"
    yield "\nPython values found, which must stay as they are:"
    yield from indent(f"{path} = {text[:200]}" for path, text in before.plain_values())


def _schedule_lines(
    schedule: Schedule, printer: Printer, names: dict[Kernel, str]
) -> Iterator[str]:
    def block_lines(block: Block) -> Iterator[str]:
        for instruction in schedule.bodies[block]:
            if isinstance(instruction, Run):
                yield f"run with {instruction.backend.name}:"
                yield from indent(printer.nodes(instruction.ops))
                for kernel in instruction.kernels if instruction.backend.generates_code else ():
                    buffers = dict.fromkeys(view.buffer for view in kernel.views)
                    when = " before the first step" if kernel.invariant else ""
                    yield f"  as {names[kernel]}({', '.join(map(printer.buffer, buffers))}){when}"
            elif isinstance(instruction, Store):
                yield f"store {', '.join(map(printer.view, instruction.row))}"
            elif isinstance(instruction, Branch):
                yield f"switch {printer.call(instruction.guard.op)}:"
                for label, branch in printer.cases(block):
                    yield from indent([label, *indent(block_lines(branch))])
            else:
                yield "finish"

    for number, (layout, root) in enumerate(schedule.tree.roots.items(), 1):
        yield f"step from layout {number}:"
        for backup in schedule.begins[layout].backups:
            yield f"  back up {printer.buffer(backup.original)}"
        yield from indent(block_lines(root))


def _memory_lines(plan: MemoryPlan, printer: Printer) -> Iterator[str]:
    tenants: dict[Allocation, dict[Buffer, None]] = defaultdict(dict)
    for allocations in plan.allocations.values():
        for buffer, allocation in allocations.items():
            tenants[allocation][buffer] = None
    yield f"{sum(plan.sizes.values()):,} bytes in {len(plan.sizes)} allocations"
    for allocation, nbytes in plan.sizes.items():
        held = ", ".join(map(printer.buffer, tenants[allocation])) or "a copy"
        yield f"{printer.buffer(allocation)}, {nbytes:,} bytes on {allocation.device}: {held}"
