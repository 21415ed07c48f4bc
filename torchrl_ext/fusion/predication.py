"""Takes the host out of a step's decisions, so that it need not wait for the device.

A guard on a device's flag becomes arithmetic. Each known branch runs, and only the effects of the
one that the flag picks are kept. An outcome that no trace has seen clears `alive`.
"""

from __future__ import annotations

import copy
import itertools
from dataclasses import replace
from typing import Any

import torch

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import schemas
from torchrl_ext.fusion.ir import Buffer, Ending, Guard, Layout, Op, View, map_views
from torchrl_ext.fusion.native.primitives import is_host
from torchrl_ext.fusion.schedule import crosses
from torchrl_ext.fusion.tree import Block, Tree

aten = torch.ops.aten

# A device stops for good on a bad index or probability. Where an op runs although Python would
# not have reached it, these arguments are replaced by a harmless value.
_HARMLESS = {"index": 0, "indices": 0, "target": 0}
_HARMLESS_SELF = {"multinomial": 1, "bernoulli": 0, "poisson": 0, "one_hot": 0, "_assert_async": 1}

Names = dict[Buffer, Buffer]


class NeedsHost(Exception):
    """The step cannot run without the host; the message says why."""


class _Writer:
    """Appends ops for one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.ops: list[Op] = []
        self._serial = itertools.count()

    def emit(self, target: Any, like: View, *args: Any, device: Any = None, **kwargs: Any) -> View:
        buffer = Buffer("temp", ("predicated", next(self._serial)), device or self.device)
        result = View.dense(buffer, like.dtype, like.size)
        self.ops.append(Op(target, args, kwargs, results=(result,)))
        return result

    def both(self, left: View | None, flag: View, value: bool) -> View:
        flag = flag._replace(size=(), stride=())
        # Copied even where it need not be negated, as the step may write it later.
        right = self.emit(aten.clone.default if value else aten.logical_not.default, flag, flag)
        return right if left is None else self.emit(aten.logical_and.default, flag, left, right)

    def select(self, flag: View, chosen: View, other: View) -> View:
        return (
            chosen if chosen == other else self.emit(aten.where.self, chosen, flag, chosen, other)
        )

    def put(self, target: View, source: View) -> None:
        self.ops.append(Op(aten.copy_.default, (target, source), writes=(target,)))

    def append(self, op: Op, reached: View | None) -> None:
        """Append an op that means something only where `reached` holds."""
        name = schemas.name_of(op.target).removesuffix("_")
        if reached is not None and not any(is_host(view.buffer) for view in op.outputs):
            args = list(op.args)
            for i, argument in enumerate(
                list(schemas.arguments(op.target, op.args, op.kwargs))[: len(args)]
            ):
                safe = _HARMLESS_SELF.get(name) if argument == "self" else _HARMLESS.get(argument)
                if safe is not None and args[i] not in op.writes:
                    args[i] = self._disarmed(args[i], reached, safe)
            op = replace(op, args=tuple(args))
        if (
            name == "normal"
            and len(op.reads) == 2
            and not op.writes
            and not is_host(op.reads[1].buffer)
        ):
            # torch reads the smallest deviation back, to check it.
            (mean, std), out = op.reads, op.outputs[0]
            self.ops.append(Op(aten.empty.memory_format, (out.size,), results=(out,)))
            self.ops.append(Op(aten.normal_.default, (out,), op.kwargs, writes=(out,), rng=op.rng))
            self.put(out, self.emit(aten.addcmul.default, out, mean, out, std))
        else:
            self.ops.append(op)

    def _disarmed(self, value: Any, reached: View, safe: int) -> Any:
        if not isinstance(value, View):
            return (
                tuple(self._disarmed(v, reached, safe) for v in value)
                if type(value) is tuple
                else value
            )
        if is_host(value.buffer):
            return value
        unreached = self.emit(aten.logical_not.default, reached, reached)
        return self.emit(aten.masked_fill.Scalar, value, value, unreached, safe)


class Straightened:
    """The steps from one layout as a single block with no guard.

    Once `alive` is false, steps change nothing. The caller owns that flag, and `count`, which
    counts the steps that did take effect. `can_stop` says whether any outcome is still unseen.

    Raises:
        NeedsHost: The step does more than branch on flags of one device.
    """

    def __init__(self, tree: Tree, layout: Layout, device: torch.device) -> None:
        self.alive = View.dense(Buffer("control", "alive", device), torch.bool, ())
        self.count = View.dense(Buffer("control", "count", device), torch.int64, ())
        self._writer = writer = _Writer(device)
        self._layout = layout
        self._leaves: list[tuple[View, Ending, Names]] = []
        self._serial = itertools.count()
        root = tree.roots[layout]
        _check(root, layout, device)
        self.can_stop = any(len(block.children) == 1 for block in root.walk())
        kept = {
            view: writer.emit(aten.clone.default, view, view)
            for view in dict.fromkeys(v for b in root.walk() for op in b.ops for v in op.writes)
            if view.buffer.kind != "temp" and self.can_stop
        }
        self._visit(root, self.alive, {}, sure=True)
        alive = self._leaves[0][0]
        for reached, _, _ in self._leaves[1:]:
            alive = writer.emit(aten.logical_or.default, alive, alive, reached)
        for view, before in kept.items():
            writer.put(view, writer.select(alive, view, before))
        ending = self._merge(tree.rebound)
        position = writer.emit(aten.clone.default, self.count, self.count)
        writer.put(self.count, writer.emit(aten.add.Tensor, self.count, self.count, alive))
        writer.put(self.alive, writer.emit(aten.clone.default, alive, alive))
        self.tree = copy.copy(tree)
        self.tree.roots = {layout: Block(writer.ops, ending._replace(row=(*ending.row, position)))}
        self.tree.capacity = {b: n for b, n in tree.capacity.items() if b.kind != "temp"}

    def _visit(self, block: Block, reached: View, names: Names, sure: bool) -> None:
        """`sure` says that no other branch runs beside this one, so its writes can stand."""
        writer, inherited = self._writer, set(names.values())
        for op in block.ops:
            for view in filter(None, op.results):
                names[view.buffer] = view.buffer._replace(name=("branch", next(self._serial)))
            op = _renamed(op, names)
            shared = [v for v in op.writes if v.buffer.kind != "temp" or v.buffer in inherited]
            before = [] if sure else [(v, writer.emit(aten.clone.default, v, v)) for v in shared]
            writer.append(op, reached if self.can_stop or not sure else None)
            for view, old in before:
                writer.put(view, writer.select(reached, view, old))
        if not isinstance(block.end, Guard):
            self._leaves.append((reached, block.end, names))
            return
        flag = _rename(block.flag, names)
        ways = [(writer.both(reached, flag, bool(v)), b) for (_, v), b in block.children.items()]
        for way, child in ways:
            self._visit(child, way, dict(names), sure and len(ways) == 1)

    def _merge(self, rebound: set[int]) -> Ending:
        """One ending, which picks each value from the branch that was taken."""
        layout, (_, first, _) = self._layout, self._leaves[0]

        def pick(fallback: View | None, views: list[View]) -> View:
            groups: dict[View, View] = {}  # Branches often agree.
            for (reached, _, names), view in zip(self._leaves, views, strict=True):
                if (view := _rename(view, names)) in groups:
                    reached = self._writer.emit(
                        aten.logical_or.default, reached, reached, groups[view]
                    )
                groups[view] = reached
            result = fallback or next(iter(groups))
            for view, reached in groups.items():
                result = self._writer.select(reached, view, result)
            return result

        endings = [ending for _, ending, _ in self._leaves]
        row = [pick(None, [e.row[i] for e in endings]) for i in range(len(first.row))]
        carry = [
            pick(old, [e.carry[i] for e in endings]) for i, old in enumerate(layout.carry.carried)
        ]
        sources = {view.buffer: view.buffer for view in layout.slots}
        for i in rebound:
            if sources[(view := layout.slots[i]).buffer] == view.buffer:
                whole = view.whole(layout.nbytes[i])
                sources[view.buffer] = pick(
                    whole, [whole._replace(buffer=e.sources[i]) for e in endings]
                ).buffer
        slots = tuple(sources[view.buffer] for view in layout.slots)
        return Ending(first.row_form, tuple(row), tuple(carry), layout, slots)


def _check(root: Block, layout: Layout, device: torch.device) -> None:
    for block in root.walk():
        if isinstance(block.end, Guard) and (
            block.flag is None or block.flag.buffer.device != device
        ):
            raise NeedsHost(f"{block.end.op.where} needs the host at every step")
        if isinstance(block.end, Ending) and block.end.layout != layout:
            raise NeedsHost("the strides or aliases of the state differ from step to step")
        ends = (*block.end.row, *block.end.carry) if isinstance(block.end, Ending) else ()
        if any(view.buffer.device != device for view in ends):
            raise NeedsHost("the data lie on several devices")
        for op in block.ops:
            if any(view.buffer.device != device for view in op.writes):
                raise NeedsHost(f"{op.where} writes a tensor on another device")


def defer_checks(tree: Tree) -> Tree:
    """A tree in which a device's flags that have always had one value are read with its results."""
    deferred = copy.copy(tree)
    writer = _Writer(CPU.torch)
    deferred.roots = {layout: _defer(root, writer) for layout, root in tree.roots.items()}
    return deferred


