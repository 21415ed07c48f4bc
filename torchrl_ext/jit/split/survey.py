"""Watches a plain call, to weigh it and to find the lines behind a refusal that names none."""

from __future__ import annotations

import dis
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchrl_ext.fusion import Site, Stack, Unfusable, call_watched, stack_of
from torchrl_ext.jit.split.cuts import may_split

_NAMES = re.compile(r"\w+")
_ITEMS = re.compile(r"\[[^\]]*\]")


class Survey:
    """One call.

    Args:
        refusal: One that is `about` something, whose uses are to be found.

    Attributes:
        weight: How many functions of torch and its libraries the call has run.
        runs_backward: Whether a backward pass was among them.
    """

    def __init__(self, refusal: Unfusable | None = None) -> None:
        self.weight, self.runs_backward = 0, False
        self._about = None if refusal is None else refusal.about
        self._entries: dict[tuple[types.CodeType, str], Stack] = {}
        self._holders: list[Stack] = []

    def run(self, function: Callable[[], Any]) -> Any:
        return call_watched(function, self._on_event)

    def uses(self) -> list[Stack]:
        """Of a path: where its last attribute is mentioned. Of types: the variables with such."""
        if not isinstance(self._about, str):
            return self._holders
        for name in reversed(_NAMES.findall(_ITEMS.sub("", self._about))):
            own: list[Stack] = []
            others: list[Stack] = []
            for (code, module), stack in self._entries.items():
                found = own if may_split(module) else others
                found += _mentions(stack, code, module, name)
            if own or others:
                return own or others
        return []

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        module = str(frame.f_globals.get("__name__"))
        if event == "c_call":
            is_torchs = isinstance(getattr(argument, "__self__", None), torch.Tensor)
            self.weight += is_torchs or str(argument.__module__).startswith("torch")
            self.runs_backward |= argument.__name__ == "run_backward"
        elif event == "call":
            self.weight += module.startswith(("torch.", "torchrl.", "tensordict."))
            if type(self._about) is str and (frame.f_code, module) not in self._entries:
                self._entries[frame.f_code, module] = stack_of(frame.f_back)
        elif event == "return" and type(self._about) is tuple and may_split(module):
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
