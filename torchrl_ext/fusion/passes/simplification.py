"""Removes work that changes nothing. Every rewrite keeps the results bit for bit.

- Common ops: one that repeats an earlier op takes that op's result.
- Copies and casts that give what they were given, and selects between equal values.
- Constants: flags that are known, such as `zeros.any()` or one that a guard has just read, are
  folded into the ops and guards that use them.

All of it concerns only buffers that nothing writes in place, so that equal names mean equal values.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Buffer, Guard, Op, View, rename
from torchrl_ext.fusion.ir.tree import Block, Tree

aten = torch.ops.aten

# For each, the flag that leaves the other operand as it is. Its opposite decides the result alone.
NEUTRAL = {"logical_and": True, "bitwise_and": True, "logical_or": False, "bitwise_or": False}


def simplify(tree: Tree, hoist: bool = False) -> Tree:
    """`hoist` is as for `schedule`."""
    roots = dict(tree.roots)
    for layout, root in roots.items():
        blocks = list(root.walk())
        if any(block.sized for block in blocks):
            continue  # The ops for sizes that are traced later will use the present names.
        mutable = {view.buffer for block in blocks for op in block.ops for view in op.writes}
        mutable.update(() if hoist else (view.buffer for view in layout.slots))
        roots[layout] = _visit(root, _Facts(mutable))
    return tree.with_roots(roots)


@dataclass
class _Facts:
    """What is known at one point of a step.

    Attributes:
        mutable: The buffers that may change after they are made.
        names: For a buffer whose op was removed, the one that holds the same.
        results: Those of each op so far, by a text that is equal for equal ops.
        flags: The boolean buffers whose elements are all true, or all false.
        scalars: The buffers that hold one element.
    """

    mutable: set[Buffer]
    names: dict[Buffer, Buffer] = field(default_factory=dict)
    results: dict[str, tuple[View | None, ...]] = field(default_factory=dict)
    flags: dict[Buffer, bool] = field(default_factory=dict)
    scalars: set[Buffer] = field(default_factory=set)

    def copy(self) -> _Facts:
        return _Facts(
            self.mutable, {**self.names}, {**self.results}, {**self.flags}, {*self.scalars}
        )

    def flag(self, value: object) -> bool | None:
        known = isinstance(value, View) and value.dtype is torch.bool and value.numel > 0
        return self.flags.get(value.buffer) if known else None  # type: ignore[attr-defined]


def _visit(block: Block, facts: _Facts) -> Block:
    ops: list[Op] = []
    while True:
        ops += filter(None, (_rewrite(op.renamed(facts.names), facts) for op in block.ops))
        flag = rename(block.flag, facts.names)
        following = None if facts.flag(flag) is None else block.branch((), facts.flag(flag))
        if following is None:
            break
        block = following
    if not isinstance(end := block.end, Guard):
        sources = tuple(facts.names.get(buffer, buffer) for buffer in end.sources)
        row, carry = rename((end.row, end.carry), facts.names)
        return replace(block, ops=ops, end=end._replace(row=row, carry=carry, sources=sources))
    branches = list(block.branches)
    for (_, outcome), index in block.edges.items():
        known = facts.copy()
        if flag is not None and flag.buffer in facts.scalars:
            known.flags[flag.buffer] = bool(outcome)
        branches[index] = _visit(block.branches[index], known)
    return replace(
        block, ops=ops, end=replace(end, op=end.op.renamed(facts.names)), branches=branches
    )


def _rewrite(op: Op, facts: _Facts) -> Op | None:
    """The op or a simpler one, or None if its results exist already."""
    if (
        op.rng is not None
        or op.writes
        or not op.outputs
        or schemas.only_allocates(op.target)
        or any(view.buffer.kind != "temp" or view.buffer in facts.mutable for view in op.outputs)
    ):
        return op
    out = op.outputs[0]
    if len(op.results) == 1 and out.numel == 1 and not out.offset:
        facts.scalars.add(out.buffer)
    if (value := _known_flag(op, facts)) is not None and len(op.results) == 1:
        facts.flags[out.buffer] = value
        options = {"dtype": out.dtype, "device": out.buffer.device}
        op = Op(aten.full.default, (out.size, value), options, op.results, where=op.where)
    if any(view.buffer in facts.mutable for view in op.reads):
        return op
    if (source := _passed_through(op, facts)) is not None and _lies_alike(source, out):
        facts.names[out.buffer] = source.buffer
        return None
    forms = [view and (view.buffer.device, *view[1:]) for view in op.results]
    earlier = facts.results.setdefault(
        repr((str(op.target), op.args, op.kwargs, forms)), op.results
    )
    if earlier is op.results:
        return op
    pairs = zip(op.results, earlier, strict=True)
    facts.names.update((mine.buffer, theirs.buffer) for mine, theirs in pairs if mine and theirs)
    return None


def _known_flag(op: Op, facts: _Facts) -> bool | None:
    """The one value of all elements of a boolean result, if that is known."""
    name = schemas.name_of(op.target)
    if op.outputs[0].dtype is not torch.bool:
        return None
    if (value := schemas.fill_value(op)) is not None:
        return bool(value)
    first = facts.flag(op.args[0]) if op.args else None
    if name in ("any", "all", "_is_all_true", "clone"):
        return first
    if name in ("logical_not", "bitwise_not"):
        return None if first is None else not first
    if name in NEUTRAL:
        known = [facts.flag(operand) for operand in op.args]
        deciding = not NEUTRAL[name]
        return deciding if deciding in known else known[0] if known[0] == known[1] else None
    return None


def _passed_through(op: Op, facts: _Facts) -> View | None:
    """The operand whose elements, in order, are those of the op's one result."""
    name, args = schemas.name_of(op.target), op.args
    if name in ("clone", "_to_copy"):
        return args[0]
    if name in ("any", "all") and args[0].dtype is torch.bool:
        return args[0]  # `_lies_alike` holds only if it reduces dimensions of one.
    if name == "where" and len(args) == 3:
        condition = True if args[1] == args[2] else facts.flag(args[0])
        return None if condition is None else args[1 if condition else 2]
    if name == "masked_fill" and facts.flag(args[1]) is False:
        return args[0]
    if name in NEUTRAL and all(isinstance(v, View) and v.dtype is torch.bool for v in args):
        for kept, other in (args, args[::-1]):
            if kept == other or facts.flag(other) is NEUTRAL[name]:
                return kept
    return None


def _lies_alike(source: object, out: View) -> bool:
    """Whether every view of `out`'s buffer would find the same values in that of `source`."""
    return (
        isinstance(source, View)
        and (source.buffer.device, source.dtype) == (out.buffer.device, out.dtype)
        and source.offset == out.offset == 0
        and source.numel == out.numel > 0
        and (source[2:] == out[2:] or (source.contiguous and out.contiguous))
    )
