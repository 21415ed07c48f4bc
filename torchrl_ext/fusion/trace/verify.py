"""Replays a new trace from the state that its step started in, and compares the two."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.devices.compare import Pair, first_difference
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.interpreter import Scratch, bind, bind_guard
from torchrl_ext.fusion.ir.ops import Guard, Op, View
from torchrl_ext.fusion.ir.traces import Trace
from torchrl_ext.fusion.ir.tree_spec import flatten
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.recorder import Recorder

TOLERANCE = 1e-4  # The same kernels run, but some are not deterministic on accelerators.


@torch.no_grad()
def verify(
    trace: Trace, recorder: Recorder, after: Snapshot, row: TensorDictBase, carry: TensorDictBase
) -> None:
    """Raise `Unfusable` unless the replay gives the step's row, carry and state."""
    layout, result, inputs = trace.layout, trace.result, recorder.buffers.inputs
    scratch = _replay(trace, recorder)
    views: list[View] = []
    pairs: list[Pair] = []

    def compare(name: str, view: View, expected: Tensor, old: View | None) -> None:
        before = None
        if old is not None and old.numel and (old.dtype, old.size) == (view.dtype, view.size):
            before = old.over(inputs[old.buffer]).to(expected.device)
        views.append(view)
        pairs.append(Pair(name, scratch(view), expected, before))

    for i, (view, source) in enumerate(zip(result.layout.slots, result.sources, strict=True)):
        if i in trace.rebound or source in recorder.buffers.written:
            view = view._replace(buffer=source)
            compare(after.slots[i].path, view, after.tensors[i], layout.slots[i])
    carried = dict(zip(layout.carry.leaves, layout.carry.carried, strict=True))
    for data, made, olds in ((row, result.row, {}), (carry, result.carry, carried)):
        spec, tensors = flatten(data)
        for key, view, tensor in zip(spec.leaves, made, tensors, strict=True):
            compare(repr(".".join(key)), view, tensor, olds.get(key))

    def rerun() -> list[Tensor]:
        return list(map(_replay(trace, recorder, guarded=False), views))

    if (pair := first_difference(pairs, TOLERANCE, rerun)) is not None:
        raise Unfusable(f"a replay of the step gives another value for {pair.name}")


def _replay(trace: Trace, recorder: Recorder, guarded: bool = True) -> Scratch:
    ops = [node for node in trace.nodes if isinstance(node, Op)]
    result = trace.result
    kept = {*result.sources, *(view.buffer for view in (*result.row, *result.carry))}
    users = [node.op if isinstance(node, Guard) else node for node in trace.nodes]
    scratch = Scratch(users, recorder.buffers.inputs.__getitem__, kept)
    for node in trace.nodes if guarded else ops:
        op = node.op if isinstance(node, Guard) else node
        try:
            if op.rng is not None:  # Drawing again would disturb any thread that shares it.
                for view, values in zip(op.outputs, recorder.random_results[op], strict=True):
                    scratch(view).copy_(values)
            elif isinstance(node, Op):
                bind(op, scratch)()
            elif node.kind != "callback" and bind_guard(node, op, scratch)() != node.outcome:
                raise Unfusable(f"a replay of the step takes another branch at {op.where}")
            scratch.passed(op)
        except Exception as error:
            if not guarded:
                raise
            raise Unfusable(f"{op.target} at {op.where} cannot be replayed: {error}") from error
    return scratch