def _defer(block: Block, writer: _Writer) -> Block:
    writer.ops, fine, ready = [], None, 0
    while True:
        for op in block.ops:
            writer.append(op, fine)
        flag = block.flag
        if flag is None or is_host(flag.buffer) or len(block.children) > 1:
            break
        if fine is not None and flag.buffer.device != writer.device:
            break
        writer.device = flag.buffer.device
        (((_, value), block),) = block.children.items()
        fine = writer.both(fine, flag, bool(value))
        ready = len(writer.ops)
    ops = writer.ops
    if fine is not None:
        # The flag joins the first download after it, and is checked before the host uses that.
        cut = next((i for i in range(ready, len(ops)) if _reaches_host(ops[i])), len(ops))
        while cut < len(ops) and crosses(ops[cut]):
            cut += 1
        writer.ops, ops = ops[:cut], ops[cut:]
        seen = writer.emit(aten._to_copy.default, fine, fine, device=CPU.torch)
        head = Block(
            writer.ops, Guard("value", Op(aten._local_scalar_dense.default, (seen,)), True)
        )
    rest = Block(ops, block.end, block.children)
    if isinstance(block.end, Guard) and not block.end.sizes:
        rest.children = {edge: _defer(child, writer) for edge, child in block.children.items()}
    if fine is None:
        return rest
    head.children[(), True] = rest
    return head


def _reaches_host(op: Op) -> bool:
    to_host = any(is_host(view.buffer) for view in op.outputs)
    return to_host and not all(is_host(view.buffer) for view in op.reads)


def _rename(value: Any, names: Names) -> Any:
    return map_views(lambda v: v._replace(buffer=names.get(v.buffer, v.buffer)), value, tuple)


def _renamed(op: Op, names: Names) -> Op:
    kwargs = {name: _rename(value, names) for name, value in op.kwargs.items()}
    args, results, writes = (_rename(part, names) for part in (op.args, op.results, op.writes))
    return Op(op.target, args, kwargs, results, writes, op.rng, op.where)
