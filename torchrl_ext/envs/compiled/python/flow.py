"""Control flow as conditions: branches, jumps, exceptions, and cases left to the real env."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import NoneType
from typing import Any, NoReturn

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import FALSE, TRUE, Node
from torchrl_ext.envs.compiled.graph.program import Fault
from torchrl_ext.envs.compiled.python.context import FIRST_BOUND, now, refuse
from torchrl_ext.envs.compiled.python.values import (
    MISSING,
    Number,
    Opaque,
    Union,
    alternatives,
    like,
    node_of,
    number,
    union,
)

MAX_SIZES = 130  # Values of one size, such as an array's length.
SHORT_TUPLE = 8

Arm = tuple[Node, Callable[[], Any]]


class Dead(BaseException):
    """No env goes on from here."""


class Target:
    """Where jumps lead: the end of a loop or a function, or an `except` clause."""

    def __init__(self) -> None:
        self.arrivals: list[tuple[Node, Any]] = []


def possible(condition: Node) -> bool:
    """Whether it may hold for an env that has come this far."""
    if condition.is_constant:
        return condition is TRUE
    context = now()
    return build.possible(condition, context.path, context.alive)


def certain(condition: Node) -> bool:
    return not possible(build.negate(condition))


def covers(birth: Node) -> bool:
    """Whether all envs for which something was made have come this far."""
    context = now()
    if context.path is birth or context.path is TRUE:
        return True
    return not build.possible(birth, build.negate(context.path), context.alive)


def narrow_node(node: Node) -> Node:
    while node.op == "select" and node.args[0].size == 1:
        condition, then, otherwise = node.args
        if certain(condition):
            node = build.spread(then, node.size)
        elif not possible(condition):
            node = build.spread(otherwise, node.size)
        else:
            break
    return node


def narrow(value: Any) -> Any:
    """The value, without what it can only be for other envs."""
    if isinstance(value, Number):
        node = narrow_node(value.node)
        if value.type is bool and node.size == 1:
            node = TRUE if certain(node) else node if possible(node) else FALSE
        return value if node is value.node else number(node, value.type)
    if isinstance(value, Union):
        left = [(c, each) for c, each in value.alternatives if possible(c)]
        if len(left) < 2:
            return narrow((left or value.alternatives)[0][1])
        return Union(left)
    if isinstance(value, tuple) and len(value) <= SHORT_TUPLE:
        return like(value, map(narrow, value))
    return value


def branch(arms: Iterable[Arm]) -> Any:
    """Run each arm under its condition, and merge the results. The conditions cover all envs."""
    context = now()
    arms = [(condition, arm) for condition, arm in arms if possible(condition)]
    if len(arms) == 1:
        return arms[0][1]()
    entry, pending = context.path, len(context.exits)
    results, ends = [], []
    for condition, arm in arms:
        context.path = build.both(entry, condition)
        try:
            results.append((condition, arm()))
            ends.append(context.path)
        except Dead:
            continue
    if not results:
        raise Dead
    context.path = entry if len(context.exits) == pending else build.any_of(ends)
    return union(results)


def fork(condition: Node, then: Callable[[], Any], otherwise: Callable[[], Any] = NoneType) -> Any:
    if condition.is_constant:
        return then() if condition is TRUE else otherwise()
    return branch([(condition, then), (build.negate(condition), otherwise)])


def each(function: Callable[..., Any], *values: Any) -> Any:
    """Call the function for each combination of the values' alternatives."""
    for i, value in enumerate(values):
        if isinstance(value, Union):
            return branch(
                (condition, partial(each, function, *values[:i], one, *values[i + 1 :]))
                for condition, one in value.alternatives
            )
    return function(*values)


def jump(target: Target, value: Any = None, when: Node = TRUE) -> None:
    """The envs for which the condition holds go to the target."""
    if not possible(when):
        return
    context, is_all = now(), certain(when)
    target.arrivals.append((context.path if is_all else build.both(context.path, when), value))
    context.exits.append(target)
    if is_all:
        raise Dead
    context.path = build.both(context.path, build.negate(when))


def region(target: Target, body: Callable[[], Any], inner: Sequence[Target] = ()) -> Any:
    """Run the body. Envs that reach its end or jump to the target go on together."""
    context = now()
    entry, pending = context.path, len(context.exits)
    try:
        value = body()
        target.arrivals.append((context.path, value))
    except Dead:
        pass
    context.exits[pending:] = [x for x in context.exits[pending:] if x not in (target, *inner)]
    if not target.arrivals:
        raise Dead
    is_whole = len(context.exits) == pending
    context.path = entry if is_whole else build.any_of(c for c, _ in target.arrivals)
    return union(target.arrivals)


