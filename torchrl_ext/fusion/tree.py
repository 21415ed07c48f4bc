"""Traces merged into trees that branch at guards.

A replay only ever follows a path that Python has really taken with the same outcome at every
guard. Paths that differ only in sizes, as `state[mask] = torch.rand(n, 4)` does for each `n`,
share their blocks, and keep a table of the ops that differ.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrl_ext.fusion.ir import Buffer, Ending, Guard, Layout, Op, Trace, Unfusable, View

MAX_PATHS = 32
MAX_SIZES = 4096

Sizes = tuple[Hashable, ...]  # The outcomes of the size guards met so far in a step.


@dataclass(eq=False)
class Block:
    """Ops that run in a row, up to a guard or the end of the step."""

    ops: list[Op]
    end: Guard | Ending
    children: dict[tuple[Sizes, Hashable], Block] = field(default_factory=dict)
    variants: dict[Op, dict[Sizes, Op]] = field(default_factory=dict)
    sized: bool = False  # Whether a size guard comes before it.

    @property
    def steps(self) -> list[Op]:
        return [*self.ops, self.end.op] if isinstance(self.end, Guard) else self.ops

    @property
    def branches(self) -> list[Block]:
        return list(dict.fromkeys(self.children.values()))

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
        if [op.wiring for op in self.steps] != [op.wiring for op in other.steps]:
            return False
        if isinstance(self.end, Guard) and isinstance(other.end, Guard):
            return self.end.kind == other.end.kind
        return self.end == other.end


class Tree:
    """Every trace of a step, by the layout that it starts from.

    Attributes:
        version: Changes whenever a program built from the tree is out of date.
        capacity: The bytes that each buffer needs.
    """

    def __init__(self) -> None:
        self.roots: dict[Layout, Block] = {}
        self.rebound: set[int] = set()
        self.generators: dict[Buffer, torch.Generator] = {}
        self.capacity: dict[Buffer, int] = {}
        self.row_form: Any = None
        self.calls_hosts = False
        self.traces = 0
        self.version = 0

    def blocks(self) -> list[Block]:
        return [block for root in self.roots.values() for block in root.walk()]

    def add(self, trace: Trace) -> bool:
        """Merge a trace, and say whether it held anything new."""
        first, *rest = pieces = list(_cut(trace))
        known = trace.layout in self.roots
        block = self.roots.setdefault(trace.layout, first)
        sizes: Sizes = ()
        self.version += not known
        _compare(block, first, sizes)
        for previous, piece in zip(pieces, rest, strict=False):
            guard = previous.end
            assert isinstance(guard, Guard)
            self.calls_hosts |= guard.kind == "host"
            edge = (sizes, guard.outcome)
            sizes = (*sizes, guard.outcome) if guard.sizes else sizes
            if edge not in block.children:
                known = False
                block.children[edge] = self._place(block, guard, piece, sizes)
            block = block.children[edge]
            _compare(block, piece, sizes)
        self.traces += 1
        self.version += not trace.rebound <= self.rebound
        self.rebound |= trace.rebound
        self.generators.update(trace.generators)
        self.row_form = trace.ending.row_form
        for piece in pieces:
            self._reserve(piece)
        self._check_size()
        return not known

    def _place(self, parent: Block, guard: Guard, piece: Block, sizes: Sizes) -> Block:
        """The block for a new edge: a sibling that differs only in sizes, or the piece itself."""
        for (_, outcome), sibling in parent.children.items() if sizes else ():
            if (guard.sizes or outcome == guard.outcome) and sibling.resembles(piece):
                for old, new in zip(sibling.steps, piece.steps, strict=True):
                    if old.text != new.text:
                        self.version += old not in sibling.variants
                        sibling.variants.setdefault(old, {})[sizes] = new
                return sibling
        self.version += 1
        piece.sized = bool(sizes)
        return piece

    def _reserve(self, block: Block) -> None:
        for op in block.steps:
            for view in (*op.reads, *op.outputs):
                have = self.capacity.get(view.buffer)
                if view.buffer.kind != "const" and (have is None or view.extent > have):
                    self.capacity[view.buffer] = max(view.extent, 2 * (have or 0))
                    self.version += 1

    def _check_size(self) -> None:
        blocks = self.blocks()
        paths = sum(isinstance(block.end, Ending) for block in blocks)
        widest = max(blocks, key=lambda block: len(block.branches))
        if paths > MAX_PATHS or max(len(block.children) for block in blocks) > MAX_SIZES:
            if len(self.roots) > MAX_PATHS // 2 or not isinstance(widest.end, Guard):
                raise Unfusable("the shapes of the state keep changing from step to step")
            raise Unfusable(
                f"{widest.end.op.where} reads a tensor's value, and too many outcomes follow"
            )


def _cut(trace: Trace) -> Iterator[Block]:
    ops: list[Op] = []
    for node in trace.nodes:
        if isinstance(node, Op):
            ops.append(node)
        else:
            yield Block(ops, node)
            ops = []
    yield Block(ops, trace.ending)


def _compare(block: Block, piece: Block, sizes: Sizes) -> None:
    """The same outcomes must have led to the same ops. If not, something else steers the step."""
    if block is piece:
        return
    pairs = zip(block.steps, piece.steps, strict=False)
    odd = next((new for old, new in pairs if block.variant(old, sizes).text != new.text), None)
    if odd is not None or not block.resembles(piece):
        where = odd.where if odd is not None and odd.where else "the step"
        raise Unfusable(f"{where} depends on state that lies outside Python and torch")
