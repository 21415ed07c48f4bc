"""Records a step over TensorDicts once, and replays it as compiled code. See docs/fusion.md.

This is a small compiler, and its folders are its stages:

    state/     finds the Python objects and tensors that a step can reach, and notices changes
    trace/     records the aten ops of one real step, and checks the record
    ir/        what traces are made of, and the tree that they are merged into
    passes/    rewrite a tree, then schedule it and plan its memory
    backends/  turn ops into kernels: torch's own, or generated ones
    runtime/   runs the kernels, step after step

`loop.py` decides when to trace and when to replay, `calls.py` adapts it to a function, and
`builder.py` takes a tree through the later stages. `costs.py` weighs that against Python, and
`safety_net.py` checks it against Python. Other packages import from this file alone.
"""

from torchrl_ext.fusion.builder import describe_compiler
from torchrl_ext.fusion.calls import Aliased, CallLoop, StateChanged
from torchrl_ext.fusion.errors import Retry, Unfusable
from torchrl_ext.fusion.ir.traces import storage_id
from torchrl_ext.fusion.ir.tree_spec import Key, TreeSpec, flatten, is_plain, unflatten
from torchrl_ext.fusion.loop import TRACES_BEFORE_TRUST, FusedLoop
from torchrl_ext.fusion.plan import Plan
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.state.kinds import is_library, quiet_subclass
from torchrl_ext.fusion.state.refs import ConstantRef, Ref, TupleItemRef
from torchrl_ext.fusion.state.saving import SavedState
from torchrl_ext.fusion.state.settings import torch_settings
from torchrl_ext.fusion.state.settings_ref import SettingsRef
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.walk import PARTS
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall, Shortcut, UnguardedCall
from torchrl_ext.fusion.trace.host_kernels import HostKernel, calling_kernels, is_kernel
from torchrl_ext.fusion.trace.watch import Step, locate

__all__ = [
    "PARTS",
    "TRACES_BEFORE_TRUST",
    "Aliased",
    "CallLoop",
    "ConstantRef",
    "FusedLoop",
    "HostCallback",
    "HostKernel",
    "Key",
    "OutputBuffer",
    "Plan",
    "RecordedCall",
    "Ref",
    "Retry",
    "SavedState",
    "SettingsRef",
    "Shortcut",
    "Snapshot",
    "StateChanged",
    "Step",
    "TreeSpec",
    "TupleItemRef",
    "Unfusable",
    "UnguardedCall",
    "calling_kernels",
    "describe_compiler",
    "flatten",
    "is_kernel",
    "is_library",
    "is_plain",
    "locate",
    "quiet_subclass",
    "storage_id",
    "torch_settings",
    "unflatten",
]
