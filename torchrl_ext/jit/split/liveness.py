"""Which variables some statements read and assign, and which are still needed after them."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchrl_ext.jit.split.source import Definition, called_name, span_of, walk_all, walk_scope

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)
TRIES = (ast.Try, ast.TryStar)

# These use up a generator before they return.
_CONSUMERS = {"sum", "any", "all", "min", "max", "list", "tuple", "set", "dict", "sorted", "join"}
# These let every error through.
_TRANSPARENT = {
    *("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "timeit"),
    *("set_exploration_type", "set_interaction_type", "set_recurrent_mode", "record_function"),
}

Names = frozenset[str]


class Live(NamedTuple):
    """The variables that may be read before they are assigned, by how a statement ends."""

    after: Names = frozenset()
    at_break: Names = frozenset()
    at_continue: Names = frozenset()
    always: Names = frozenset()  # An error may lead to code that reads these.

    @property
    def anywhere(self) -> Names:
        return self.after | self.at_break | self.at_continue | self.always


def live_before(block: list[ast.stmt], live: Live) -> Names:
    for statement in reversed(block):
        live = live._replace(after=_live_before(statement, live))
    return live.after


def blocks_of(statement: ast.stmt, live: Live) -> Iterator[tuple[list[ast.stmt], Live]]:
    """The blocks inside a statement, each with what is live at its end."""
    if isinstance(statement, ast.If):
        yield statement.body, live
        yield statement.orelse, live
    elif isinstance(statement, LOOPS):
        leaving = live_before(statement.orelse, live) | reads(getattr(statement, "test", None))
        once = Live(leaving, live.after, leaving, live.always)
        head = leaving | _past_target(statement, live_before(statement.body, once))
        yield statement.body, Live(head, live.after, head, live.always)
        yield statement.orelse, live
    elif isinstance(statement, ast.With):
        passes = all(called_name(each.context_expr) in _TRANSPARENT for each in statement.items)
        yield statement.body, live if passes else live._replace(always=live.always | live.after)
    elif isinstance(statement, TRIES):
        cleaning = live_before(statement.finalbody, Live())
        rest = live._replace(always=live.always | cleaning)
        if any(isinstance(n, ast.Break | ast.Continue) for n in walk_all(statement.finalbody)):
            rest = rest._replace(always=rest.anywhere)
        handled = [reads(h.type) | live_before(h.body, rest) for h in statement.handlers]
        after_body = live_before(statement.orelse, rest)
        yield statement.body, rest._replace(after=after_body, always=rest.always.union(*handled))
        yield from ((handler.body, rest) for handler in statement.handlers)
        yield statement.orelse, rest
        yield statement.finalbody, live._replace(after=live.anywhere)
    elif isinstance(statement, ast.Match):
        yield from ((case.body, live) for case in statement.cases)


def _live_before(statement: ast.stmt, live: Live) -> Names:
    blocks = [live_before(*each) | each[1].always for each in blocks_of(statement, live)]
    if isinstance(statement, ast.If | ast.While):
        return reads(statement.test).union(*blocks)
    if isinstance(statement, ast.For):
        return reads(statement.iter) | _past_target(statement, blocks[0]) | blocks[1] | live.always
    if isinstance(statement, ast.With):
        return blocks[0].union(*map(reads, statement.items))
    if isinstance(statement, TRIES):
        return blocks[0]
    if isinstance(statement, ast.Break | ast.Continue):
        return live.at_break if isinstance(statement, ast.Break) else live.at_continue
    if isinstance(statement, ast.Return | ast.Raise):
        return reads(statement)
    is_certain = isinstance(statement, ast.Assign | ast.FunctionDef) or (
        isinstance(statement, ast.AnnAssign) and statement.value is not None
    )
    has_walrus = any(isinstance(each, ast.NamedExpr) for each in ast.walk(statement))
    assigned = set(stores([statement])) if is_certain and not has_walrus else set()
    return (live.after - assigned) | reads(statement)


def _past_target(loop: ast.For | ast.While, names: Names) -> Names:
    if isinstance(loop, ast.While):
        return names
    return (names - set(stores([loop.target]))) | reads(loop.target)


def reads(node: ast.AST | None) -> Names:
    """The names that it may read or delete in the scope around it."""
    if node is None:
        return frozenset()
    if isinstance(node, ast.Name):
        return frozenset(() if isinstance(node.ctx, ast.Store) else (node.id,))
    if isinstance(node, ast.Nonlocal):
        return frozenset(node.names)
    names = frozenset[str]().union(*map(reads, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return names | {node.target.id}
    if isinstance(node, COMPREHENSIONS):
        targets = stores(each.target for each in node.generators)
        return (names - set(targets)) | reads(node.generators[0].iter)
    if isinstance(node, Definition):
        outside = (node.args, *getattr(node, "decorator_list", ()), getattr(node, "returns", None))
        return (names - local_names(node)).union(*map(reads, outside))
    return names


def stores(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Each assignment or deletion of a name in their scope."""
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            yield name  # Of a definition, a handler or a pattern.
        if isinstance(node, ast.comprehension):
            yield from stores([node.iter, *node.ifs])
        elif not isinstance(node, Definition | ast.ClassDef):
            yield from stores(ast.iter_child_nodes(node))


