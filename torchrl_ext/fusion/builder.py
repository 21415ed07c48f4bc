"""Takes a tree through the passes and a back end, to a program that can run."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import torch

from torchrl_ext.devices import CPU, resolve_device
from torchrl_ext.errors import SlowPathWarning
from torchrl_ext.fusion import costs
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
from torchrl_ext.fusion.ledger import Ledger
from torchrl_ext.fusion.options import Options, SetUp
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
from torchrl_ext.fusion.trace.work import Work

EAGER = EagerBackend()

_told_about_compiler = False


def describe_compiler() -> str:
    """Which C++ compiler and cache are in use, or why there is none."""
    try:
        return f"{compiler.find_compiler().command[0]}, cache in {compiler.cache_directory()}"
    except CompileError as error:
        return f"{error}, so graphs on the CPU run uncompiled"


def load_native(sources: Iterable[str]) -> dict[str, int]:
    """Compile C++ from outside a traced graph. Gives the address of each source's function NAME."""
    return compiler.load(sources)


class Builder:
    """Keeps the programs of a tree up to date.

    A layout whose steps lie wholly on one accelerator gets a `DeviceGraphProgram`. All other
    layouts share one `Program`.

    Args:
        dump: Is shown each stage.
        options: How to build.
        ledger: Says when to compile, and is charged for what is built.
        slots_in_reach: Gives the slots whose memory the host callbacks could get at.
        spare_draws: Whether a device graph may draw random numbers for a branch that is not taken.

    Attributes:
        work: That of the cheapest step which has been seen.
        notes: Why an accelerator's part of the step is not one compiled graph, without repeats.
    """

    def __init__(
        self,
        dump: Dump,
        options: Options,
        ledger: Ledger,
        slots_in_reach: Callable[[Snapshot], set[int]],
        spare_draws: bool = True,
    ) -> None:
        self.options, self._ledger, self._spare_draws = options, ledger, spare_draws
        self.work: Work | None = None
        self._compiles = options.compiles and options.set_up is SetUp.AT_ONCE
        self._is_decided = options.set_up is SetUp.AT_ONCE or not options.compiles
        self._kinds: set[Hashable] = set()
        self._steps_per_run, self._has_compiled = math.inf, False
        self._eager_ops = self._copied_bytes = 0
        self._inductor = InductorChoice()
        self.notes: dict[str, None] = {}
        self._dump, self._slots_in_reach = dump, slots_in_reach
        self._tree, self._hoist = Tree(), False
        self._in_reach: set[int] = set()
        self._reach_known_for: Tree | None = None
        self._reach_is_fresh = False
        self._cpp_options = [True, False]  # The values of its `random` that are left to try.
        self._key: tuple[Hashable, ...] | None = None
        self._program: Program | None = None
        self._device_graphs: dict[Layout, DeviceGraphProgram] | None = None

    @property
    def compiled(self) -> bool:
        return self._compiles and bool(self._cpp_options)

    @property
    def plain_cost(self) -> float:
        """Of one step in Python, without its callbacks."""
        return costs.plain(self.work or Work())

    @property
    def step_cost(self) -> float:
        """Of one replayed step, likewise."""
        replay = costs.replay(self.work or Work(), self.compiled, self._eager_ops)
        return replay + self._copied_bytes / costs.BYTES

    def saw(self, work: Work) -> None:
        """Take in the work of a step. A run whose length is known decides by the first one."""
        self._kinds |= work.kinds
        if self.work is None or costs.plain(work) < self.plain_cost:
            self.work = work
        if not self._is_decided and self._ledger.must_weigh:
            self._compiles, self._is_decided = self._ledger.compiles(work), True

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
        """From now on there is no generated code and no device graph."""
        self._cpp_options.clear()
        self._compiles, self._is_decided = False, True
        warnings.warn(f"torchrl_ext: {reason}; it runs uncompiled.", SlowPathWarning, stacklevel=2)

    def program(
        self,
        tree: Tree,
        layout: Layout,
        snapshot: Snapshot,
        storing: torch.device | None,
        steps: float = math.inf,
    ) -> Program | DeviceGraphProgram:
        """The program for steps from this layout. It is built if the tree has changed.

        Args:
            tree: The traces.
            layout: One of the tree's roots.
            snapshot: The present state.
            storing: The device of the output buffers.
            steps: How many a run has.
        """
        if self.options.calls_simulator and tree.has_callbacks:
            self._check_reach(tree, snapshot)
        self._steps_per_run = steps
        self._decide(tree)
        main_thread = threading.current_thread() is threading.main_thread()
        inductor = None
        if self._compiles:
            inductor = self._inductor.choose(tree, self._ledger.run_length)
        key = (tree, tree.version, self._compiles, len(self._cpp_options), main_thread, inductor)
        if key != self._key:
            self._key, self._program, self._device_graphs = key, None, None
            self.notes = dict.fromkeys(self._inductor.notes)
            self._charge(tree)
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
        return self.program(tree, layout, snapshot, storing, steps)

    def _decide(self, tree: Tree) -> None:
        """Start compiling once it pays. A function stops again while it cannot afford new code."""
        if self._is_decided or self.work is None:
            return
        is_new = self._key is None or self._key[:2] != (tree, tree.version)
        if not self._compiles or (is_new and self.options.set_up is SetUp.IF_AFFORDABLE):
            self._compiles = self._ledger.compiles(replace(self.work, kinds=self._kinds))

    def _charge(self, tree: Tree) -> None:
        """The first program of a loop has been asked for, or weighed, so the ledger owes none."""
        is_first = not self._has_compiled and self.options.set_up is not SetUp.IF_AFFORDABLE
        if self.compiled:
            self._ledger.compiled(self._kinds, is_first)
            self._has_compiled = True
        self._ledger.built(costs.building(tree))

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
                SlowPathWarning,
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
        if not self._compiles or len(devices) != 1 or tree.has_callbacks:
            return None
        (device,) = devices
        try:
            graph = PredicatedGraph(tree, layout, device, self._spare_draws)
        except NeedsHost as reason:
            # A layout that no step ends in is only that of the first step, and costs nothing.
            if any(getattr(block.end, "layout", None) == layout for block in tree.blocks()):
                self._note(f"it is not one device graph, as {reason}")
            return None
        self._dump.tree("predication", graph.tree)
        step = write_back(self._clean(graph.tree), device)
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
        in_place = range(len(snapshot.tensors)) if self.options.calls_simulator else tree.shared
        if tree.accelerators:
            self._dump.tree("guard-deferral", tree := defer_guards(tree))
            self._dump.tree("upload-hoisting", tree := hoist_uploads(tree))
        if self.compiled and any(map(on_cpu, tree.capacity)):
            # A background thread shares its generators with the main one, so cannot mirror them.
            cpp = CppBackend(self._cpp_options[0] and main_thread, self._steps_per_run)
        plan = self._lower(tree, [inductor, cpp])
        on_failure = self._note if self._compiles else None
        self._eager_ops, self._copied_bytes = costs.least_overhead(plan.schedule)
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
            after_sizes=not self.options.repeatable,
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
        if self._compiles:
            self._note(
                f"{op.where} runs {op.target}, which {device} cannot capture, so the graph is cut "
                f"there. {remedy}"
            )
        return False

    def _note(self, text: str) -> None:
        self.notes[text] = None
