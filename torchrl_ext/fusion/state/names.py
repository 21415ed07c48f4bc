"""The names that a step's code mentions. An attribute that none of it mentions is never read."""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Iterable, Iterator

# With one of these, code can reach an attribute whose name it does not spell out.
_REFLECTION = {
    *("vars", "dir", "__dict__", "__getattribute__", "__getattr__", "__getstate__", "getmembers"),
    *("attrgetter", "methodcaller", "asdict", "astuple", "from_dataclass", "dumps"),
}
_FIELD = re.compile(r"\.(\w+)(?=[^{}]*})")  # As in "{0.name}".format(thing).
_READERS, _WRITERS = ("getattr", "hasattr"), ("setattr", "delattr")
# The bytecode of the arguments in `getattr(self.thing, "name", default)`.
_SPELT_OUT = re.compile(
    r"(PUSH_NULL )?LOAD_(FAST\w*|DEREF|GLOBAL) (LOAD_ATTR )*STRING "
    r"(LOAD_(CONST|SMALL_INT|FAST\w*) |STRING )?(PRE)?CALL "
)


class Names:
    """What is known of the attributes that a step uses. It grows with each trace.

    Args:
        may_ignore: Whether any attribute may be left out.

    Attributes:
        mentioned: By any code that has run in a step.
        by_user: The part of those that the user's own code mentions.
        reflective: Whether the user's code computes names, and so may read any attribute.
        ignored: Attributes that snapshots leave out, for as long as nothing mentions them.
    """

    def __init__(self, may_ignore: bool = False) -> None:
        self.mentioned: set[str] = set()
        self.by_user: set[str] = set()
        self.reflective, self._may_ignore = False, may_ignore
        self.ignored: set[str] = set()
        self._kept: set[str] = set()

    def add(self, code: types.CodeType, by_user: bool) -> bool:
        """Take in some code that is about to run. Says whether it can reach anything new."""
        names, before = _mentions(code), self._extent()
        self.mentioned |= names
        if by_user:
            self.by_user |= names
            self.reflective |= bool(_REFLECTION & {*code.co_names}) or _computes(code, _READERS)
            self.reflective |= _matches_by_position(code)
            self._may_ignore &= not (self.reflective or _computes(code, _WRITERS))
        self.ignored = set(filter(self.is_unused, self.ignored))
        return before != self._extent()

    def ignore(self, names: Iterable[str]) -> bool:
        """Leave out those of these that the step cannot read. Says whether any is new."""
        unread = set(filter(self.is_unused, names)) - self.ignored
        self.ignored |= unread
        return bool(unread)

    def keep(self, names: Iterable[str]) -> None:
        """Never leave these out, although no code mentions them."""
        self._kept.update(names)
        self.ignored -= self._kept

    def _extent(self) -> tuple[int, int, bool, bool]:
        return len(self.mentioned), len(self.by_user), self.reflective, self._may_ignore

    def may_read(self, name: str) -> bool:
        return self.reflective or name in self.mentioned or f"_{name}" in self.mentioned

    def is_unused(self, name: str) -> bool:
        return self._may_ignore and name not in self.mentioned and name not in self._kept


@functools.lru_cache(maxsize=4096)
def _mentions(code: types.CodeType) -> frozenset[str]:
    """Strings count too, for `getattr(x, "name")`. The code's own name stands for its defaults."""
    strings = list(_strings(code.co_consts))
    fields = (name for text in strings if "{" in text for name in _FIELD.findall(text))
    return frozenset({*code.co_names, *code.co_freevars, *strings, *fields, code.co_name})


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


@functools.lru_cache(maxsize=4096)
def _matches_by_position(code: types.CodeType) -> bool:
    """`case Point(x, y)` reads the attributes that the class lists."""
    return any(each.opname == "MATCH_CLASS" and each.arg for each in dis.get_instructions(code))


@functools.lru_cache(maxsize=4096)
def _computes(code: types.CodeType, functions: tuple[str, ...]) -> bool:
    """Whether the code may give one of these functions a name that it does not spell out."""
    instructions = list(dis.get_instructions(code))
    words = [
        "STRING" if each.opname == "LOAD_CONST" and isinstance(each.argval, str) else each.opname
        for each in instructions
    ]
    return any(
        not _SPELT_OUT.match(" ".join([*words[i + 1 : i + 16], ""]))
        for i, each in enumerate(instructions)
        if each.opcode in dis.hasname and each.argval in functions
    )
