"""One run of statements, as a fused function of its variables."""

from __future__ import annotations

import functools
import os
import sys
import types
from typing import Any, Protocol

from torchrl_ext.fusion import Ledger, Unfusable
from torchrl_ext.jit.calls import Calls
from torchrl_ext.jit.history import has_live_history
from torchrl_ext.jit.services import is_inside_function
from torchrl_ext.jit.split.rewrite import PieceCode, Unbound
from torchrl_ext.jit.split.survey import Survey

MIN_SHARE = 0.1  # Of the function's work. A smaller piece would take set-up from the larger ones.
PATIENCE = 16  # After so many calls, a piece waits no more to be compared with the others.


class Whole(Protocol):
    """The function that a piece is a part of."""

    ledger: Ledger
    version: int
    is_surveyed: bool

    def in_use(self) -> list[Piece]: ...

    def surveyed(self, piece: Piece, survey: Survey) -> None: ...

    def refused(self, refusal: Unfusable, survey: Survey | None = None) -> None: ...


class Piece:
    """It runs plainly until a survey has shown it to be worth a graph.

    Attributes:
        calls: Its fused calls, once it has any.
        is_open: Whether a gradient may still flow through what it gives, as after a forward pass.
        version: The latest of the whole that it is a part of.
    """

    def __init__(self, whole: Whole, code: PieceCode, function: types.FunctionType) -> None:
        self.function, self._whole, self._code = function, whole, code
        self.calls: Calls | None = None
        self.is_open, self.version = False, whole.version
        self._fused = Calls(function.__name__, {function.__name__: function}, shares=whole.ledger)
        self._fused.on_refusal = self._on_refusal
        self._refusal: Unfusable | None = None  # It waits for a survey.
        self._count = self._next_survey = self._surveys = self._weight = 0
        self._weighs_next = False

    def __str__(self) -> str:
        return f"{os.path.basename(self.function.__code__.co_filename)}:{self._code.line}"

    @property
    def work(self) -> float:
        return self._count * self._weight / max(1, self._surveys)

    @property
    def is_being_cut(self) -> bool:
        return self._refusal is not None

    @property
    def may_fuse(self) -> bool:
        """Whether it is likely to, if it has not begun."""
        total = sum(each.work for each in self._whole.in_use())
        return not self.is_open and self.work > MIN_SHARE * total

    def _may_begin(self) -> bool:
        """The larger pieces come first, as all have one allowance."""
        if not (self._whole.is_surveyed or self._count > PATIENCE):
            return False
        larger = (each for each in self._whole.in_use() if each.work > 1.5 * self.work)
        return all(each.is_open or each._count > PATIENCE for each in larger)

    def __call__(self, *variables: Any) -> Any:
        if self.version != self._whole.version:  # The next call may cut it otherwise.
            return self.function(*variables)
        self._count += 1
        if self._weighs_next and self._may_begin():
            self._weighs_next = False
            self.calls = self._fused if self.may_fuse else None
        calls = self.calls
        if self._refusal is not None or (calls is None and self._is_survey_due()):
            return self._survey(variables)
        if calls is None:
            return self.function(*variables)
        if calls.resting > 0:
            calls.resting -= 1
            return self.function(*variables)
        return calls.call(self.function, variables, {})

    def join(self, version: int) -> None:
        """The whole is cut anew, and each of its pieces counts from here."""
        if version != self.version:
            self.version, self._count, self._next_survey = version, 0, 0

    def _is_survey_due(self) -> bool:
        return self._count > self._next_survey and not (self._weighs_next and self._count > 2)

    def left_behind(self) -> list[Any]:
        """Its outputs, while the error that it has raised is being handled."""
        entry = sys.exc_info()[2]
        while entry is not None and entry.tb_frame.f_code is not self.function.__code__:
            entry = entry.tb_next
        left = entry.tb_frame.f_locals.get("<left>") if entry is not None else None
        return left or [Unbound.VALUE] * len(self._code.outputs)

    def _survey(self, variables: tuple[Any, ...]) -> Any:
        make = functools.partial(self.function, *variables)
        if is_inside_function():
            return make()
        self._next_survey = self._count * 3 // 2 + self._surveys
        self._fused.notice_arguments(variables)
        refusal, self._refusal = self._refusal, None
        result = (survey := Survey(refusal)).run(make)
        self._surveys += 1
        self._weight += survey.weight(self._code.operators)
        self._fused.notice_code(survey.codes.values())
        self.is_open = has_live_history(result)
        self._weighs_next = self.calls is None
        self._whole.surveyed(self, survey)
        if refusal is not None:
            self._whole.refused(refusal, survey)
        return result

    def _on_refusal(self, refusal: Unfusable) -> None:
        if refusal.about is None:
            self._whole.refused(refusal)
        else:
            self._refusal = refusal
