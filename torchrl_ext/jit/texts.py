"""A changing number in a text that goes straight to a logger, as in `print(f"{loss:.3f}")`.

A mark takes the place of its digits, and the logger's call fills them in. No code can tell, as the
bytecode shows that nothing else gets the text. Any other text gets the digits, which is a guard.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
import threading
import types
from typing import Any, NamedTuple

from torchrl_ext.fusion import Stack, is_library, stack_of

MARK = "\ue000"  # Of Unicode's private use area. Two of them enclose a number's index in a text.

_LOADS = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
_IDLE = {"KW_NAMES", "NOP", "EXTENDED_ARG"}
_PADDED = re.compile("![rsa]:")
_CALLS = ("CALL", "CALL_KW")
_JOINS = {"BUILD_STRING", "BUILD_TUPLE", "BUILD_LIST", "BUILD_CONST_KEY_MAP"}


class Marked(NamedTuple):
    """A number and its format. `call` has the offsets of the instruction that takes the text."""

    number: Any
    spec: str
    frame: types.FrameType
    call: range
    stack: Stack


class Parts(NamedTuple):
    """A text, cut at its marks."""

    marks: list[int]
    between: tuple[str, ...]
    numbers: list[tuple[Any, str]]


class _Current(threading.local):
    marked: list[Marked] | None = None  # None outside a rehearsal.
    logged: set[int]


current = _Current()


def mark(number: Any, spec: str | None, caller: types.FrameType) -> str | None:
    """The mark for a number that a frame formats, if it may have one. `str()` has no `spec`."""
    frame = user_frame(caller)
    if current.marked is None or frame is None:
        return None
    if frame is not caller and caller.f_code.co_name != "__torch_function__":
        return None  # A library formats it, and may look at the text.
    if (call := _taking_call(frame.f_code, frame.f_lasti, spec is None)) is None:
        return None
    current.marked.append(Marked(number, spec or "", frame, call, stack_of(frame)))
    return f"{MARK}{len(current.marked) - 1}{MARK}"


def split(text: str) -> Parts | None:
    if current.marked is None or MARK not in text:
        return None
    parts = text.split(MARK)
    marks = list(map(int, parts[1::2]))
    return Parts(marks, tuple(parts[::2]), [current.marked[i][:2] for i in marks])


def note_logged(marks: set[int], frame: types.FrameType | None) -> None:
    """A logger has got these marks. That counts if it is the call that they were made for."""
    frame = user_frame(frame)
    for i in marks:
        assert current.marked is not None
        if current.marked[i].frame is frame and frame.f_lasti in current.marked[i].call:
            current.logged.add(i)


def unlogged() -> list[Stack]:
    """Where the texts were made that have gone to no logger."""
    return [each.stack for i, each in enumerate(current.marked or ()) if i not in current.logged]


def user_frame(frame: types.FrameType | None) -> types.FrameType | None:
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=1024)
def _taking_call(code: types.CodeType, offset: int, converts: bool) -> range | None:
    """If this instruction formats, and only a call takes the text: where that call is."""
    first, *rest = (each for each in dis.get_instructions(code) if each.offset >= offset)
    if first.offset != offset or not (first.opname.startswith("FORMAT_") or first.opname in _CALLS):
        return None
    pads = "format" in first.argrepr or any(_PADDED.search(str(each)) for each in code.co_consts)
    if converts and pads:  # As in `{x!r:>9}`, which would pad the mark.
        return None
    above, start = 0, offset  # How many values lie on the stack above the text.
    for each, following in itertools.pairwise(rest):
        name = each.opname
        if each.opcode in dis.hasjrel or name in ("COPY", "SWAP") or name.startswith("STORE_"):
            return None
        if name in _IDLE:
            continue
        is_free = above > 0 or name.startswith(_LOADS)
        above += dis.stack_effect(each.opcode, each.arg)
        if name == "PRECALL":  # Python 3.11 makes a call in two instructions.
            start = each.offset
        elif is_free and above > 0:
            start = following.offset
        elif name in _JOINS or (name == "BINARY_OP" and each.argrepr == "+"):
            above, start = 0, following.offset
        else:
            return range(start, following.offset) if name in _CALLS else None
    return None
