"""Records a step over TensorDicts once, and replays it as compiled code. See docs/fusion.md.

This is a small compiler, and its folders are its stages:

    state/     finds the Python objects and tensors that a step can reach, and notices changes
    trace/     records the aten ops of one real step, and checks the record
    ir/        what traces are made of, and the tree that they are merged into
    passes/    rewrite a tree, then schedule it and plan its memory
    backends/  turn ops into kernels: torch's own, or generated ones
    runtime/   runs the kernels, step after step

`loop.py` decides when to trace and when to replay, `calls.py` holds the traces of a function, and
`builder.py` takes a tree through the later stages. `ledger.py` weighs that against Python, in the
estimates of `costs.py`, and `safety_net.py` checks a loop against Python. Other packages import
from this file alone.
"""

from torchrl_ext.fusion import costs
from torchrl_ext.fusion.builder import describe_compiler, load_native
from torchrl_ext.fusion.calls import CallGraph
from torchrl_ext.fusion.errors import (
    TOO_LARGE,
    CompileError,
    OverBudget,
    Retry,
    Site,
    Stack,
    Unfusable,
)
from torchrl_ext.fusion.ir.interpreter import as_bytes
from torchrl_ext.fusion.ir.ops import Guard
from torchrl_ext.fusion.ir.schemas import OWN_OPS, tensors_in
from torchrl_ext.fusion.ir.traces import Layout, Trace, storage_id
from torchrl_ext.fusion.ir.tree_spec import Key, TreeSpec, flatten, is_plain, unflatten
from torchrl_ext.fusion.ledger import MIN_STEPS, Ledger
from torchrl_ext.fusion.loop import TOO_SHORT, FusedLoop
from torchrl_ext.fusion.options import Options, SetUp
from torchrl_ext.fusion.plan import Plan
from torchrl_ext.fusion.reporting import PLAN_LOG, report_plan
from torchrl_ext.fusion.runtime.checking import STRIKES
from torchrl_ext.fusion.runtime.interrupts import HeldSignals
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.runtime.single import SingleSteps
from torchrl_ext.fusion.state.kinds import (
    instance_layout,
    is_code,
    is_installed,
    is_leaf,
    is_library,
    is_library_class,
    namespace,
    quiet_subclass,
)
from torchrl_ext.fusion.state.moment import (
    Changes,
    Moment,
    distinct,
    set_versions,
    untracked,
    version_of,
)
from torchrl_ext.fusion.state.pins import Code
from torchrl_ext.fusion.state.reach import Reach, extent_of, overlaps
from torchrl_ext.fusion.state.refs import AttributeRef, ConstantRef, ItemRef, TupleItemRef, WeakRef
from torchrl_ext.fusion.state.renewal import replaced_holders
from torchrl_ext.fusion.state.saving import SavedState
from torchrl_ext.fusion.state.settings import torch_settings, visible_code
from torchrl_ext.fusion.state.settings_ref import SettingsRef
from torchrl_ext.fusion.state.shared_memory import SharedMemory
from torchrl_ext.fusion.state.skips import KEPT, MAX_INT, Kept, is_number
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.tensor_marks import tensor_guard
from torchrl_ext.fusion.state.threads import Threads, busy_generators
from torchrl_ext.fusion.state.walk import PARTS
from torchrl_ext.fusion.trace.callbacks import (
    HostCallback,
    NativeCall,
    RecordedCall,
    Shortcut,
    UnguardedCall,
)
from torchrl_ext.fusion.trace.host_kernels import (
    HostKernel,
    calling_kernels,
    in_fused_step,
    is_kernel,
)
from torchrl_ext.fusion.trace.recorder import Recorder
from torchrl_ext.fusion.trace.watch import Step, call_watched, locate, stack_of, stack_of_error
from torchrl_ext.fusion.trace.witness import Witness
from torchrl_ext.fusion.trace.work import Meter, Work