def throw_if(condition: Node, error: type[BaseException], text: str = "") -> None:
    """The real env raises this error."""
    if not possible(condition):
        return
    for classes, target in reversed(now().handlers):
        if issubclass(error, classes):
            return jump(target, None, condition)
    _fault(condition, f"{error.__name__}: {text}".removesuffix(": "))


def throw(error: type[BaseException], text: str = "") -> NoReturn:
    throw_if(TRUE, error, text)
    raise Dead


def present(value: Any, error: type[Exception], text: str) -> Any:
    """The value, with this error for the envs in which it is missing."""
    if value is MISSING:
        throw(error, text)
    if not isinstance(value, Union) or all(x is not MISSING for _, x in value.alternatives):
        return value
    throw_if(build.any_of(c for c, x in value.alternatives if x is MISSING), error, text)
    return union((c, x) for c, x in value.alternatives if x is not MISSING)


def really(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on real values. What it raises, the env would raise."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Opaque):
            refuse(value.reason)
        if isinstance(value, Number | Union):
            refuse("An option of this call varies. Make it a constant.")
    try:
        return function(*args, **kwargs)
    except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
        failure = type(error), str(error)
    throw(*failure)


def escape_if(condition: Node, text: str, **detail: Any) -> None:
    """The graph does not compute this case, so the real env has to make the step."""
    if possible(condition):
        _fault(condition, text, **detail)


def escape(text: str, **detail: Any) -> NoReturn:
    escape_if(TRUE, text, **detail)
    raise Dead


def _fault(condition: Node, text: str, **detail: Any) -> None:
    context = now()
    context.faults.append(Fault(build.both(context.path, condition), context.line, text, **detail))
    if certain(condition):
        context.alive = build.both(context.alive, build.negate(context.path))
        raise Dead


class Unrolling:
    """Counts the rounds of a loop that only some envs take. Trials find how many are needed."""

    def __init__(self) -> None:
        context = now()
        self._site, self._path, self._rounds = context.site, context.path, 0

    def begin_round(self) -> None:
        context = now()
        self._rounds += context.path is not self._path
        self._path = context.path
        bound = context.facts.bounds.get(self._site, FIRST_BOUND)
        if self._rounds == bound + 1 and context.facts.margin > 1:
            context.limits.append(
                Fault(
                    context.path,
                    context.line,
                    f"This loop runs more than {bound} times",
                    site=self._site,
                )
            )
        if self._rounds > bound * context.facts.margin:
            escape(f"This loop runs more than {bound} times", site=self._site)


def few_values(value: Any, limit: int = MAX_SIZES) -> Union | None:
    """An integer as alternatives that are constant, if it is known to have only few values."""
    node = node_of(value)
    if (cases := build.cases(node)) is not None:
        return Union([(condition, value.type(x[0])) for condition, x in cases])
    if node.dtype.kind == "b":
        return Union([(node, value.type(True)), (build.negate(node), value.type(False))])
    if node.dtype.kind == "i" and node.high - node.low < limit:
        return Union(_tests(value, range(node.low, node.high + 1), is_complete=True))
    return None


def as_constants(value: Any, label: Any = None) -> Any:
    """A number that has to be known, such as a size, as alternatives that are constant."""
    if isinstance(value, Union):
        pairs = [(c, as_constants(x, label)) for c, x in value.alternatives]
        return Union([(build.both(c, d), x) for c, each in pairs for d, x in alternatives(each)])
    if not isinstance(value, Number) or value.node.dtype.kind == "f":
        return value
    return few_values(value) or as_seen(value, label)


def as_seen(value: Number, label: Any = None, likely: Iterable[int] = ()) -> Union:
    """An integer as the constants that trials have seen here. Others are left to the real env."""
    site = now().site, label
    tests = _tests(value, sorted({*now().facts.sizes.get(site, ()), *likely}), is_complete=False)
    is_new = build.negate(build.any_of(condition for condition, _ in tests))
    escape_if(is_new, "A size has a rare value", site=site, size=value.node)
    return Union(tests)


def _tests(value: Number, values: Sequence[int], is_complete: bool) -> list[tuple[Node, Any]]:
    tests, rest = [], TRUE
    for x in values:
        is_last = is_complete and x == values[-1]
        equal = TRUE if is_last else build.apply("equal", value.node, build.constant(x))
        tests.append((build.both(rest, equal), value.type(x)))
        rest = build.both(rest, build.negate(equal))
    return tests
