"""Watches a plain call, to weigh it and to find the lines behind a refusal that names none."""

from __future__ import annotations

import dis
import re
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchrl_ext.fusion import (
    TOO_LARGE,
    Code,
    Site,
    Stack,
    Unfusable,
    call_watched,
    is_library,
    stack_of,
)

CALLS_PER_OP = 10  # With more, Python does something else than lead to torch.

_OURS = ("torchrl_ext.fusion.", "torchrl_ext.jit.", "importlib.")
_NAMES = re.compile(r"\w+")
_ITEMS = re.compile(r"\[[^\]]*\]")


class Survey:
    """One call.

    Args:
        refusal: One that is `about` something, whose uses are to be found.

    Attributes:
        codes: Those that have run, with their globals.
    """

    def __init__(self, refusal: Unfusable | None = None) -> None:
        self.codes: dict[tuple[types.CodeType, str], Code] = {}
        self._ops = self._calls = 0
        self._about = None if refusal is None else refusal.about
        self._entries: dict[tuple[types.CodeType, str], Stack] = {}
        self._holders: list[Stack] = []
        self._backward_passes: Counter[Stack] = Counter()

    @property
    def runs_backward(self) -> bool:
        return bool(self._backward_passes)

    def weight(self, operators: int) -> int:
        """About what a graph could save, given the operators, which no profile function sees."""
        ops = self._ops + operators
        return ops + min(self._calls, CALLS_PER_OP * ops)

    def run(self, function: Callable[[], Any]) -> Any:
        return call_watched(function, self._on_event)

    def uses(self) -> list[Stack]:
        """Of a path: where its last attribute is mentioned. Of types: the variables with such.

        Of a size: the backward passes that were run more than once.
        """
        if self._about is TOO_LARGE:
            return [stack for stack, count in self._backward_passes.items() if count > 1]
        if not isinstance(self._about, str):
            return self._holders
        for name in reversed(_NAMES.findall(_ITEMS.sub("", self._about))):
            own: list[Stack] = []
            others: list[Stack] = []
            for (code, module), stack in self._entries.items():
                found = others if is_library(module) else own
                found += _mentions(stack, code, module, name)
            if own or others:
                return own or others
        return []

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        module = str(frame.f_globals.get("__name__"))
        if event == "c_call":
            is_torchs = isinstance(getattr(argument, "__self__", None), torch.Tensor)
            is_torchs |= argument.__module__ in ("torch", "torch._C._nn")
            self._ops += is_torchs and not argument.__name__.startswith("is_")
            if argument.__name__ == "run_backward":
                self._backward_passes[stack_of(frame)] += 1
        elif event == "call":
            self._calls += 1
            if (key := (frame.f_code, module)) not in self.codes and not module.startswith(_OURS):
                self.codes[key] = frame.f_code, frame.f_globals
                self._entries[key] = stack_of(frame.f_back) if type(self._about) is str else ()
        elif event == "return" and type(self._about) is tuple and not is_library(module):
            if _holds(argument, self._about):
                self._holders.append(stack_of(frame))
            for name, value in frame.f_locals.items():
                if name.isidentifier() and _holds(value, self._about):
                    self._holders += _mentions(stack_of(frame.f_back), frame.f_code, module, name)


def _mentions(stack: Stack, code: types.CodeType, module: str, name: str) -> Iterator[Stack]:
    if name in (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars):
        for each in dis.get_instructions(code):
            names = each.argval if type(each.argval) is tuple else (each.argval,)
            if each.opname != "LOAD_CONST" and name in [n for n in names if type(n) is str]:
                yield (*stack, Site(code, each.offset, module))


def _holds(value: Any, kinds: tuple[type, ...], depth: int = 2) -> bool:
    if type(value) in kinds:
        return True
    if type(value) not in (list, tuple, dict) or not depth:
        return False
    items = value.values() if type(value) is dict else value
    return any(_holds(item, kinds, depth - 1) for item in items)
