"""Evaluates expressions."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchrl_ext.envs.compiled.errors import NO_RULE_FOR_ARGUMENTS
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import UNREAD, call
from torchrl_ext.envs.compiled.python.frames import Frame, Function
from torchrl_ext.envs.compiled.python.heap import Varies, real_of
from torchrl_ext.envs.compiled.python.loops import Body, iterate, truth, with_items
from torchrl_ext.envs.compiled.python.objects import Dict, Iterator, List
from torchrl_ext.envs.compiled.python.source import Definition, Source
from torchrl_ext.envs.compiled.python.values import MISSING, Number, Opaque

# By the name of the node's class, the name of the function in `operator`.
OPERATORS = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv"},
    **{"Mod": "mod", "Pow": "pow", "MatMult": "matmul", "LShift": "lshift", "RShift": "rshift"},
    **{"BitAnd": "and_", "BitOr": "or_", "BitXor": "xor"},
    **{"USub": "neg", "UAdd": "pos", "Invert": "invert", "Not": "not_"},
    **{"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"},
    **{"Is": "is_", "IsNot": "is_not"},
}
READERS = ("abs", "bool", "float", "int", "len", "max", "min", "round", "str", "sum")
CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii, -1: lambda value: value}


def evaluate(node: ast.expr, frame: Frame) -> Any:
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return frame.load(node.id)
        case ast.Attribute():
            return call(getattr, evaluate(node.value, frame), frame.private(node.attr))
        case ast.Call():
            return _call(node, frame)
        case ast.BinOp():
            operands = evaluate(node.left, frame), evaluate(node.right, frame)
            return call(operation(node.op), *operands)
        case ast.Subscript():
            operands = evaluate(node.value, frame), evaluate(node.slice, frame)
            return flow.narrow(call(operator.getitem, *operands))
        case ast.Compare():
            return _compare(evaluate(node.left, frame), node.ops, node.comparators, frame)
        case ast.UnaryOp():
            return call(operation(node.op), evaluate(node.operand, frame))
        case ast.BoolOp():
            return _short_circuit(isinstance(node.op, ast.And), node.values, frame)
        case ast.IfExp():
            arms = (partial(evaluate, arm, frame) for arm in (node.body, node.orelse))
            return flow.fork(condition(node.test, frame), *arms)
        case ast.Tuple():
            return _with_all(node.elts, frame, tuple)
        case ast.List():
            return _with_all(node.elts, frame, List)
        case ast.Set():
            return _with_all(node.elts, frame, partial(call, set))
        case ast.Dict():
            return _dict(node, frame)
        case ast.Slice():
            parts = node.lower, node.upper, node.step
            return slice(*(part and evaluate(part, frame) for part in parts))
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            return _comprehension(node, frame)
        case ast.JoinedStr() | ast.FormattedValue():
            return _text(node, frame)
        case ast.Lambda():
            return define(node, frame)
        case ast.NamedExpr():
            frame.store(node.target.id, value := evaluate(node.value, frame))
            return value
        case ast.Yield() if frame.consumer is not None:
            return frame.consumer(node.value and evaluate(node.value, frame))
        case ast.YieldFrom() if frame.consumer is not None:
            return iterate(evaluate(node.value, frame), frame.consumer)
    refuse(f"There is no rule for `{ast.unparse(node)}`. Write it with plain expressions.")


def condition(node: ast.expr, frame: Frame) -> Any:
    flag = truth(evaluate(node, frame))
    frame.note_branch(node, flag)
    return flag


def operation(op: ast.AST, in_place: bool = False) -> Any:
    name = OPERATORS[type(op).__name__]
    return getattr(operator, f"i{name.rstrip('_')}" if in_place else name)


def define(tree: Definition, frame: Frame) -> Function:
    arguments, outer = tree.args, frame.function
    positional = [*arguments.posonlyargs, *arguments.args]
    pairs = [
        *zip(
            positional[len(positional) - len(arguments.defaults) :], arguments.defaults, strict=True
        ),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    defaults = {each.arg: evaluate(default, frame) for each, default in pairs if default}
    return Function(Source(tree, outer.source.owner), outer.real, defaults, frame)


def assign(target: ast.expr, value: Any, frame: Frame) -> None:
    """With `MISSING`, it deletes."""
    match target:
        case ast.Name():
            frame.store(target.id, value)
        case ast.Attribute():
            call(setattr, evaluate(target.value, frame), frame.private(target.attr), value)
        case ast.Subscript():
            place = evaluate(target.value, frame), evaluate(target.slice, frame)
            if value is MISSING:
                call(operator.delitem, *place)
            else:
                call(operator.setitem, *place, value)
        case ast.Tuple() | ast.List():
            parts = with_items(value, partial(_unpacked, target.elts))
            for each, part in zip(target.elts, parts, strict=True):
                assign(each.value if isinstance(each, ast.Starred) else each, part, frame)


def _unpacked(targets: list[ast.expr], items: tuple[Any, ...]) -> tuple[Any, ...]:
    star = next((i for i, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
    if star is not None and len(items) >= len(targets) - 1:
        end = len(items) - len(targets) + star + 1
        return *items[:star], List(items[star:end]), *items[end:]
    if len(items) != len(targets):
        flow.throw(ValueError, f"{len(items)} values are unpacked into {len(targets)}")
    return items


def _with_all(
    nodes: Sequence[ast.expr], frame: Frame, then: Callable[[Any], Any], done: Any = ()
) -> Any:
    """Evaluate a list of expressions in which some may have a star."""
    values = list(done)
    for i, node in enumerate(nodes):
        if isinstance(node, ast.Starred):
            rest = partial(_with_all, nodes[i + 1 :], frame, then)
            return with_items(evaluate(node.value, frame), lambda x, go=rest: go((*values, *x)))  # type: ignore[misc]
        values.append(evaluate(node, frame))
    return then(tuple(values))


def _call(node: ast.Call, frame: Frame) -> Any:
    function = evaluate(node.func, frame)
    if function is super and not node.args:
        return call(super, frame.load("__class__"), frame.first_argument())

    def with_keywords(args: tuple[Any, ...]) -> Any:
        kwargs = {}
        for keyword in node.keywords:
            value = evaluate(keyword.value, frame)
            if keyword.arg is not None:
                kwargs[keyword.arg] = value
            elif isinstance(value, Dict):
                kwargs |= {key: call(operator.getitem, value, key) for key in value.keys()}  # noqa: SIM118
            else:
                refuse("The keyword arguments differ from env to env. Write them out.")
        now().stack[-1] = frame.position(node)
        try:
            return call(function, *args, **kwargs)
        except TypeError:  # A rule lacks a parameter that its function has.
            refuse(NO_RULE_FOR_ARGUMENTS)

    return _with_all(node.args, frame, with_keywords)


def _compare(left: Any, ops: list[ast.cmpop], rest: list[ast.expr], frame: Frame) -> Any:
    right = evaluate(rest[0], frame)
    if isinstance(ops[0], ast.In | ast.NotIn):
        result = call(operator.contains, right, left)
        result = call(operator.not_, result) if isinstance(ops[0], ast.NotIn) else result
    else:
        result = call(operation(ops[0]), left, right)
    if len(ops) == 1:
        return result
    return flow.fork(
        truth(result), partial(_compare, right, ops[1:], rest[1:], frame), lambda: result
    )


def _short_circuit(is_and: bool, nodes: list[ast.expr], frame: Frame) -> Any:
    first = evaluate(nodes[0], frame)
    if len(nodes) == 1:
        return first
    goes_on = truth(first) if is_and else build.negate(truth(first))
    frame.note_branch(nodes[0], goes_on)
    rest = partial(_short_circuit, is_and, nodes[1:], frame)
    return flow.fork(goes_on, rest, lambda: flow.narrow(first))


def _dict(node: ast.Dict, frame: Frame) -> Dict:
    result = Dict(dict)
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            call(operator.ior, result, evaluate(value, frame))
        else:
            call(operator.setitem, result, evaluate(key, frame), evaluate(value, frame))
    return result


def _comprehension(node: Any, outer: Frame) -> Any:
    targets = (each for clause in node.generators for each in ast.walk(clause.target))
    names = frozenset(each.id for each in targets if isinstance(each, ast.Name))
    frame, first = Frame(outer.function, names, outer), evaluate(node.generators[0].iter, outer)
    unread = first if isinstance(first, Opaque) else call(UNREAD, first)
    if unread and _only_reads(node):
        return unread
    item = ast.Tuple([node.key, node.value]) if isinstance(node, ast.DictComp) else node.elt

    def loop(depth: int, body: Body) -> None:
        if depth == len(node.generators):
            return body(evaluate(item, frame))
        clause = node.generators[depth]

        def filtered(tests: list[ast.expr]) -> None:
            if not tests:
                return loop(depth + 1, body)
            flow.fork(condition(tests[0], frame), partial(filtered, tests[1:]))

        def one_round(value: Any) -> None:
            assign(clause.target, value, frame)
            filtered(clause.ifs)

        iterate(evaluate(clause.iter, frame) if depth else first, one_round)

    def run(body: Body) -> None:
        stack = now().stack
        stack.append(frame.position(node))
        try:
            loop(0, body)
        finally:
            stack.pop()

    kind = {ast.ListComp: list, ast.SetComp: set, ast.DictComp: dict}.get(type(node))
    return Iterator(run) if kind is None else call(kind, Iterator(run))


def _only_reads(node: ast.expr) -> bool:
    """Whether it calls nothing that could change the env or draw."""
    calls = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    is_plain = all(
        name in READERS or name.endswith((".get", ".items", ".values")) for name in calls
    )
    return is_plain and not any(isinstance(each, ast.NamedExpr) for each in ast.walk(node))


def _text(node: ast.JoinedStr | ast.FormattedValue, frame: Frame) -> Any:
    why = reason("This text differs from env to env. Use a number or a tuple instead.")
    unknown = Opaque(why, is_text=True)
    if isinstance(node, ast.JoinedStr):
        parts = [evaluate(part, frame) for part in node.values]
        return "".join(parts) if all(isinstance(part, str) for part in parts) else unknown
    value, spec = (
        evaluate(node.value, frame),
        node.format_spec and evaluate(node.format_spec, frame),
    )
    if isinstance(value, Number):
        return unknown
    try:
        return flow.really(
            format, CONVERSIONS[node.conversion](real_of(value)), real_of(spec) or ""
        )
    except Varies:
        return unknown
