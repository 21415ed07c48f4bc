"""Cuts a function that no graph can hold into pieces that graphs can. See docs/split.md.

calls.py      the calls of a function that is split once it is refused
splitter.py   learns where to cut, and gives each function its split form
piece.py      one run of statements, as a fused function of its variables
survey.py     watches a plain call, to weigh it and to find the lines behind a refusal
cuts.py       from a stack to the expressions that Python has to run
source.py     the syntax tree of a function, and code compiled from a rewritten one
ordering.py   takes a statement apart, so that only one operation is left to Python
rewrite.py    makes the pieces, and the function that calls them
liveness.py   which variables go into a piece, and which come out
callbacks.py  an operation that Python makes in the middle of a graph
"""

from torchrl_ext.jit.split.calls import SplittingCalls

__all__ = ["SplittingCalls"]
