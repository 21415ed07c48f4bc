"""Runs statements."""

from __future__ import annotations

import ast
import importlib
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from torch.utils._pytree import tree_leaves

from torchrl_ext.envs.compiled.errors import Line, TooLarge
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import call
from torchrl_ext.envs.compiled.python.expressions import (
    assign,
    condition,
    define,
    evaluate,
    operation,
)
from torchrl_ext.envs.compiled.python.frames import Frame
from torchrl_ext.envs.compiled.python.loops import iterate, truth
from torchrl_ext.envs.compiled.python.values import MISSING, Opaque

MAX_WORK = 6_000_000  # Of all readings together, in the unit of `Facts.work`.
QUIET_BLOCKS = ("np.errstate", "numpy.errstate", "warnings.catch_warnings")


def run(block: Sequence[ast.stmt], frame: Frame) -> None:
    context = now()
    for node in block:
        context.stack[-1] = frame.position(node)
        context.statements += 1
        if frame.is_own:
            context.last_line = Line(frame.file, node.lineno)
        if context.facts.work + context.work > MAX_WORK:
            raise TooLarge("it takes too long to read, with its loops unrolled")
        _run(node, frame)


def _run(node: ast.stmt, frame: Frame) -> None:
    match node:
        case ast.Assign():
            value = evaluate(node.value, frame)
            for target in node.targets:
                assign(target, value, frame)
        case ast.Expr():
            evaluate(node.value, frame)
        case ast.If():
            arms = (partial(run, arm, frame) for arm in (node.body, node.orelse))
            flow.fork(condition(node.test, frame), *arms)
        case ast.Return():
            flow.jump(frame.end, node.value and evaluate(node.value, frame))
        case ast.AugAssign():
            _update(node, frame)
        case ast.AnnAssign():
            if node.value is not None:
                assign(node.target, evaluate(node.value, frame), frame)
        case ast.For() | ast.While():
            _loop(node, frame)
        case ast.Break() | ast.Continue():
            flow.jump(frame.loops[-1][isinstance(node, ast.Continue)])
        case ast.Assert():
            flow.throw_if(build.negate(truth(evaluate(node.test, frame))), AssertionError)
        case ast.Raise():
            _raise(node, frame)
        case ast.Try() if not node.finalbody:
            _try(node, frame)
        case ast.Match():
            _match(evaluate(node.subject, frame), node.cases, frame)
        case ast.Delete():
            for target in node.targets:
                assign(target, MISSING, frame)
        case ast.FunctionDef() if not node.decorator_list:
            frame.store(node.name, define(node, frame))
        case ast.With() if all(map(_only_silences, node.items)):
            run(node.body, frame)
        case ast.Import() | ast.ImportFrom():
            _import(node, frame)
        case ast.Pass() | ast.Nonlocal() | ast.Global():
            pass
        case _:
            what = "`finally`" if isinstance(node, ast.Try) else "this statement"
            refuse(f"There is no rule for {what}. Move it out of step and reset.")


def _update(node: ast.AugAssign, frame: Frame) -> None:
    def updated(old: Any) -> Any:
        return call(operation(node.op, in_place=True), old, evaluate(node.value, frame))

    target = node.target
    if isinstance(target, ast.Name):
        return frame.store(target.id, updated(frame.load(target.id)))
    owner = evaluate(target.value, frame)
    if isinstance(target, ast.Attribute):
        name = frame.private(target.attr)
        call(setattr, owner, name, updated(call(getattr, owner, name)))
    else:
        key = evaluate(target.slice, frame)
        call(operator.setitem, owner, key, updated(call(operator.getitem, owner, key)))


