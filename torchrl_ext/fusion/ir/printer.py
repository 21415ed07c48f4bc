"""Traces and trees as text, for dumps and tests.

A tensor is shown as `name:dtype[sizes]`, followed by `{strides}+offset` unless it is dense from the
start of its buffer. State has the name of its Python path, such as `env.state`.
"""

from __future__ import annotations

import linecache
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from torchrl_ext.fusion.ir.ops import UNKNOWN_LINE, Constant, Guard, Op, View, on_cpu
from torchrl_ext.fusion.ir.traces import Layout, StepResult, Trace
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.ir.tree_spec import TreeSpec

SHOWN_ELEMENTS = 8  # A larger constant is shown by its hash.
SHOWN_OUTCOMES = 8


class Printer:
    """Its methods return lines.

    Args:
        paths: The Python path of each slot.
    """

    def __init__(self, paths: Sequence[str] = ()) -> None:
        self._paths = paths

    def trace(self, trace: Trace) -> Iterator[str]:
        yield from self.nodes(trace.nodes)
        yield from self.result(trace.layout, trace.result)

    def tree(self, tree: Tree) -> Iterator[str]:
        for number, (layout, root) in enumerate(tree.roots.items(), 1):
            yield f"step from layout {number}:"
            yield from indent(self._block(layout, root))

    def nodes(self, nodes: Iterable[Op | Guard]) -> Iterator[str]:
        """Ops and guards, under the lines of source that ran them."""
        last = UNKNOWN_LINE
        for node in nodes:
            where = (node.op if isinstance(node, Guard) else node).where
            if where != last and where.path:
                yield f"# {where}: {linecache.getline(where.path, where.number).strip()}"
                last = where
            if isinstance(node, Guard):
                yield f"guard {self.call(node.op)} == {self.outcome(node.outcome)}"
            else:
                made = ", ".join(self.view(view) for view in node.results if view is not None)
                yield f"{made} = {self.call(node)}" if made else self.call(node)

    def result(self, layout: Layout, result: StepResult) -> Iterator[str]:
        for word, spec, views in (
            ("store", result.row_spec, result.row),
            ("carry", result.layout.carry, result.carry),
        ):
            for key, view in zip(spec.leaves, views, strict=False):
                yield f"{word} {'.'.join(key)} = {self.view(view)}"
        slots = zip(layout.slots, result.layout.slots, result.sources, strict=True)
        for i, (before, after, source) in enumerate(slots):
            if (now := after._replace(buffer=source)) != before:
                yield f"rebind {self._path(i)} = {self.view(now)}"

    def cases(self, block: Block) -> Iterator[tuple[str, Block]]:
        """Each branch of a block, with the outcomes that lead to it."""
        for branch in block.branches:
            outcomes = [self.outcome(value) for _, value, to in block.cases() if to is branch]
            more = ", ..." if len(outcomes) > SHOWN_OUTCOMES else ""
            yield f"case {', '.join(outcomes[:SHOWN_OUTCOMES])}{more}:", branch

    def call(self, op: Op) -> str:
        named = (f"{k}={self._value(v)}" for k, v in op.kwargs.items() if k != "spec")
        return f"{op.target}({', '.join([*map(self._value, op.args), *named])})"

    def outcome(self, outcome: Hashable) -> str:
        if isinstance(outcome, TreeSpec):
            return f"{{{', '.join('.'.join(key) for key in outcome.leaves)}}}"
        return str(outcome)

    def view(self, view: View) -> str:
        text = f"{self.buffer(view.buffer)}:{str(view.dtype).removeprefix('torch.')}"
        text += str(list(view.size)).replace(" ", "")
        if view.offset or not view.contiguous:
            text += f"{{{','.join(map(str, view.stride))}}}+{view.offset}"
        return text if on_cpu(view.buffer) else f"{text}@{view.buffer.device}"

    def buffer(self, buffer: Any) -> str:
        """The name of a `Buffer`, or of an allocation, which has the same fields."""
        kind, name = buffer.kind, buffer.name
        if kind in ("state", "external"):
            return self._path(name)
        if kind in ("owned", "uploaded"):
            return f"{kind}({self._path(name)})"
        if kind == "carry":
            return f"carry.{'.'.join(name[0])}"
        if isinstance(name, Constant):
            small = name.tensor.numel() <= SHOWN_ELEMENTS
            return f"const({name.tensor.cpu().tolist() if small else repr(name)[:8]})"
        if kind == "rng":
            return "generator"
        if hasattr(name, "kind"):
            return f"{kind}({self.buffer(name)})"
        if isinstance(name, tuple):  # Made by a pass, which has put its own tag first.
            return "".join(map(str, name))
        return f"{'t' if kind == 'temp' else kind}{'.' if isinstance(name, str) else ''}{name}"

    def _block(self, layout: Layout, block: Block) -> Iterator[str]:
        yield from self.nodes(block.ops)
        if isinstance(block.end, StepResult):
            yield from self.result(layout, block.end)
            return
        yield f"switch {self.call(block.end.op)}:  # {block.end.op.where}"
        for label, branch in self.cases(block):
            yield from indent([label, *indent(self._block(layout, branch))])

    def _path(self, slot: int) -> str:
        return self._paths[slot] if slot < len(self._paths) else f"state{slot}"

    def _value(self, value: Any) -> str:
        if isinstance(value, View):
            return self.view(value)
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, torch.Generator):
            return "generator"
        return str(value) if isinstance(value, torch.device) else repr(value)


def indent(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
