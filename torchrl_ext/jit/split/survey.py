"""Watches a plain call, to weigh it and to find the lines behind a refusal that names none."""

from __future__ import annotations

import dis
import itertools
import re
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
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
        calls: Of Python's functions.
        codes: Those that have run, with their globals.
    """

    def __init__(self, refusal: Unfusable | None = None) -> None:
        self.codes: dict[tuple[types.CodeType, str], Code] = {}
        self._ops = self.calls = 0
        about = None if refusal is None else refusal.about
        self._about = [about] if isinstance(about, str) else about
        self._entries: dict[tuple[types.CodeType, str], Stack] = {}
        self._holders: list[Stack] = []
        self._backward_passes: Counter[Stack] = Counter()

    @property
    def runs_backward(self) -> bool:
        return bool(self._backward_passes)

    def weight(self, operators: int) -> int:
        """About what a graph could save, given the operators, which no profile function sees."""
        ops = self._ops + operators
        return ops + min(self.calls, CALLS_PER_OP * ops)

    def run(self, function: Callable[[], Any]) -> Any:
        return call_watched(function, self._on_event)

    def uses(self) -> list[Stack]:
        """Of a path: where its last attribute is mentioned. Of types: the variables with such.

        Of a size: the backward passes that were run more than once.
        """
        if self._about is TOO_LARGE:
            return [stack for stack, count in self._backward_passes.items() if count > 1]
        if not isinstance(self._about, list):
            return self._holders
        return [stack for path in self._about for stack in self._uses_of(path)]

    def _uses_of(self, path: str) -> list[Stack]:
        """Other objects may have attributes of the same name, so only the likeliest count."""
        if path == "numpy.random":
            return list(self._draws_from_numpy())
        names = ["", *_NAMES.findall(_ITEMS.sub("", path))]
        for owner, name in reversed(list(itertools.pairwise(names))):
            found: dict[int, list[Stack]] = defaultdict(list)
            for (code, module), stack in self._entries.items():
                for previous, each in _mentions(code, name):
                    rank = 3 if is_library(module) else _rank(previous, each, owner)
                    found[rank].append((*stack, Site(code, each.offset, module)))
            if found:
                return found[min(found)]
        return []

    def _draws_from_numpy(self) -> Iterator[Stack]:
        """As `np.random.f()`, or by a global that was imported from there."""
        for (code, module), stack in self._entries.items():
            scope = self.codes[code, module][1]
            if is_library(module):
                continue
            for each in dis.get_instructions(code):
                is_attribute = each.opname == "LOAD_ATTR" and each.argval == "random"
                is_global = each.opname == "LOAD_GLOBAL" and _is_of_numpy_random(
                    scope.get(each.argval)
                )
                if is_attribute or is_global:
                    yield (*stack, Site(code, each.offset, module))

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        module = str(frame.f_globals.get("__name__"))
        if event == "c_call":
            is_torchs = isinstance(getattr(argument, "__self__", None), torch.Tensor)
            is_torchs |= argument.__module__ in ("torch", "torch._C._nn")
            self._ops += is_torchs and not argument.__name__.startswith("is_")
            if argument.__name__ == "run_backward":
                self._backward_passes[stack_of(frame)] += 1
        elif event == "call":
            self.calls += 1
            if (key := (frame.f_code, module)) not in self.codes and not module.startswith(_OURS):
                self.codes[key] = frame.f_code, frame.f_globals
                self._entries[key] = stack_of(frame.f_back) if type(self._about) is list else ()
        elif event == "return" and type(self._about) is tuple and not is_library(module):
            if _holds(argument, self._about):
                self._holders.append(stack_of(frame))
            for name, value in frame.f_locals.items():
                if name.isidentifier() and _holds(value, self._about):
                    outer, code = stack_of(frame.f_back), frame.f_code
                    offsets = (each.offset for _, each in _mentions(code, name))
                    self._holders += [(*outer, Site(code, at, module)) for at in offsets]


def _is_of_numpy_random(value: object) -> bool:
    return value is np.random or (
        callable(value) and id(value) in map(id, vars(np.random).values())
    )


def _mentions(code: types.CodeType, name: str) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Each instruction with that name, after the one before it."""
    if name in (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars):
        for previous, each in itertools.pairwise(dis.get_instructions(code)):
            if each.opname != "LOAD_CONST" and name in _names_in(each):
                yield previous, each


def _rank(previous: dis.Instruction, mention: dis.Instruction, owner: str) -> int:
    if "ATTR" in mention.opname or "METHOD" in mention.opname:
        return 1 if {"self", owner}.isdisjoint(_names_in(previous)) else 0
    return 2 if owner and "FAST" in mention.opname else 0


def _names_in(instruction: dis.Instruction) -> list[str]:
    value = instruction.argval
    return [each for each in (value if type(value) is tuple else (value,)) if type(each) is str]


def _holds(value: Any, kinds: tuple[type, ...], depth: int = 2) -> bool:
    if type(value) in kinds:
        return True
    if type(value) not in (list, tuple, dict) or not depth:
        return False
    items = value.values() if type(value) is dict else value
    return any(_holds(item, kinds, depth - 1) for item in items)