def _loop(node: ast.For | ast.While, frame: Frame) -> None:
    broken = flow.Target()

    def one_round(item: Any = None) -> None:
        if isinstance(node, ast.For):
            assign(node.target, item, frame)
        frame.loops.append((broken, following := flow.Target()))
        try:
            flow.region(following, partial(run, node.body, frame))
        finally:
            frame.loops.pop()
        now().stack[-1] = frame.position(node)

    def while_rounds(test: ast.expr, end: flow.Target) -> None:
        unrolling = flow.Unrolling()
        while True:
            flow.jump(end, None, build.negate(condition(test, frame)))
            now().stack[-1] = frame.position(node)
            unrolling.begin_round()
            one_round()

    def whole() -> None:
        if isinstance(node, ast.For):
            items = evaluate(node.iter, frame)
            now().stack[-1] = frame.position(node)
            iterate(items, one_round)
        else:
            flow.region(end := flow.Target(), partial(while_rounds, node.test, end))
        run(node.orelse, frame)

    flow.region(broken, whole)


def _raise(node: ast.Raise, frame: Frame) -> NoReturn:
    """Its message is not needed: where no handler takes it, the real env raises it."""
    named = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
    kind = named and evaluate(named, frame)
    if kind is NotImplementedError and not frame.is_own:
        flow.escape("The rule for a call here does not cover such arguments")
    if isinstance(kind, type) and issubclass(kind, BaseException):
        flow.throw(kind)
    flow.escape("An exception is raised again")


def _try(node: ast.Try, frame: Frame) -> None:
    context, end = now(), flow.Target()
    targets = [flow.Target() for _ in node.handlers]
    classes = [evaluate(x.type, frame) if x.type else BaseException for x in node.handlers]
    if any(issubclass(x, Warning | FloatingPointError) for x in tree_leaves(classes)):
        refuse("A compiled env gives no warnings that could be caught. Test the values instead.")

    def attempt(work: Callable[[], None]) -> None:
        with suppress(flow.Dead):
            work()
            flow.jump(end)

    def guarded() -> None:
        depth = len(context.handlers)
        context.handlers += reversed(list(zip(classes, targets, strict=True)))
        try:
            run(node.body, frame)
        finally:
            del context.handlers[depth:]
        run(node.orelse, frame)

    def whole() -> NoReturn:
        attempt(guarded)
        for handler, target in zip(node.handlers, targets, strict=True):
            if target.arrivals:
                context.path = build.any_of(flag for flag, _ in target.arrivals)
                if frame.is_own:
                    key = Line(frame.file, handler.lineno), "except"
                    context.branches.setdefault(key, []).append(context.path)
                if handler.name:
                    frame.store(handler.name, Opaque(reason("An exception can only be logged.")))
                attempt(partial(run, handler.body, frame))
        raise flow.Dead

    flow.region(end, whole, targets)


def _match(subject: Any, cases: list[ast.match_case], frame: Frame) -> None:
    if not cases:
        return
    first = cases[0]
    fits = _fits(subject, first.pattern, frame)
    if first.guard is not None:
        fits = truth(flow.fork(fits, partial(evaluate, first.guard, frame), bool))
    frame.note_branch(first.pattern, fits)
    flow.fork(fits, partial(run, first.body, frame), partial(_match, subject, cases[1:], frame))


def _fits(subject: Any, pattern: ast.pattern, frame: Frame) -> Node:
    match pattern:
        case ast.MatchValue():
            return truth(call(operator.eq, subject, evaluate(pattern.value, frame)))
        case ast.MatchSingleton():
            return truth(call(operator.is_, subject, pattern.value))
        case ast.MatchOr():
            return build.any_of(_fits(subject, each, frame) for each in pattern.patterns)
        case ast.MatchAs(pattern=None):
            if pattern.name:
                frame.store(pattern.name, subject)
            return TRUE
    refuse(f"There is no rule for the pattern `{ast.unparse(pattern)}`. Use if and elif.")


def _only_silences(item: ast.withitem) -> bool:
    text = ast.unparse(item)
    is_strict = "raise" in text or "error" in text
    return text.startswith(QUIET_BLOCKS) and item.optional_vars is None and not is_strict


def _import(node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            package = frame.function.real.__globals__.get("__package__")
            module = importlib.import_module("." * node.level + (node.module or ""), package)
            frame.store(alias.asname or alias.name, call(getattr, module, alias.name))
        else:
            top, module = alias.name.partition(".")[0], importlib.import_module(alias.name)
            frame.store(alias.asname or top, module if alias.asname else __import__(top))
