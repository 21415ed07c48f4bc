"""VMAS's collisions without a branch for each pair of entities.

`World.collides` is false for a pair that is far apart in every env, so each set of near pairs would
need a trace. Here it is true, and what follows has no effect unless the pair is near in some env.
Just leaving the test out would not do: a line pushes from a little farther than the test allows.
Uses the private `_collidable_pairs` and `_vectorized_joint_constraints` of the world.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.jit import source_of

_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)  # These are all false for NaN.
_SIMPLE = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.List, ast.Tuple, ast.Starred, ast.IfExp),
    *(ast.Compare, ast.cmpop, ast.UnaryOp, ast.unaryop, ast.expr_context),
)


class Collisions:
    """Those of one of VMAS's `Environment`s."""

    def __init__(self, simulator: Any) -> None:
        self._world = simulator.world
        kind = type(self._world)
        self._physics = kind._apply_vectorized_enviornment_force.__code__
        self._joints = kind._vectorized_joint_constraints.__code__
        self._sphere = sys.modules["vmas.simulator.core"].Sphere
        members = (each for cls in type(simulator.scenario).__mro__ for each in vars(cls).values())
        codes = [each.__code__ for each in members if type(each) is FunctionType]
        self._penalties = {c: _penalties_in(c) for c in codes if "collides" in c.co_names}

    def methods(self) -> dict[str, Callable[..., Any]]:
        """What the world has in place of its own methods, for one traced step."""
        world, kind = self._world, type(self._world)
        near: dict[frozenset[int], Tensor] = {}  # For the forces of the substep under way.
        asked: dict[CodeType, tuple[range, Tensor]] = {}  # For the lines after a scenario's test.

        def collides(a: Any, b: Any) -> bool:
            caller = sys._getframe(1)
            lines = self._penalties.get(caller.f_code, {}).get(caller.f_lineno)
            if lines is None and caller.f_code is not self._physics:
                return kind.collides(world, a, b)
            if not self._can_collide(a, b):
                return False
            if lines is not None:
                asked[caller.f_code] = lines, _is_near(a, b)
            elif not type(a.shape) is type(b.shape) is self._sphere:  # Those push only if near.
                near[frozenset((id(a), id(b)))] = _is_near(a, b)
            return True

        def update_env_forces(a: Any, f_a: Any, t_a: Any, b: Any, f_b: Any, t_b: Any) -> None:
            is_joint = sys._getframe(1).f_code is self._joints
            flag = None if is_joint else near.pop(frozenset((id(a), id(b))), None)
            if flag is not None:
                f_a, t_a, f_b, t_b = (_if(flag, each) for each in (f_a, t_a, f_b, t_b))
            kind.update_env_forces(world, a, f_a, t_a, b, f_b, t_b)

        def get_distance(*args: Any, **kwargs: Any) -> Tensor:
            caller = sys._getframe(1)
            distance = kind.get_distance(world, *args, **kwargs)
            lines, flag = asked.get(caller.f_code, ((), None))
            if flag is not None and caller.f_lineno in lines:
                return torch.where(flag, distance, torch.nan)
            return distance

        return {each.__name__: each for each in (collides, update_env_forces, get_distance)}

    def _can_collide(self, a: Any, b: Any) -> bool:
        """The part of `World.collides` that does not depend on positions."""
        if not a.collides(b) or not b.collides(a) or a is b:
            return False
        moves = a.movable or a.rotatable or b.movable or b.rotatable
        return moves and {type(a.shape), type(b.shape)} in self._world._collidable_pairs


def _is_near(a: Any, b: Any) -> Tensor:
    reach = a.shape.circumscribed_radius() + b.shape.circumscribed_radius()
    return (torch.linalg.vector_norm(a.state.pos - b.state.pos, dim=-1) <= reach).any()


def _if(flag: Tensor, force: Tensor | int) -> Tensor | int:
    return torch.where(flag, force, 0.0) if isinstance(force, Tensor) else force


def _penalties_in(code: CodeType) -> dict[int, range]:
    """The lines of each `if world.collides(a, b):` that only updates tensors where a is close to b.

    It does nothing if the distance is NaN. They are given by the line of the test.
    """
    if (source := source_of(code)) is None:
        return {}
    found = {}
    for node in ast.walk(source.node):
        if isinstance(node, ast.If) and _is_penalty(node, source.node):
            found[node.lineno] = range(node.body[0].lineno, (node.end_lineno or 0) + 1)
    return found


def _is_penalty(branch: ast.If, function: ast.AST) -> bool:
    test = branch.test
    if branch.orelse or test.end_lineno != branch.lineno or branch.body[0].lineno == branch.lineno:
        return False
    if not (isinstance(test, ast.Call) and isinstance(test.func, ast.Attribute)):
        return False
    if test.func.attr != "collides" or not _is_simple(test.func, *test.args) or test.keywords:
        return False
    measure = f"{ast.unparse(test.func.value)}.get_distance"
    inside = set(ast.walk(branch))
    outside = {n.id for n in ast.walk(function) if isinstance(n, ast.Name) and n not in inside}
    shared = (n.names for n in ast.walk(function) if isinstance(n, ast.Global | ast.Nonlocal))
    outside.update(*shared, (n.arg for n in ast.walk(function) if isinstance(n, ast.arg)))
    distances: set[str] = set()

    def is_distance(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            is_measure = ast.unparse(node.func) == measure and not node.keywords
            return is_measure and _is_simple(*node.args)
        return isinstance(node, ast.Name) and node.id in distances

    def is_harmless(statement: ast.stmt) -> bool:
        match statement:
            case ast.If(test, body, orelse):
                return _is_simple(test) and all(map(is_harmless, body + orelse))
            case ast.Assign([ast.Name(name)], value) if name not in outside:
                if is_distance(value) and statement in branch.body:
                    distances.add(name)
                    return True
                return name not in distances and _is_simple(value)
            case ast.AugAssign(ast.Subscript(table, ast.Compare(left, [order], [right])), _, value):
                is_mask = is_distance(left) and isinstance(order, _ORDERS)
                return is_mask and _is_simple(table, right, value)
        return False

    return all(map(is_harmless, branch.body))


def _is_simple(*nodes: ast.AST) -> bool:
    """Whether these expressions only look things up."""
    return all(isinstance(each, _SIMPLE) for node in nodes for each in ast.walk(node))
