"""What things cost, estimated from counts, in microseconds of an ordinary core.

No clock is read, so that runs reproduce. `benchmarks/fuse_auto.py` shows how well they decide.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from torchrl_ext.fusion.ir.ops import on_cpu
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.passes.instructions import Run, Schedule, Store
from torchrl_ext.fusion.trace.work import Work

# A plain step.
CALL, OP, VIEW, LAUNCH = 0.22, 1.1, 0.4, 6.0
HOT_CALLS, COLD_CALL = 100, 0.08  # Each further call costs that much more, in misses of the cache.
TRACKED_OP = 3.5  # More for an op that autograd records.
BYTES, FLOPS = 16_000, 150_000  # That a kernel handles in a microsecond.

# A replayed step.
EAGER_OP, COMPILED_OP, CAPTURED_OP, CALLBACK = 2.5, 0.03, 0.5, 20.0
COMPILED_BYTES = 3 * BYTES  # Generated code keeps most temporaries in the cache.

# Around a replay.
RUN = 100.0  # To start and end one.
STEADY_RUN = 9.0  # The same for a call like the one before.
STEADY_LAUNCHES = 10 * LAUNCH  # More on an accelerator, for the copies around its graph.
VALUE = 1.3  # To flatten one argument or entry of one.
TENSOR = 0.6  # To copy one in or out, besides its bytes.
GLANCE, WALK = 0.03, 7.0  # For each object: to see that it is untouched, and to describe it.

# Setting up.
FIRST_TRACE = 250_000.0  # Imports, caches and a full garbage collection.
WATCHED_CALL = 15.0
TRACED_CALL = 80.0  # With the ops that usually go with it, at the least.
TRACED_OP, BUILT_OP, JITTERED_OP = 350.0, 200.0, 300.0
BUILD = 40_000.0  # Besides its ops: to link a program, and check its kernels at their first use.
TRACED_RUNS = 4  # So often do a trace and its checks run the step's kernels.
AUDITED_TENSOR = 100.0
AUDITED_BYTES = 25  # Of the state that a function writes, so many are checked in a microsecond.
COMPILER, KERNEL = 250_000.0, 8_000.0  # To start the compiler, and for each kernel.


def _calls(count: int) -> float:
    return CALL * count + COLD_CALL * max(0, count - HOT_CALLS)


def kernels(work: Work) -> float:
    """The time inside torch's kernels."""
    return work.nbytes / BYTES + work.flops / FLOPS


def plain(work: Work) -> float:
    python = _calls(work.calls) + LAUNCH * work.launches
    ops = OP * work.ops + VIEW * work.views + TRACKED_OP * work.tracked + work.nbytes / BYTES
    share = 1 - min(1, work.unrolled / max(1, work.ops + work.views))
    return python + share * ops + work.flops / FLOPS


def plain_from_calls(calls: int) -> float:
    """For a step whose ops have not been seen. Most have one for each few calls."""
    return _calls(calls) + OP * (1 + calls / 4)


def replay(work: Work, compiled: bool, eager_ops: float = 0) -> float:
    """Of one step. `eager_ops` are those that generated code leaves to torch."""
    if not compiled:
        return EAGER_OP * work.ops + LAUNCH * work.launches + kernels(work)
    native = COMPILED_OP * work.ops + work.nbytes / COMPILED_BYTES + work.flops / FLOPS
    return native + EAGER_OP * eager_ops + CAPTURED_OP * work.launches


def trace(work: Work) -> float:
    return WATCHED_CALL * work.calls + TRACED_OP * work.ops + TRACED_RUNS * kernels(work)


def compiling(new_kinds: Collection[Hashable]) -> float:
    """As with an empty cache. What that holds must not decide how a run rounds."""
    return COMPILER + KERNEL * len(new_kinds) if new_kinds else 0.0


def building(tree: Tree) -> float:
    return BUILD + BUILT_OP * sum(len(block.ops) for block in tree.blocks())


def least_overhead(scheduled: Schedule) -> tuple[int, int]:
    """The ops that a step leaves to torch on the CPU, and the bytes that it copies, at least."""

    def least(block: Block) -> tuple[int, int]:
        body = scheduled.bodies[block]
        runs = [each for each in body if isinstance(each, Run) and not each.accelerator]
        eager = sum(len(run.kernels) for run in runs if not run.backend.generates_code)
        moves = [op.writes[0] for run in runs for op in run.ops if op.writes]
        views = [view for view in moves if view.buffer.kind == "next"]
        # A row is stored, and then written to memory that the process has not touched yet.
        views += [view for each in body if isinstance(each, Store) for view in each.row] * 3
        nbytes = sum(view.numel * view.dtype.itemsize for view in views if on_cpu(view.buffer))
        later = min(map(least, block.branches), default=(0, 0))
        return eager + later[0], nbytes + later[1]

    eager, nbytes = min(map(least, scheduled.tree.roots.values()))
    backups = [
        sum(each.nbytes for each in begin.backups if on_cpu(each.original))
        for begin in scheduled.begins.values()
    ]
    return eager, nbytes + min(backups)