def deletions(nodes: Iterable[ast.AST]) -> set[str]:
    found = set()
    for node in walk_all(nodes):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
            found.add(node.id)
        elif isinstance(node, ast.ExceptHandler) and node.name:
            found.add(node.name)
    return found


def parameters(function: Definition) -> list[str]:
    given = function.args
    every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    return [each.arg for each in every if each is not None]


def declarations(function: Definition) -> list[ast.Global | ast.Nonlocal]:
    return [each for each in walk_scope(function) if isinstance(each, ast.Global | ast.Nonlocal)]


def local_names(function: Definition) -> Names:
    declared = {name for each in declarations(function) for name in each.names}
    return frozenset({*parameters(function), *stores(_body(function))} - declared)


def captured(function: Definition, parents: dict[ast.AST, ast.AST]) -> tuple[Names, Names]:
    """The variables that a closure may read later, and those of them that may change meanwhile."""
    own, counts = local_names(function), Counter([*parameters(function), *stores(_body(function))])
    closures = [each for each in walk_scope(function) if _is_closure(each, parents[each])]
    changing = {
        n for each in walk_all(closures) if isinstance(each, ast.Nonlocal) for n in each.names
    }
    changing.update(stores(each for each in closures if isinstance(each, ast.GeneratorExp)))
    changing.update(stores(each for each in walk_scope(function) if isinstance(each, LOOPS)))
    changing.update(name for name, count in counts.items() if count > 1)
    for closure in closures:
        later = (each for each in _body(function) if span_of(each)[1] > span_of(closure)[0])
        changing.update(reads(closure) & set(stores(_assigning_after(later, closure))))
    names = own & frozenset[str]().union(*map(reads, closures))
    return names, names & changing


def _assigning_after(nodes: Iterable[ast.AST], closure: ast.AST) -> Iterator[ast.AST]:
    """Those that may run after a closure is made, without the statements that are over by then."""
    for node in nodes:
        if isinstance(node, ast.If | ast.With) and span_of(node)[0] < span_of(closure)[0]:
            children = list(ast.iter_child_nodes(node))
            statements = [each for each in children if isinstance(each, ast.stmt)]
            yield from (each for each in children if each not in statements)
            later = (each for each in statements if span_of(each)[1] > span_of(closure)[0])
            yield from _assigning_after(later, closure)
        else:
            yield node


def _is_closure(node: ast.AST, parent: ast.AST) -> bool:
    if isinstance(node, ast.GeneratorExp):
        return called_name(parent) not in _CONSUMERS
    return isinstance(node, Definition | ast.ClassDef)


def _body(function: Definition) -> list[ast.AST]:
    return [function.body] if isinstance(function, ast.Lambda) else list(function.body)
