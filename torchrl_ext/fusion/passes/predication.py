"""Turns a tree's branches into straight code, so that an accelerator need not ask the host.

To take a branch, the host would have to read a flag and so wait for the accelerator. Instead every
known branch runs, and `where` keeps only the effects of the one that the flag picks.
"""

from __future__ import annotations

import itertools

import torch

from torchrl_ext.fusion.errors import NeedsHost
from torchrl_ext.fusion.ir.ops import Buffer, Guard, View, rename, route
from torchrl_ext.fusion.ir.traces import Layout, StepResult
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.passes.emitter import Emitter

aten = torch.ops.aten

Names = dict[Buffer, Buffer]  # Branches that now run side by side need buffers of their own.


class PredicatedGraph:
    """The steps from one layout as a single block with no guard.

    If a flag has an outcome that no trace has had, the step clears `alive`. From then on steps
    change nothing, so the host can find out at the end of a run and take over from that step.

    Attributes:
        tree: The result.
        alive: A flag on the device, which the caller sets before a run.
        count: The steps that took effect, on the device. The caller zeroes it before a run.
        can_stop: Whether any flag has an outcome that is still unseen. If not, the step uses
            neither `alive` nor `count`.

    Raises:
        NeedsHost: The step does more than branch on flags of one device. Or it draws random numbers
            after a branch, and `spare_draws` is off: a graph would draw those of all branches.
    """

    def __init__(
        self, tree: Tree, layout: Layout, device: torch.device, spare_draws: bool = True
    ) -> None:
        self.alive = View.dense(Buffer("control", "alive", device), torch.bool, ())
        self.count = View.dense(Buffer("control", "count", device), torch.int64, ())
        self._emitter = emitter = Emitter(device, "predicated")
        self._layout = layout
        self._leaves: list[tuple[View, StepResult, Names]] = []
        self._serial = itertools.count()
        root = tree.roots[layout]
        _check(root, layout, device)
        if not spare_draws:
            _check_draws(root)
        self.can_stop = any(len(block.edges) == 1 for block in root.walk())
        kept = {
            view: emitter.emit(aten.clone.default, view, view)
            for view in dict.fromkeys(v for b in root.walk() for op in b.ops for v in op.writes)
            if view.buffer.kind != "temp" and self.can_stop
        }
        if not self.can_stop:
            self._visit(root, emitter.full(self.alive, True), {}, sure=True)
        else:
            self._visit(root, emitter.emit(aten.clone.default, self.alive, self.alive), {}, True)
            alive = self._leaves[0][0]
            for reached, _, _ in self._leaves[1:]:
                alive = emitter.emit(aten.logical_or.default, alive, alive, reached)
            for view, before in kept.items():
                emitter.put(view, emitter.select(alive, view, before))
            emitter.put(self.count, emitter.emit(aten.add.Tensor, self.count, self.count, alive))
            emitter.put(self.alive, alive)
        result = self._merge(tree.rebound)
        self.tree = tree.with_roots({layout: Block(emitter.ops, result)})
        self.tree.capacity = {b: n for b, n in tree.capacity.items() if b.kind != "temp"}

    def _visit(self, block: Block, reached: View, names: Names, sure: bool) -> None:
        """Emit a block and its branches.

        Args:
            block: The block.
            reached: The flag that says whether Python would have got here.
            names: The buffers that have been renamed on the way.
            sure: No other branch runs beside this one, so its writes need no `where`.
        """
        emitter, inherited = self._emitter, set(names.values())
        for op in block.ops:
            for view in filter(None, op.results):
                names[view.buffer] = view.buffer._replace(name=("branch", next(self._serial)))
            op = op.renamed(names)
            shared = [v for v in op.writes if v.buffer.kind != "temp" or v.buffer in inherited]
            before = [] if sure else [(v, emitter.emit(aten.clone.default, v, v)) for v in shared]
            emitter.append(op, reached if self.can_stop or not sure else None)
            for view, old in before:
                emitter.put(view, emitter.select(reached, view, old))
        if not isinstance(block.end, Guard):
            self._leaves.append((reached, block.end, names))
            return
        flag = rename(block.flag, names)
        ways = [(emitter.both(reached, flag, bool(v)), b) for _, v, b in block.cases()]
        for way, child in ways:
            self._visit(child, way, dict(names), sure and len(ways) == 1)

    def _merge(self, rebound: set[int]) -> StepResult:
        """One result, which picks each value from the branch that was taken."""
        layout, (_, first, _) = self._layout, self._leaves[0]

        def pick(fallback: View | None, views: list[View]) -> View:
            groups: dict[View, View] = {}  # Branches often agree.
            for (reached, _, names), view in zip(self._leaves, views, strict=True):
                if (view := rename(view, names)) in groups:
                    reached = self._emitter.emit(
                        aten.logical_or.default, reached, reached, groups[view]
                    )
                groups[view] = reached
            result = fallback if fallback and self.can_stop else next(iter(groups))
            for view, reached in groups.items():
                result = self._emitter.select(reached, view, result)
            return result

        results = [result for _, result, _ in self._leaves]
        row = [pick(None, [e.row[i] for e in results]) for i in range(len(first.row))]
        carry = [
            pick(old, [e.carry[i] for e in results]) for i, old in enumerate(layout.carry.carried)
        ]
        sources = {view.buffer: view.buffer for view in layout.slots}
        for i in rebound:
            if sources[(view := layout.slots[i]).buffer] == view.buffer:
                whole = view.whole(layout.nbytes[i])
                sources[view.buffer] = pick(
                    whole, [whole._replace(buffer=e.sources[i]) for e in results]
                ).buffer
        slots = tuple(sources[view.buffer] for view in layout.slots)
        return StepResult(first.row_spec, tuple(row), tuple(carry), layout, slots)


def _check(root: Block, layout: Layout, device: torch.device) -> None:
    for block in root.walk():
        if isinstance(block.end, Guard) and (
            block.flag is None or block.flag.buffer.device != device
        ):
            raise NeedsHost(f"{block.end.op.where} needs the host at every step")
        if isinstance(block.end, StepResult) and block.end.layout != layout:
            raise NeedsHost("the strides or aliases of the state differ from step to step")
        ends = (*block.end.row, *block.end.carry) if isinstance(block.end, StepResult) else ()
        if any(view.buffer.device != device for view in ends):
            raise NeedsHost("the data lie on several devices")
        for op in block.ops:
            if any(devices - {device} for devices in route(op)):
                raise NeedsHost(f"{op.where} uses a tensor on another device")


def _check_draws(root: Block) -> None:
    for fork in root.walk():
        if isinstance(fork.end, Guard) and len(fork.edges) > 1:
            later = (block for branch in fork.branches for block in branch.walk())
            if any(op.rng is not None for block in later for op in block.ops):
                raise NeedsHost(f"{fork.end.op.where} needs the host at every step")
