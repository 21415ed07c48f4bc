"""`torchrl-ext explain`: where a script's time goes, and what to change. It imports no torch.

process.py   runs the script in a Python of its own; `startup/` keeps the time limit quiet there
signals.py   passes Ctrl-C and its like on to the script, once
profiler.py  has py-spy sample the script's stack from outside
source.py    what a frame of such a stack is, by its file and its source code
samples.py   what a whole stack is busy with
plans.py     the last plans of the script's collectors and fused functions
unfused.py   the user's functions that learn or act, and could be fused
shares.py    puts each sample into one row
edits.py     what to change, by what it would gain
report.py    the text
"""

from torchrl_ext.explain.process import run_script
from torchrl_ext.explain.report import report

__all__ = ["report", "run_script"]
