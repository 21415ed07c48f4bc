"""Replays a new trace from the state that its step started in, and compares the two."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from torchrl_ext.devices.compare import agree
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.interpreter import Scratch, bind, bind_guard
from torchrl_ext.fusion.ir.ops import Guard, Op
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
    ops = [node for node in trace.nodes if isinstance(node, Op)]
    scratch = Scratch(ops, recorder.buffers.inputs.__getitem__)
    _replay(trace, recorder, scratch)

    result = trace.result
    written = {view.buffer for op in ops for view in op.writes}
    pairs = [
        (slot.path, view._replace(buffer=source), tensor)
        for i, (slot, view, source, tensor) in enumerate(
            zip(after.slots, result.layout.slots, result.sources, after.tensors, strict=True)
        )
        if i in trace.rebound or source in written
    ]
    for data, views in ((row, result.row), (carry, result.carry)):
        spec, tensors = flatten(data)
        names = (repr(".".join(key)) for key in spec.leaves)
        pairs += zip(names, views, tensors, strict=True)
    for name, view, expected in pairs:
        if not agree(scratch(view), expected, TOLERANCE):
            raise Unfusable(f"a replay of the step gives another value for {name}")


def _replay(trace: Trace, recorder: Recorder, scratch: Scratch) -> None:
    for node in trace.nodes:
        op = node.op if isinstance(node, Guard) else node
        try:
            if op.rng is not None:  # Drawing again would disturb any thread that shares it.
                for view, values in zip(op.outputs, recorder.random_results[op], strict=True):
                    scratch(view).copy_(values)
            elif isinstance(node, Op):
                bind(op, scratch)()
            elif node.kind != "callback" and bind_guard(node, op, scratch)() != node.outcome:
                raise Unfusable(f"a replay of the step takes another branch at {op.where}")
        except Exception as error:
            raise Unfusable(f"{op.target} at {op.where} cannot be replayed: {error}") from error
