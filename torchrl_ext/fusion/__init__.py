"""Records a step over TensorDicts once, and replays it as compiled code. See docs/fusion.md.

This is a small compiler, and its folders are its stages:

    state/     finds the Python objects and tensors that a step can reach, and notices changes
    trace/     records the aten ops of one real step, and checks the record
    ir/        what traces are made of, and the tree that they are merged into
    passes/    rewrite a tree, then schedule it and plan its memory
    backends/  turn ops into kernels: torch's own, or generated ones
    runtime/   runs the kernels, step after step

`loop.py` decides when to trace and when to replay, and `builder.py` takes a tree through the later
stages. `costs.py` weighs that against Python, and `safety_net.py` checks it against Python. Other
packages import from this file alone.
"""

from torchrl_ext.fusion.builder import describe_compiler
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.tree_spec import Key, TreeSpec, flatten, unflatten
from torchrl_ext.fusion.loop import TRACES_BEFORE_TRUST, FusedLoop
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.state.kinds import is_library
from torchrl_ext.fusion.state.saving import SavedState
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.callbacks import HostCallback, Shortcut, UnguardedCall
from torchrl_ext.fusion.trace.watch import Step, locate

__all__ = [
    "TRACES_BEFORE_TRUST",
    "FusedLoop",
    "HostCallback",
    "Key",
    "OutputBuffer",
    "SavedState",
    "Shortcut",
    "Snapshot",
    "Step",
    "TreeSpec",
    "Unfusable",
    "UnguardedCall",
    "describe_compiler",
    "flatten",
    "is_library",
    "locate",
    "unflatten",
]
