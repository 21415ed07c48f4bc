"""Reads an accelerator's flags together with its results, so that the host waits only once.

Checks such as "the probabilities are valid" are guards that have always had the same outcome, and
reading each one would stall the accelerator. Here such flags are combined on the device, the ops
after them run regardless, and the combined flag travels with the step's next download.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from torchrl_ext.devices import CPU
from torchrl_ext.fusion.ir.ops import Guard, Op, is_transfer, on_cpu
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.passes.emitter import Emitter

aten = torch.ops.aten


def defer_guards(tree: Tree) -> Tree:
    emitter = Emitter(CPU.torch, "deferred")
    return tree.with_roots({layout: _defer(root, emitter) for layout, root in tree.roots.items()})


def _defer(block: Block, emitter: Emitter) -> Block:
    # `passed` says on the device whether all flags so far are as expected. `ready` ops compute it.
    emitter.ops, passed, ready = [], None, 0
    while True:
        for op in block.ops:
            emitter.append(op, passed)
        flag = block.flag
        if flag is None or on_cpu(flag.buffer) or len(block.edges) > 1:
            break
        if passed is not None and flag.buffer.device != emitter.device:
            break
        emitter.device = flag.buffer.device
        ((_, value, block),) = block.cases()
        passed = emitter.both(passed, flag, bool(value))
        ready = len(emitter.ops)
    ops, cut = emitter.ops, 0
    if passed is not None:
        # The flag joins the first download after it, and is checked before the host uses that.
        cut = next((i for i in range(ready, len(ops)) if _reaches_host(ops[i])), len(ops))
        while cut < len(ops) and is_transfer(ops[cut]):
            cut += 1
        emitter.ops = ops[:cut]
        seen = emitter.emit(aten._to_copy.default, passed, passed, device=CPU.torch)
        guard = Guard("value", Op(aten._local_scalar_dense.default, (seen,)), True)
        head = Block(emitter.ops, guard, edges={((), True): 0})
    rest = replace(block, ops=ops[cut:])
    if isinstance(block.end, Guard) and not block.end.sizes:
        rest.branches = [_defer(branch, emitter) for branch in block.branches]
    if passed is None:
        return rest
    head.branches.append(rest)
    return head


def _reaches_host(op: Op) -> bool:
    to_host = any(on_cpu(view.buffer) for view in op.outputs)
    return to_host and not all(on_cpu(view.buffer) for view in op.reads)
