"""Random numbers. The samplers' own code is read, down to these two draws."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.dispatch import rule
from torchrl_ext.envs.compiled.python.objects import Array
from torchrl_ext.envs.compiled.python.values import number
from torchrl_ext.envs.compiled.rules.arrays import with_constants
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


@rule(stand_ins.unsupported)
def _unsupported(name: str) -> None:
    refuse(f"There is no rule for the draw {name}. Build it from uniform, normal or integers.")
