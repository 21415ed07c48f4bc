"""Random numbers. The samplers' own code is read, down to these two draws."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.dispatch import Rule, Symbolic, method, rule
from torchrl_ext.envs.compiled.python.heap import Varies, known, real_of
from torchrl_ext.envs.compiled.python.objects import Array, List
from torchrl_ext.envs.compiled.python.values import number
from torchrl_ext.envs.compiled.rules.arrays import with_constants
from torchrl_ext.envs.compiled.rules.constants import on_constants
from torchrl_ext.envs.compiled.samplers import Stream, stand_ins


def _draw(op: str, stream: Any, shape: Any = None) -> Any:
    def one(sizes: Any) -> Any:
        context, (size,) = now(), sizes
        count = 1 if size is None else math.prod(size)
        node = build.draw(op, build.apply("add", context.counter, build.constant(np.arange(count))))
        used = build.select(context.path, build.constant(count), build.constant(0))
        context.counter = build.apply("add", context.counter, used)
        if size is None:
            return number(node, int if op == "bits" else float)
        return Array.of(node, node.dtype, size)

    return with_constants((shape,), one)


rule(Stream.bits)(partial(_draw, "bits"))
rule(Stream.unit)(partial(_draw, "unit"))


class Seed(Symbolic):
    """The argument of the first reset. It can seed a generator, but has no value to read."""

    type = int


method(Seed, "__bool__")(lambda seed: True)
method(Seed, "__int__")(lambda seed: seed)


@method(Seed, "__add__", "__radd__")
def _with_offset(seed: Seed, offset: Any) -> Any:
    return seed if type(offset) is int and 0 <= offset < stand_ins.MAX_OFFSET else NotImplemented


@rule(stand_ins.is_fresh)
def _is_fresh(seed: Any) -> Any:
    return flow.each(lambda each: known(each) is None or isinstance(each, Seed), seed)


@rule(stand_ins.require_fresh)
def _require_fresh(seed: Any) -> None:
    if _is_fresh(seed) is not True:
        refuse(
            "This seeds a generator with something other than the seed that reset gets. Draw "
            "what is fixed in __init__, and all else from self.np_random."
        )


@dataclass(eq=False)
class Seeded(Symbolic):
    """A real generator with a constant seed. As long as all envs draw alike, it gives constants."""

    generator: Any
    birth: Node
    type = np.random.Generator


@rule(stand_ins.seeded)
def _seeded(kind: str, seed: Any) -> Seeded:
    if not isinstance(seed, int | np.integer):
        refuse(
            "This makes a generator whose seed is not a constant. Draw from self.np_random, or "
            "from a generator that is made in __init__."
        )
    return Seeded(flow.really(stand_ins.seeded, kind, seed), now().path)


@method(Seeded, "__getattr__")
def _constant_draw(seeded: Seeded, name: str) -> Rule:
    def draw(*args: Any, **kwargs: Any) -> Any:
        function = flow.really(getattr, seeded.generator, name)
        with suppress(Varies):
            if flow.covers(seeded.birth) and name != "shuffle":
                return on_constants(function, *args, **kwargs)
            if flow.covers(seeded.birth) and isinstance(items := args[0], List):
                function(order := list(range(len(real_of(items)))))
                return items.replace([items.items[i] for i in order])
        refuse("There is no rule for this draw from a constant seed. Use self.np_random.")

    return Rule(draw)


@rule(stand_ins.unsupported)
def _unsupported(name: str) -> None:
    refuse(f"There is no rule for the draw {name}. Build it from uniform, normal or integers.")
