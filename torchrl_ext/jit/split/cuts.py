"""From a stack to the expressions that Python has to run."""

from __future__ import annotations

import ast
import enum
import os
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import Module

from torchrl_ext.fusion import Site, Stack, is_library
from torchrl_ext.jit.split.liveness import COMPREHENSIONS, LOOPS
from torchrl_ext.jit.split.source import Source, called_name, instruction_span, source_of, span_of

# A trace takes these as they are, with so many arguments, if `callback` gives them.
NATIVE = {"float": 1, "isnan": 1, "isinf": 1, "isfinite": 1, "min": 2, "max": 2}
UNDER_CONTEXT = torch.no_grad()(lambda: None).__code__  # What `@torch.no_grad()` wraps around.
_GO_BETWEENS = (Module._wrapped_call_impl.__code__, Module._call_impl.__code__, UNDER_CONTEXT)
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Way(enum.Enum):
    """How Python gets to run an operation."""

    BETWEEN = "between two graphs"
    CALLBACK = "from inside a graph"
    ONLY_BETWEEN = "between two graphs, as a callback will not do"


class Place(NamedTuple):
    source: Source
    node: ast.AST

    def __str__(self) -> str:
        return f"{os.path.basename(self.source.file.path)}:{vars(self.node)['lineno']}"

    def parent(self) -> Place | None:
        """The expression or the statement around it, unless it is a statement itself."""
        if isinstance(self.node, ast.stmt):
            return None
        around = (each for each in _around(self) if isinstance(each.node, ast.expr | ast.stmt))
        return next(around, None)

    def holds(self, frame: types.FrameType) -> bool:
        """Whether a frame is in its lines."""
        (first, _), (last, _) = span_of(self.node)
        return frame.f_code.co_filename == self.source.file.path and first <= frame.f_lineno <= last


@dataclass(eq=False)
class Cut:
    """An operation that no graph can hold. It is the last of `places`, and the calls lead there."""

    places: tuple[Place, ...]
    reason: str
    way: Way = Way.BETWEEN

    def __post_init__(self) -> None:
        node = self.places[-1].node
        if not isinstance(node, ast.Call | ast.BinOp | ast.Compare | ast.Subscript | ast.With):
            self.way = Way.ONLY_BETWEEN
        elif is_native(node) and self.way is Way.BETWEEN:
            self.way = Way.CALLBACK

    def is_reached_by(self, frame: types.FrameType | None, depth: int) -> bool:
        """Whether the calls that have led to a frame are those that lead to one of its places."""
        calls = list(self.places[:depth])
        while frame is not None and calls:
            if calls[-1].holds(frame):
                calls.pop()
            frame = frame.f_back
        return not calls

    def __str__(self) -> str:
        where, what = str(self.places[-1]), self.reason.partition(". ")[0]
        return what if what.startswith(f"{where} ") else f"{where}: {what}"


def is_native(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or node.keywords:
        return False
    owner = getattr(node.func, "value", None)
    is_ours = isinstance(node.func, ast.Name) or getattr(owner, "id", None) == "math"
    is_starred = any(isinstance(each, ast.Starred) for each in node.args)
    return is_ours and NATIVE.get(str(called_name(node))) == len(node.args) and not is_starred


def places_of(stack: Stack) -> tuple[Place, ...]:
    """As far into the stack as each frame's source can be rewritten."""
    places: list[Place] = []
    for site in stack:
        if site.code in _GO_BETWEENS:
            continue
        is_inline = site.code.co_name in _INLINE and bool(places)
        source = places[-1].source if is_inline else _source_at(site)
        span = instruction_span(site.code, site.offset)
        node = source.node_at(span) if source and span else None
        if source is None or node is None:
            break
        parent = source.file.parents[node]
        node = parent if getattr(parent, "func", None) is node else node  # A method is as its call.
        if not is_inline and places and not isinstance(places[-1].node, ast.Call):
            break  # Such as a property or a `with`, whose code cannot be exchanged.
        places[len(places) - is_inline :] = [Place(source, node)]
    return tuple(places)


def use_of(places: tuple[Place, ...]) -> tuple[Place, ...]:
    """From where a name is mentioned to what is done with it, as in `self.log.append(x)`."""
    place = places[-1]
    while (parent := place.parent()) is not None and not isinstance(place.node, ast.Call):
        field = "func" if isinstance(parent.node, ast.Call) else "value"
        is_chain = isinstance(parent.node, ast.Attribute | ast.Subscript | ast.Call)
        is_variable = isinstance(place.node, ast.Name)
        if not (is_variable or (is_chain and getattr(parent.node, field) is place.node)):
            break
        place = parent
    return (*places[:-1], place)


def loop_around(places: tuple[Place, ...]) -> tuple[Place, ...]:
    """The innermost one, if there is any."""
    for depth in reversed(range(len(places))):
        for place in _around(places[depth]):
            if isinstance(place.node, (*LOOPS, *COMPREHENSIONS)):
                return (*places[:depth], place)
    return ()


def _around(place: Place) -> Iterator[Place]:
    for node in place.source.file.around(place.node):
        if node is place.source.node:
            return
        yield Place(place.source, node)


def _source_at(site: Site) -> Source | None:
    return None if is_library(site.module) else source_of(site.code)
