"""Ops on bfloat16 compute in float32 and round once, as torch's own do.

The conversions fuse with their neighbours. Matrix products are left to torch, whose oneDNN has
kernels for each CPU's bfloat16 instructions, unless they are too thin to gain from those.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from torchrl_ext.fusion.backends.cpp.call import Call, Rule, require
from torchrl_ext.fusion.backends.cpp.primitives import outermost_first
from torchrl_ext.fusion.ir.ops import View, map_views

# What networks do under autocast. A comparison is not among them: torch rounds its number first.
OPS = {
    *("_to_copy", "clone", "copy", "cat", "stack", "select_backward", "slice_backward"),
    *("add", "sub", "mul", "div", "neg", "sum", "relu", "threshold_backward"),
    *(name + end for name in ("tanh", "sigmoid", "elu", "silu") for end in ("", "_backward")),
}
THIN = 16


def lower(rule: Rule, call: Call) -> None:
    """Apply a rule to float32 copies of an op's bfloat16 views."""
    op = call.op
    thin = call.name in ("mm", "addmm") and min(*call.out.size, call["mat2"].size[0]) <= THIN
    require((thin or call.name in OPS) and call.arguments.get("threshold", 0) == 0)
    require(call.arguments.get("dtype") is None or call.name == "_to_copy")
    reads = {view: _wide(call, view) for view in op.reads if view.dtype is torch.bfloat16}
    for view, wide in reads.items():
        call.map(wide, "rx::widen({0})", view)
    outputs = {view: _wide(call, view) for view in op.outputs if view.dtype is torch.bfloat16}

    def swapped(value: object, views: dict[View, View]) -> Any:
        return map_views(lambda view: views.get(view, view), value, tuple)

    arguments = {name: swapped(value, reads) for name, value in call.arguments.items()}
    results, writes = swapped((op.results, op.writes), outputs)
    wide_op = replace(op, args=tuple(arguments.values()), kwargs={}, results=results, writes=writes)
    rule(replace(call, op=wide_op, arguments=arguments))
    for view, wide in outputs.items():
        call.map(view, "rx::bfloat16({0})", wide)


def _wide(call: Call, view: View) -> View:
    """A float32 temporary whose dimensions lie in the view's order."""
    order = outermost_first(view)
    dense = call.temporary(torch.float32, tuple(view.size[dim] for dim in order))
    stride = tuple(dense.stride[order.index(dim)] for dim in range(len(order)))
    return dense._replace(size=view.size, stride=stride)
