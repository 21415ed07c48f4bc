"""Takes a tree through the passes and a back end, to a program that can run."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch

from torchrl_ext.devices import CPU, resolve_device
from torchrl_ext.fusion.backends.base import Backend
from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.backends.cpp.backend import CppBackend
from torchrl_ext.fusion.backends.eager import EagerBackend
from torchrl_ext.fusion.backends.inductor.backend import InductorBackend
from torchrl_ext.fusion.backends.inductor.choice import InductorChoice
from torchrl_ext.fusion.dump import Dump
from torchrl_ext.fusion.errors import CompileError, Miscompiled, NeedsHost, Unfusable
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Op, accelerator_of, on_cpu
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.passes.constant_folding import fold_constants
from torchrl_ext.fusion.passes.dead_code import eliminate_dead_code
from torchrl_ext.fusion.passes.decomposition import decompose
from torchrl_ext.fusion.passes.guard_deferral import defer_guards
from torchrl_ext.fusion.passes.instructions import MemoryPlan
from torchrl_ext.fusion.passes.memory_planning import plan_memory
from torchrl_ext.fusion.passes.predication import PredicatedGraph
from torchrl_ext.fusion.passes.random_hoisting import hoist_random
from torchrl_ext.fusion.passes.sampling import expand_multinomial
from torchrl_ext.fusion.passes.scheduling import schedule
from torchrl_ext.fusion.passes.simplification import simplify
from torchrl_ext.fusion.passes.unrolling import unroll
from torchrl_ext.fusion.passes.upload_hoisting import hoist_uploads
from torchrl_ext.fusion.passes.write_back import write_back
from torchrl_ext.fusion.runtime.device_graph import DeviceGraphProgram
from torchrl_ext.fusion.runtime.program import Program
from torchrl_ext.fusion.state.shared_memory import SharedMemory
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

    Args:
        dump: Is shown each stage.
        slots_in_reach: Gives the slots whose memory the host callbacks could get at.

    Attributes:
        compile: Whether to spend time on generated code and device graphs.
        steps_ahead: How many more steps there will be, as far as is known. Inductor is used
            once that is enough to repay it.
        steps_per_run: How many steps a run has, at least.
        exact: Results have to be bit-equal to Python's on the CPU, so nothing is compiled.
        repeatable: Run each traced step again as the graph, so that how a step rounds does not
            depend on which steps were traced before it.
        calls_simulator: Whether the callbacks run the user's code. That may be handed any of the
            step's tensors at any time, so none is used through a copy.
        notes: Why an accelerator's part of the step is not one compiled graph, without repeats.
    """

    def __init__(self, dump: Dump, slots_in_reach: Callable[[Snapshot], set[int]]) -> None:
        self.compile = self.exact = self.repeatable = self.calls_simulator = False
        self.steps_ahead, self.steps_per_run = 0.0, math.inf
        self._inductor = InductorChoice()
        self.notes: dict[str, None] = {}
        self._dump, self._slots_in_reach = dump, slots_in_reach
        self._tree, self._hoist = Tree(), False
        self._in_reach: set[int] = set()
        self._reach_known_for: Tree | None = None
        self._reach_is_fresh = False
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

    def begin_batch(self) -> None:
        """Since the last one, the user may have handed the simulator more of the step's state."""
        self._reach_is_fresh = False

    def distrust(self, reason: Miscompiled) -> None:
        """Generated code was wrong. C++ gets a second try, with random ops left to torch."""
        if reason.backend == InductorBackend.name:
            self._inductor.give_up(reason)
            return
        self._cpp_options.pop(0)
        if not self._cpp_options:
            self.stop_compiling(str(reason))

    def stop_compiling(self, reason: str) -> None:
        self._cpp_options.clear()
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
        if self.calls_simulator and tree.has_callbacks:
            self._check_reach(tree, snapshot)
        main_thread = threading.current_thread() is threading.main_thread()
        inductor = self._inductor.choose(tree, self.steps_ahead) if self.compile else None
        key = (tree, tree.version, self.compile, len(self._cpp_options), main_thread, inductor)
        if key != self._key:
            self._key, self._program, self._device_graphs = key, None, None
            self.notes = dict.fromkeys(self._inductor.notes)
        try:
            if self._device_graphs is None:
                # Weights that something else may write during a run have to be read at every step.
                shared = any(map(SharedMemory().holds, snapshot.tensors))
                self._hoist = main_thread and not shared and not tree.has_callbacks
                self._dump.begin_program(tree, snapshot)
                self._tree = self._prepare(tree, inductor)
                made = {at: self._build_device_graph(self._tree, at, inductor) for at in tree.roots}
                self._device_graphs = {at: program for at, program in made.items() if program}
            if layout in self._device_graphs:
                return self._device_graphs[layout]
            if self._program is None:
                self._program = self._build_program(snapshot, storing, main_thread, inductor)
            return self._program
        except CompileError as error:
            self._give_up(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if inductor is None:
                raise Unfusable(f"its graph cannot be built ({error!r})") from error
            self._inductor.give_up(f"its graph cannot be built ({error!r:.300})")
        return self.program(tree, layout, snapshot, storing)

    def _check_reach(self, tree: Tree, snapshot: Snapshot) -> None:
        """The new values of a rebound slot stay inside the graph until the end of a run."""
        if tree is self._reach_known_for and (self._reach_is_fresh or not tree.rebound):
            return
        self._in_reach = self._slots_in_reach(snapshot)
        self._reach_known_for, self._reach_is_fresh = tree, True
        if stale := self._in_reach & tree.rebound:
            path = snapshot.slots[min(stale)].path
            raise Unfusable(f"the simulator can reach {path}, which the step replaces")

    def _give_up(self, error: CompileError) -> None:
        global _told_about_compiler
        if error.backend == InductorBackend.name:
            self._inductor.give_up(error)
            return
        self._cpp_options.clear()
        if not _told_about_compiler:
            _told_about_compiler = True
            warnings.warn(
                f"torchrl_ext: {error}. Graphs run uncompiled, which is slower; "
                "install g++ or clang++, or name one in CXX.",
                stacklevel=2,
            )

    def _prepare(self, tree: Tree, inductor: InductorBackend | None) -> Tree:
        """The passes that all programs of a tree share."""
        if self.compiled:
            tree = unroll(tree)
        if tree.accelerators:
            self._dump.tree("decomposition", tree := decompose(tree))
            self._dump.tree("constant-folding", tree := fold_constants(tree, self._hoist))
        if inductor and inductor.device.can_capture_op("exponential_"):
            self._dump.tree("sampling", tree := expand_multinomial(tree, inductor.device.torch))
        return self._clean(tree)

    def _clean(self, tree: Tree) -> Tree:
        self._dump.tree("simplification", tree := simplify(tree, self._hoist))
        self._dump.tree("dead-code", tree := eliminate_dead_code(tree))
        return tree

    def _build_device_graph(
        self, tree: Tree, layout: Layout, inductor: InductorBackend | None
    ) -> DeviceGraphProgram | None:
        devices = tree.accelerators or ({inductor.device.torch} if inductor else set())
        if not self.compile or len(devices) != 1 or tree.has_callbacks:
            return None
        try:
            graph = PredicatedGraph(tree, layout, *devices)
        except NeedsHost as reason:
            # A layout that no step ends in is only that of the first step, and costs nothing.
            if any(getattr(block.end, "layout", None) == layout for block in tree.blocks()):
                self._note(f"it is not one device graph, as {reason}")
            return None
        self._dump.tree("predication", graph.tree)
        step = write_back(self._clean(graph.tree), *devices)
        self._dump.tree("write-back", step.tree)
        return DeviceGraphProgram(
            graph, step, self._lower(step.tree, [inductor], False), self._note
        )

    def _build_program(
        self,
        snapshot: Snapshot,
        storing: torch.device | None,
        main_thread: bool,
        inductor: InductorBackend | None,
    ) -> Program:
        tree, cpp = self._tree, None
        in_place = range(len(snapshot.tensors)) if self.calls_simulator else tree.shared
        if tree.accelerators:
            self._dump.tree("guard-deferral", tree := defer_guards(tree))
            self._dump.tree("upload-hoisting", tree := hoist_uploads(tree))
        if self.compiled and any(map(on_cpu, tree.capacity)):
            # A background thread shares its generators with the main one, so cannot mirror them.
            cpp = CppBackend(self._cpp_options[0] and main_thread, self.steps_per_run)
        plan, on_failure = self._lower(tree, [inductor, cpp]), self._note if self.compile else None
        leave_at, in_reach = self._device_graphs or (), tree.shared | self._in_reach
        return Program(plan, storing, on_failure, leave_at, in_place, in_reach)

    def _lower(
        self, tree: Tree, compilers: Sequence[Backend | None], backups: bool = True
    ) -> MemoryPlan:
        """The passes that every program goes through last."""
        if isinstance(compilers[0], InductorBackend):
            self._dump.tree("random-hoisting", tree := eliminate_dead_code(hoist_random(tree)))
        scheduled = schedule(
            tree,
            [*filter(None, compilers), EAGER],
            hoist=self._hoist,
            backups=backups,
            after_sizes=not self.repeatable,
            capturable=self._capturable,
        )
        self._dump.schedule(scheduled)
        self._dump.memory(plan := plan_memory(scheduled))
        return plan

    def _capturable(self, op: Op) -> bool:
        device = resolve_device(accelerator_of(op) or CPU)
        remedy = device.uncapturable.get(schemas.name_of(op.target))
        if remedy is None:
            return True
        if self.compile:
            self._note(
                f"{op.where} runs {op.target}, which {device} cannot capture, so the graph is cut "
                f"there. {remedy}"
            )
        return False

    def _note(self, text: str) -> None:
        self.notes[text] = None
