"""`fuse`: replays a function as users write it. See docs/fuse.md, and docs/state.md for the rules.

function.py     the public object
module.py       the same for a module, whose place it can take
calls.py        the life of a call: replay it, audit it, or leave it to Python
steady.py       the short way for a call like the last; `pattern.py` matches its arguments
unseen.py       whether that may write over the objects that the last call made
account.py      what calls cost, for the ledger
audit.py        makes the real call, and holds a replay against it
picture.py      all that a call leaves, in a form that can be compared
variants.py     a step for each state that the function's objects come in
step.py         a graph with its arguments and endings
rehearsal.py    runs the function once more, with stand-ins, to trace it
ending.py       what Python does after a replay: results, slots, version counts
arguments.py    the arguments, flat, and the copies that a graph reads
followed.py     numbers that change and lists that grow; `kept.py` has objects that are only kept
arrays.py       NumPy's arrays and scalars, and their stand-in
shared_weights.py parameters that other processes see
timers.py       the clock as a callback
split/          pieces of a function, with Python between them
curriculum.py   numbers that change between a collector's batches
history.py      autograd's graphs at the edges of a call
services.py     replay buffers, ranks and loggers, which Python calls; `methods.py` makes the calls
exchanges.py    whether copies will do for what a callback is given and gives
isolation.py    whether a service shares the function's objects
accumulators.py hooks on the nodes that accumulate gradients
numbers.py      the stand-in for a number; `operands.py` gives it to torch, `texts.py` formats it
substitutes.py  library functions in a form that traces
recurrent.py    TorchRL's recurrent modules in such a form, on `layers.py` and its `loops.py`
pytree.py       splits containers into their structure and their tensors
"""

from torchrl_ext.jit.arguments import Call
from torchrl_ext.jit.calls import Calls
from torchrl_ext.jit.curriculum import Curriculum
from torchrl_ext.jit.function import FusedFunction, fuse
from torchrl_ext.jit.services import leave_to_python
from torchrl_ext.jit.split import SplittingCalls
from torchrl_ext.jit.split.source import source_of
from torchrl_ext.jit.step import Machinery

__all__ = [
    "Call",
    "Calls",
    "Curriculum",
    "FusedFunction",
    "Machinery",
    "SplittingCalls",
    "fuse",
    "leave_to_python",
    "source_of",
]
