"""Traces merged into trees that branch at guards.

A replay only ever follows a path that Python has really taken with the same outcome at every
guard. Paths that differ only in sizes, as `state[mask] = torch.rand(n, 4)` does for each `n`,
share their blocks, and keep a table of the ops that differ.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.ops import UNKNOWN_LINE, Buffer, Guard, Op, View, on_cpu
from torchrl_ext.fusion.ir.traces import Layout, StepResult, Trace
from torchrl_ext.fusion.ir.tree_spec import TreeSpec

MAX_PATHS = 32
MAX_SIZES = 4096

Sizes = tuple[Hashable, ...]  # The outcomes of the size guards met so far in a step.


@dataclass(eq=False)
class Block:
    """Ops that run in a row, up to a guard or the end of the step.

    A new size adds to `edges` and `variants` without a new program being built. So a pass that
    copies a block has to share those two dicts with the original, as `dataclasses.replace` does.

    Attributes:
        branches: The blocks that can follow the guard.
        edges: For the sizes so far and an outcome of the guard, the index of the next block.
        variants: For an op that differs with the sizes so far, its form for each.
        sized: Whether a size guard comes before this block.
    """

    ops: list[Op]
    end: Guard | StepResult
    branches: list[Block] = field(default_factory=list)
    edges: dict[tuple[Sizes, Hashable], int] = field(default_factory=dict)
    variants: dict[Op, dict[Sizes, Op]] = field(default_factory=dict)
    sized: bool = False

    @property
    def all_ops(self) -> list[Op]:
        """The ops, and that of the guard."""
        return [*self.ops, self.end.op] if isinstance(self.end, Guard) else self.ops

    def branch(self, sizes: Sizes, outcome: Hashable) -> Block | None:
        """The block that follows an outcome of the guard, or None if no trace has had it."""
        index = self.edges.get((sizes, outcome))
        return None if index is None else self.branches[index]

    def cases(self) -> list[tuple[Sizes, Hashable, Block]]:
        """Each known outcome, with the sizes before it and the block after it."""
        return [(*edge, self.branches[index]) for edge, index in self.edges.items()]

    @property
    def flag(self) -> View | None:
        """The one boolean that decides where to go from here, if that is all there is to it."""
        if isinstance(self.end, Guard) and self.end.kind == "value" and not self.sized:
            op = self.end.op
            if op.target is torch.ops.aten._local_scalar_dense.default:
                return op.reads[0] if op.reads[0].dtype is torch.bool else None
        return None

    def variant(self, op: Op, sizes: Sizes) -> Op:
        return self.variants.get(op, {}).get(sizes, op)

    def walk(self) -> Iterator[Block]:
        pending = [self]
        while pending:
            yield (block := pending.pop())
            pending += block.branches

    def resembles(self, other: Block) -> bool:
        """Whether the two differ in nothing but sizes and numbers."""
        if [op.wiring for op in self.all_ops] != [op.wiring for op in other.all_ops]:
            return False
        if isinstance(self.end, Guard) and isinstance(other.end, Guard):
            return self.end.kind == other.end.kind
        return self.end == other.end


class Tree:
    """Every trace of a step, by the layout that it starts from.

    Attributes:
        roots: The first block for each layout.
        rebound: The slots that some trace gives another tensor.
        shared: The slots whose memory a host callback has used.
        traces: How many have been merged.
        version: Changes whenever a program built from the tree is out of date.
        capacity: The bytes that each buffer needs.
        last_fork: The guard at which the last trace has left the known paths, if it has.
    """

    def __init__(self) -> None:
        self.roots: dict[Layout, Block] = {}
        self.rebound: set[int] = set()
        self.shared: set[int] = set()
        self.generators: dict[Buffer, torch.Generator] = {}
        self.capacity: dict[Buffer, int] = {}
        self.row_spec: Any = None
        self.has_callbacks = False
        self.last_fork: Guard | None = None
        self.traces = 0
        self.version = 0
        self._accelerators: tuple[int, set[torch.device]] = 0, set()
        self._alike: tuple[int, dict[Layout, Layout | None]] = 0, {}

    @property
    def accelerators(self) -> set[torch.device]:
        if self._accelerators[0] != len(self.capacity):
            found = {buffer.device for buffer in self.capacity if not on_cpu(buffer)}
            self._accelerators = len(self.capacity), found
        return self._accelerators[1]

    def blocks(self) -> list[Block]:
        return [block for root in self.roots.values() for block in root.walk()]

    def needed(self, layout: Layout) -> set[Buffer]:
        """The buffers that steps from this layout may read or hand on. Old gradients seldom are."""
        needed: set[Buffer] = set()
        for block in self.roots[layout].walk() if layout in self.roots else ():
            needed.update(buffer for op in block.all_ops for buffer in op.buffers)
            if isinstance(end := block.end, StepResult):
                needed.update(end.sources, (view.buffer for view in (*end.row, *end.carry)))
        return needed

    def root_like(self, layout: Layout) -> Layout | None:
        """A root that differs from a layout only in tensors which its steps replace unread."""
        if self._alike[0] != self.version:
            self._alike = self.version, {}
        found = self._alike[1]
        if layout not in found:
            alike = (root for root in self.roots if root.agrees_with(layout, self.needed(root)))
            found[layout] = next(alike, None)
        return found[layout]

    def with_roots(self, roots: dict[Layout, Block]) -> Tree:
        """A tree of the same step with other blocks, such as a pass returns."""
        tree = copy.copy(self)
        tree.roots = roots
        return tree

    def map_ops(self, rewrite: Callable[[Op], list[Op]]) -> Tree:
        """A tree with each op replaced by some others. Ops that vary with sizes stay."""

        def visit(block: Block) -> Block:
            parts = ([op] if op in block.variants else rewrite(op) for op in block.ops)
            ops = [op for part in parts for op in part]
            return replace(block, ops=ops, branches=list(map(visit, block.branches)))

        return self.with_roots({layout: visit(root) for layout, root in self.roots.items()})

    def add(self, trace: Trace) -> bool:
        """Merge a trace, and say whether it held anything new."""
        first, *rest = pieces = list(_cut(trace))
        known = trace.layout in self.roots
        block = self.roots.setdefault(trace.layout, first)
        sizes: Sizes = ()
        self.version += not known
        self.last_fork = None
        _compare(block, first, sizes)
        for previous, piece in zip(pieces, rest, strict=False):
            guard = previous.end
            assert isinstance(guard, Guard)
            self.has_callbacks |= guard.kind == "callback"
            edge = (sizes, guard.outcome)
            sizes = (*sizes, guard.outcome) if guard.sizes else sizes
            if edge not in block.edges:
                self.last_fork = guard if known else self.last_fork
                known = False
                block.edges[edge] = self._attach(block, guard, piece, sizes)
            block = block.branches[block.edges[edge]]
            _compare(block, piece, sizes)
        self.traces += 1
        self.version += not (trace.rebound <= self.rebound and trace.shared <= self.shared)
        self.rebound |= trace.rebound
        self.shared |= trace.shared
        self.generators.update(trace.generators)
        self.row_spec = trace.result.row_spec
        for piece in pieces:
            self._reserve(piece)
        self._check_size()
        return not known

    def add_other_ending(self, trace: Trace, carry: TreeSpec) -> None:
        """Add a merged trace again, with its last flag flipped. That only shapes the carry."""
        *nodes, last = trace.nodes
        if isinstance(last, Guard):
            result = trace.result._replace(layout=replace(trace.result.layout, carry=carry))
            nodes.append(replace(last, outcome=not last.outcome))
            before = self.traces, self.last_fork
            self.add(replace(trace, nodes=nodes, result=result))
            self.traces, self.last_fork = before

    def _attach(self, parent: Block, guard: Guard, piece: Block, sizes: Sizes) -> int:
        """The branch for a new edge: a sibling that differs only in sizes, or the piece itself."""
        for (_, outcome), index in parent.edges.items() if sizes else ():
            sibling = parent.branches[index]
            if (guard.sizes or outcome == guard.outcome) and sibling.resembles(piece):
                for old, new in zip(sibling.all_ops, piece.all_ops, strict=True):
                    if old.text != new.text:
                        self.version += old not in sibling.variants
                        sibling.variants.setdefault(old, {})[sizes] = new
                return index
        self.version += 1
        piece.sized = bool(sizes)
        parent.branches.append(piece)
        return len(parent.branches) - 1

    def _reserve(self, block: Block) -> None:
        for op in block.all_ops:
            for view in (*op.reads, *op.outputs):
                have = self.capacity.get(view.buffer)
                if view.buffer.kind != "const" and (have is None or view.extent > have):
                    self.capacity[view.buffer] = max(view.extent, 2 * (have or 0))
                    self.version += 1

    def _check_size(self) -> None:
        blocks = self.blocks()
        paths = sum(isinstance(block.end, StepResult) for block in blocks)
        widest = max(blocks, key=lambda block: len(block.branches))
        if paths > MAX_PATHS or max(len(block.edges) for block in blocks) > MAX_SIZES:
            if len(self.roots) > MAX_PATHS // 2 or not isinstance(widest.end, Guard):
                raise Unfusable("the shapes of the state keep changing from step to step")
            raise Unfusable(
                f"{widest.end.op.where} reads a tensor's value, and too many outcomes follow"
            )


def _cut(trace: Trace) -> Iterator[Block]:
    """The trace as blocks, cut at its guards."""
    ops: list[Op] = []
    for node in trace.nodes:
        if isinstance(node, Op):
            ops.append(node)
        else:
            yield Block(ops, node)
            ops = []
    yield Block(ops, trace.result)


def _compare(block: Block, piece: Block, sizes: Sizes) -> None:
    """The same outcomes must have led to the same ops. If not, something else steers the step."""
    if block is piece:
        return
    pairs = zip(block.all_ops, piece.all_ops, strict=False)
    odd = next((new for old, new in pairs if block.variant(old, sizes).text != new.text), None)
    if odd is not None or not block.resembles(piece):
        where = UNKNOWN_LINE if odd is None else odd.where
        raise Unfusable(f"{where} depends on state that lies outside Python and torch")
