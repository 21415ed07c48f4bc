"""Conditions as binary decision diagrams, which tell whether two are equal or exclude each other.

So `c or not c` is known to hold, and a branch that cannot be taken is never read.
"""

from __future__ import annotations

NEVER, ALWAYS = 0, 1
MAX_WORK = 600  # Of one operation. A harder condition is treated as a new, unknown one.


class TooHard(Exception):
    pass


class Formulas:
    """Each formula is a number, and equal formulas have the same."""

    def __init__(self) -> None:
        self._rows = [(-1, NEVER, NEVER), (-1, ALWAYS, ALWAYS)]  # Variable, if false, if true.
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._chosen: dict[tuple[int, int, int], int] = {}
        self._variables = self._work = self.total_work = 0

    def unknown(self) -> int:
        """New variables come first in the order, so that a further condition costs one row."""
        self._variables += 1
        return self._row(self._variables, NEVER, ALWAYS)

    def choose(self, condition: int, then: int, otherwise: int) -> int:
        self.total_work += self._work + 1
        self._work = 0
        return self._choose(condition, then, otherwise)

    def possible(self, *formulas: int) -> bool:
        """False only if they are sure not to hold together."""
        together = ALWAYS
        for formula in formulas:
            try:
                together = self.choose(together, formula, NEVER)
            except TooHard:
                continue
        return together != NEVER

    def _choose(self, condition: int, then: int, otherwise: int) -> int:
        if condition == ALWAYS or then == otherwise:
            return then
        if condition == NEVER:
            return otherwise
        if (then, otherwise) == (ALWAYS, NEVER):
            return condition
        key = condition, then, otherwise
        if key not in self._chosen:
            self._work += 1
            if self._work > MAX_WORK:
                raise TooHard
            (x, x0, x1), (y, y0, y1) = self._rows[condition], self._rows[then]
            z, z0, z1 = self._rows[otherwise]
            top = max(x, y, z)
            if x != top:
                x0 = x1 = condition
            if y != top:
                y0 = y1 = then
            if z != top:
                z0 = z1 = otherwise
            self._chosen[key] = self._row(top, self._choose(x0, y0, z0), self._choose(x1, y1, z1))
        return self._chosen[key]

    def _row(self, variable: int, if_false: int, if_true: int) -> int:
        if if_false == if_true:
            return if_true
        row = variable, if_false, if_true
        if row not in self._numbers:
            self._numbers[row] = len(self._rows)
            self._rows.append(row)
        return self._numbers[row]
