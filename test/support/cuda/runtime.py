"""Python's side of native/runtime.cpp: what it has counted, and its switches."""

import ctypes
import os
from collections.abc import Mapping
from contextlib import contextmanager

DEVICES = 2
COUNTED = (
    *("launches", "synchronisations", "uploads", "downloads"),
    *("streams", "captures", "replays", "collectives"),
)


class Books(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in COUNTED),
        ("has_context", ctypes.c_long * DEVICES),
        ("used_bytes", ctypes.c_long * DEVICES),
        ("total_bytes", ctypes.c_long * DEVICES),
    )


_library = ctypes.PyDLL(os.path.join(os.environ["CUDA_STAND_IN"], "libcuda.so.1"))
books = Books.in_dll(_library, "stand_in_books")
# For this thread: whether kernels may be launched, as the caller sees to their values.
# It returns the setting from before.
give_values = _library.stand_in_give_values
is_capturing, captures = _library.stand_in_is_capturing, _library.stand_in_captures
give_values.restype = is_capturing.restype = captures.restype = ctypes.c_bool
captures.argtypes = [ctypes.c_void_p]


class Counts(Mapping):
    """What has been counted since this was made or cleared."""

    def __init__(self):
        self.clear()

    def clear(self):
        self._start = {name: getattr(books, name) for name in COUNTED}

    def __getitem__(self, name):
        return getattr(books, name) - self._start[name]

    def __iter__(self):
        return iter(COUNTED)

    def __len__(self):
        return len(COUNTED)


@contextmanager
def free_memory(device, nbytes):
    """Inside the block, the driver has only so much more to give."""
    total, books.total_bytes[device] = books.total_bytes[device], books.used_bytes[device] + nbytes
    try:
        yield
    finally:
        books.total_bytes[device] = total
