"""`fuse`: makes a step for `fusion` out of a function as users write it. See docs/fuse.md.

function.py   the public object: chooses between the graph and the plain function
variants.py   a loop for each kind of argument and each state of the objects
step.py       one call as a step: arguments in; results, writes and log calls out
pytree.py     splits containers into their structure and their tensors
numbers.py    Python's numbers, traced as tensors. `operands.py` gives them to torch
stand_ins.py  takes the place of numbers and lists that keep changing
services.py   replay buffers, ranks and loggers, which Python calls
    substitutes.py  library functions in a form that traces
"""

from torchrl_ext.jit.function import FusedFunction, fuse

__all__ = ["FusedFunction", "fuse"]
