"""Learns where a function has to be cut, and gives each function that it calls its split form."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from torch.nn import Module

from torchrl_ext.fusion import TOO_LARGE, Ledger, Unfusable, is_library
from torchrl_ext.jit.arguments import Call
from torchrl_ext.jit.split import callbacks
from torchrl_ext.jit.split.cuts import (
    UNDER_CONTEXT,
    Cut,
    Place,
    Way,
    loop_around,
    places_of,
    use_of,
)
from torchrl_ext.jit.split.piece import Piece
from torchrl_ext.jit.split.rewrite import HOOKS, PIECES, UNBOUND, PieceCode, Rewriter, Unbound
from torchrl_ext.jit.split.source import source_of
from torchrl_ext.jit.split.survey import Survey
from torchrl_ext.jit.step import Machinery

MAX_CUTS, MAX_PIECES = 256, 512
MAX_CLOSURES = 4  # Of one function's code. A further one is likely to be made anew for each call.

_Rewritten = tuple[types.CodeType, list[PieceCode]]


class Splitter(Machinery):
    """That of one fused function. The rewritten code calls its public methods.

    Attributes:
        cuts: By their number.
        pieces: All that were made. Those of an earlier `version` may be in use no more.
        version: Changes with the cuts.
        is_surveyed: Whether a whole call has been made since.
    """

    callback, member = staticmethod(callbacks.callback), staticmethod(callbacks.member)
    operate = staticmethod(callbacks.operate)

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.version, self.is_surveyed = ledger, 0, False
        self.cuts: dict[int, Cut] = {}
        self.pieces: dict[Hashable, Piece] = {}
        self._codes: dict[tuple[types.CodeType, bool], _Rewritten | None] = {}
        self._functions: dict[tuple[types.FunctionType, bool], types.FunctionType] = {}
        self._closures: dict[types.CodeType, dict[Hashable, object]] = {}
        self._cells = {HOOKS: types.CellType(self), UNBOUND: types.CellType(Unbound.VALUE)}
        self._last_passed = -1
        self._severing: list[int] | None = None  # The cuts passed since a piece was left open.

    def split(self, callee: Any) -> Any:
        """What Python calls in the place of this."""
        return self._rewritten(callee, True)

    def with_callbacks(self, callee: Any) -> Any:
        """What a piece calls in the place of this."""
        return self._rewritten(callee, False)

    def passed(self, number: int, depth: int) -> None:
        """Python has come to one of the places of a cut."""
        self._last_passed = number
        if self._severing is not None and self.cuts[number].is_reached_by(sys._getframe(1), depth):
            self._severing.append(number)

    def call(self, call: Call) -> Any:
        version, self._severing = self.version, None
        result = self.split(call.function)(*call.args, **call.kwargs)
        self.is_surveyed = version == self.version
        return result

    def can_split(self, callee: Any) -> bool:
        return self.split(callee) is not callee

    def in_use(self) -> list[Piece]:
        latest = max((each.version for each in self.pieces.values()), default=0)
        return [each for each in self.pieces.values() if each.version == latest]

    def surveyed(self, piece: Piece, survey: Survey) -> None:
        """The cuts between a forward pass and its backward pass become callbacks."""
        if survey.runs_backward and self._severing is not None:
            passed = self._severing or [self._last_passed]
            cuts = [cut for number, cut in self.cuts.items() if number in passed]
            if all(cut.way is not Way.ONLY_BETWEEN for cut in cuts):
                for cut in cuts:
                    self._set_way(cut, Way.CALLBACK)
            self._severing = None
        if piece.is_open and self._severing is None:
            self._severing = []

    def refused(self, refusal: Unfusable, survey: Survey | None = None) -> None:
        """Cut where the refusal says, and at the uses that a survey has found."""
        found = [(places_of(stack), reason) for stack, reason in refusal.obstacles]
        around = loop_around if refusal.about is TOO_LARGE else use_of
        used = filter(None, map(places_of, survey.uses() if survey else ()))
        guesses = list(map(around, used))
        new = [places for places in guesses if not self._cuts_at(places)]
        found += [(places, refusal.reason_about) for places in new or guesses]
        version = self.version
        for places, reason in dict(found).items():
            if places and len(self.cuts) < MAX_CUTS:
                self._cut(places, reason)
        if self.version != version:
            self.ledger.split()

    def _cut(self, places: tuple[Place, ...], reason: str) -> None:
        """If that has been tried, the next thing is: no callback, or else a wider cut."""
        known = self._cuts_at(places)
        if tried := [cut for cut in known if cut.way is Way.CALLBACK]:
            for cut in tried:
                self._set_way(cut, Way.ONLY_BETWEEN)
        elif all(cut.places != places for cut in known):
            self.cuts[len(self.cuts)] = Cut(places, reason)
            self._start_over()
        elif (wider := places[-1].parent()) is not None:
            self._cut((*places[:-1], wider), reason)

    def _cuts_at(self, places: tuple[Place, ...]) -> list[Cut]:
        """A piece's stack begins at the piece, and so may lack the calls that lead there."""
        return [cut for cut in self.cuts.values() if cut.places[-len(places) :] == places]

    def _set_way(self, cut: Cut, way: Way) -> None:
        if cut.way is not way:
            cut.way = way
            self._start_over()

    def _start_over(self) -> None:
        self._codes, self._functions = {}, {}
        self.version += 1
        self.is_surveyed = False

    def _rewritten(self, callee: Any, is_split: bool) -> Any:
        kind = type(callee)
        if kind is types.FunctionType:
            return self._function(callee, is_split)
        if kind is types.MethodType:
            function = self._rewritten(callee.__func__, is_split)
            return callee if function is callee.__func__ else kind(function, callee.__self__)
        if kind is functools.partial:
            inner = self._rewritten(callee.func, is_split)
            return callee if inner is callee.func else kind(inner, *callee.args, **callee.keywords)
        method: Any = kind.__call__ if callable(callee) else None
        if method is Module.__call__ and _only_calls_forward(callee):
            forward = callee.forward
            return callee if (new := self._rewritten(forward, is_split)) is forward else new
        if type(method) is types.FunctionType and not issubclass(kind, type):
            function = self._function(method, is_split)
            return callee if function is method else types.MethodType(function, callee)
        return callee

    def _function(self, function: types.FunctionType, is_split: bool) -> Callable[..., Any]:
        code = function.__code__
        if code is UNDER_CONTEXT:
            cells = _cells_of(function)
            inner = cells["func"].cell_contents
            if (new := self._rewritten(inner, is_split)) is inner:
                return function
            return _with_code(function, code, {**cells, "func": types.CellType(new)})
        if is_library(function.__globals__.get("__name__")):
            return function
        made = self._functions.get((function, is_split))
        if made is None or vars(made)["like"] is not code:
            made = self._assemble(function, is_split)
        if made is None:
            return function
        made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return made

    def _assemble(self, function: types.FunctionType, is_split: bool) -> types.FunctionType | None:
        code, cells = function.__code__, _cells_of(function)
        if (rewritten := self._rewrite(code, is_split)) is None:
            return None
        scope = id(function.__globals__), *map(id, cells.values())
        known = self._closures.setdefault(code, {})
        is_full = len(known) >= MAX_CLOSURES or len(self.pieces) >= MAX_PIECES
        if is_split and is_full and scope not in known:
            return None
        cells |= self._cells
        if not is_full:
            known[scope] = function  # It keeps those ids from being used again.
        pieces = []
        for each in rewritten[1]:
            if (key := (code, scope, each.key)) not in self.pieces:
                self.pieces[key] = Piece(self, each, _with_code(function, each.code, cells))
            pieces.append(self.pieces[key])
            pieces[-1].join(self.version)
        made = _with_code(function, rewritten[0], {**cells, PIECES: types.CellType(pieces)})
        vars(made)["like"] = code
        if known.get(scope) is function:
            self._functions[function, is_split] = made
        return made

    def _rewrite(self, code: types.CodeType, is_split: bool) -> _Rewritten | None:
        if (key := (code, is_split)) not in self._codes:
            self._codes[key] = None
            if (source := source_of(code)) is not None:
                with suppress(SyntaxError, RecursionError):  # Python limits how deep blocks nest.
                    new = Rewriter(source, code, self.cuts)
                    self._codes[key] = new.split() if is_split else (new.with_callbacks(), [])
        return self._codes[key]


def _cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _with_code(
    function: types.FunctionType, code: types.CodeType, cells: dict[str, types.CellType]
) -> types.FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    return types.FunctionType(code, function.__globals__, function.__name__, None, closure)


def _only_calls_forward(module: Module) -> bool:
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    shared = Module._call_impl.__globals__
    has_hooks = any(getattr(module, name) or shared[f"_global{name}"] for name in hooks)
    is_usual = type(module)._call_impl is Module._call_impl and not module._compiled_call_impl
    return is_usual and not has_hooks
