"""Finds the rule that turns an op into primitives."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from torchrl_ext.fusion import schemas
from torchrl_ext.fusion.ir import Buffer, Op, View
from torchrl_ext.fusion.native import draws, indexing, matmul, pointwise, reductions
from torchrl_ext.fusion.native.call import Call
from torchrl_ext.fusion.native.primitives import C_TYPES, Primitive, Unsupported, is_host

Rule = Callable[[Call], None]

RULES: dict[str, Rule] = {
    **pointwise.RULES,
    **reductions.RULES,
    **indexing.RULES,
    **matmul.RULES,
    **draws.RULES,
}


class Lowering:
    """Lowers the ops that have a rule.

    Args:
        draws: Whether random ops are lowered too.
        after_sizes: Whether ops that follow a size guard are. Each may go to torch later, once
            its sizes are seen to vary, and would then round differently.
    """

    def __init__(self, draws: bool, after_sizes: bool) -> None:
        self.draws, self.after_sizes = draws, after_sizes
        self._serial = itertools.count()

    def lower(self, op: Op, steady: set[Buffer]) -> list[Primitive] | None:
        """The op's primitives, or None if torch has to run it.

        Args:
            op: The op.
            steady: The buffers that stay the same throughout a run.
        """
        views = (*op.reads, *op.outputs)
        if not all(is_host(view.buffer) for view in views):
            return None
        if schemas.only_allocates(op.target):
            return []
        name = schemas.name_of(op.target)
        rule = RULES.get(name) or RULES.get(name.removesuffix("_"))
        if rule is None or not op.outputs or (op.rng is not None and not self.draws):
            return None
        if not all(view.dtype in C_TYPES and view.numel for view in views):
            return None
        arguments: dict[str, Any] = schemas.arguments(op.target, op.args, op.kwargs)
        call = Call(op, name.removesuffix("_"), arguments, steady, self._temporary)
        try:
            rule(call)
        except Unsupported:
            return None
        return call.primitives

    def _temporary(self, dtype: torch.dtype, size: tuple[int, ...], kind: str) -> View:
        name = ("lowered", next(self._serial))
        return View.dense(Buffer(kind, name, torch.device("cpu")), dtype, size)
