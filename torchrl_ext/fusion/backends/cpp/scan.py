"""Python's side of scan.cpp."""

from __future__ import annotations

import ctypes
from functools import partial

from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.state.glance import Scan

_SYMBOLS = (
    *("PyObject_Size", "PyLong_AsLong", "PyList_GetItem", "PyDict_Next", "PyDict_GetItem"),
    *("PySequence_List", "Py_DecRef", "_Py_NoneStruct"),
)
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, *[ctypes.py_object] * 7)


def scan_source() -> str:
    return compiler.read("scan.cpp")


def bind_scan(address: int) -> Scan:
    found = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _SYMBOLS]
    return partial(_SIGNATURE(address), (ctypes.c_void_p * len(found))(*found))
