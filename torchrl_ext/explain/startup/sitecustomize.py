"""Python runs this before a script that has a time limit. The limit then prints no traceback."""

import os
import sys
from types import TracebackType

_marker = os.environ.pop("TORCHRL_EXT_TIME_IS_UP")  # This file exists from the limit on.


def _hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if not (issubclass(kind, KeyboardInterrupt) and os.path.exists(_marker)):
        sys.__excepthook__(kind, error, traceback)


sys.excepthook = _hook

sys.path.remove(os.path.dirname(__file__))
_, _separator, os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)
if not _separator:
    del os.environ["PYTHONPATH"]

# Give way to the module that this one hides. Python expects the ImportError if there is none.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
