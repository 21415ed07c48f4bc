"""Writes ops for code that runs whether or not Python would have reached it."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import torch

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Buffer, Op, View, on_cpu

aten = torch.ops.aten

# A device stops for good on a bad index or probability. Where an op runs although Python would
# not have reached it, these arguments are replaced by a harmless value.
_HARMLESS = {"index": 0, "indices": 0, "target": 0}
_HARMLESS_SELF = {"multinomial": 1, "bernoulli": 0, "poisson": 0, "one_hot": 0, "_assert_async": 1}


class Emitter:
    """Collects a list of ops for one device, in `ops`. Its temporaries are named after `tag`."""

    def __init__(self, device: torch.device, tag: str) -> None:
        self.device, self._tag = device, tag
        self.ops: list[Op] = []
        self._serial = itertools.count()

    def emit(self, target: Any, like: View, *args: Any, device: Any = None) -> View:
        """Append an op whose result has the dtype and size of `like`, and return that result."""
        buffer = Buffer("temp", (self._tag, next(self._serial)), device or self.device)
        result = View.dense(buffer, like.dtype, like.size)
        self.ops.append(Op(target, args, results=(result,)))
        return result

    def full(self, like: View, value: bool | int | float) -> View:
        result = self.emit(aten.full.default, like, like.size, value)
        self.ops[-1].kwargs = {"dtype": like.dtype, "device": self.device}
        return result

    def both(self, left: View | None, flag: View, value: bool) -> View:
        """`left and flag == value`, where None stands for true."""
        flag = flag._replace(size=(), stride=())
        # Copied even where it need not be negated, as the step may write it later.
        right = self.emit(aten.clone.default if value else aten.logical_not.default, flag, flag)
        return right if left is None else self.emit(aten.logical_and.default, flag, left, right)

    def select(self, flag: View, chosen: View, other: View) -> View:
        """`chosen if flag else other`."""
        return (
            chosen if chosen == other else self.emit(aten.where.self, chosen, flag, chosen, other)
        )

    def put(self, target: View, source: View) -> None:
        self.ops.append(Op(aten.copy_.default, (target, source), writes=(target,)))

    def append(self, op: Op, reached: View | None) -> None:
        """Append an op that means something only where `reached` holds."""
        name = schemas.name_of(op.target).removesuffix("_")
        if reached is not None and not any(map(self._left_to_the_host, op.outputs)):
            args = list(op.args)
            names = list(schemas.arguments(op.target, op.args, op.kwargs))
            for i, argument in enumerate(names[: len(args)]):
                safe = _HARMLESS_SELF.get(name) if argument == "self" else _HARMLESS.get(argument)
                if safe is not None and args[i] not in op.writes:
                    args[i] = self._disarmed(args[i], reached, safe)
            op = replace(op, args=tuple(args))
        self.ops.append(op)

    def _left_to_the_host(self, view: View) -> bool:
        return on_cpu(view.buffer) and view.buffer.device != self.device

    def _disarmed(self, value: Any, reached: View, safe: int) -> Any:
        if type(value) is tuple:
            return tuple(self._disarmed(v, reached, safe) for v in value)
        if not isinstance(value, View) or self._left_to_the_host(value):
            return value
        unreached = self.emit(aten.logical_not.default, reached, reached)
        return self.emit(aten.masked_fill.Scalar, value, value, unreached, safe)
