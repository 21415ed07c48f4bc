"""Random numbers. The samplers' own code is read, down to these two draws."""

from __future__ import annotations

import math
import random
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
from torchrl_ext.envs.compiled.python.heap import Varies, real_of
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


@rule(stand_ins.require_no_seed)
def _require_no_seed(seed: Any) -> None:
    if seed is not None:
        refuse(
            "This seeds a generator within step or reset, so that its draws repeat. Draw what is "
            "fixed in __init__, and all else from self.np_random."
        )


@dataclass(eq=False)
class Seeded(Symbolic):
    """A real generator with a constant seed. As long as all envs draw alike, it gives constants."""

    generator: Any
    birth: Node
    type = np.random.Generator


def _seeded(make: Any, *seed: Any) -> Seeded:
    if len(seed) != 1 or not isinstance(seed[0], int | np.integer):
        refuse(
            "This makes a generator whose seed is not a constant. Draw from self.np_random, or "
            "from a generator that is made in __init__."
        )
    return Seeded(flow.really(make, *seed), now().path)


rule(stand_ins.seeded)(partial(_seeded, np.random.default_rng))
for _kind in (np.random.RandomState, random.Random):
    rule(_kind)(partial(_seeded, _kind))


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
        refuse("The draws of this seeded generator differ from env to env. Use self.np_random.")

    return Rule(draw)


@rule(stand_ins.unsupported)
def _unsupported(name: str) -> None:
    refuse(f"There is no rule for the draw {name}. Build it from uniform, normal or integers.")
