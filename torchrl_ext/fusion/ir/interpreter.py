"""Runs recorded ops with torch. It is the reference against which all generated code is checked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion.ir import dispatcher, schemas
from torchrl_ext.fusion.ir.ops import Buffer, Guard, Op, View, map_views, outcome_of

Resolver = Callable[[View], Tensor]  # Gives the real tensor for a view.


def bind(op: Op, tensor: Resolver) -> Callable[[], object]:
    """A function that runs the op and leaves its results in their buffers."""
    if schemas.only_allocates(op.target):
        return tuple
    results = [None if view is None else tensor(view) for view in op.results]
    call = _call(op, tensor)
    if not any(result is not None for result in results):
        return call
    if len(results) == 1 and results[0] is not None:
        out = results[0]
        if schemas.name_of(op.target) in ("clone", "_to_copy"):
            return partial(out.copy_, call.args[0])
        if (value := schemas.fill_value(op)) is not None:
            return partial(out.fill_, value)
        variant = schemas.out_variant(op.target)
        # An accelerator may lack that overload, and would then run it on the CPU.
        if variant and (out.is_cpu or dispatcher.has_device_kernel(variant[0], out.device.type)):
            return partial(variant[0], *call.args, **call.keywords, **{variant[1]: out})
        return lambda: out.copy_(schemas.flat_results(call())[0])

    def run_and_copy() -> None:
        for result, value in zip(results, schemas.flat_results(call()), strict=True):
            if result is not None:
                result.copy_(value)

    return run_and_copy


def bind_guard(guard: Guard, op: Op, tensor: Resolver) -> Callable[[], Any]:
    """A function that returns the guard's outcome."""
    call = _call(op, tensor)
    if guard.kind == "shape":
        return lambda: tuple(tuple(t.shape) for t in schemas.tensors_in(call()))
    return lambda: outcome_of(call())


def _call(op: Op, tensor: Resolver) -> partial[Any]:
    kwargs = {name: map_views(tensor, value) for name, value in op.kwargs.items()}
    return partial(op.target, *map_views(tensor, op.args), **kwargs)


def allocate(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device=device).untyped_storage()


def as_bytes(storage: torch.UntypedStorage, nbytes: int | None = None) -> Tensor:
    size = storage.nbytes() if nbytes is None else nbytes
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (size,), (1,))


class Scratch:
    """A `Resolver` with which ops can be tried without any effect on their inputs.

    Args:
        ops: The ops. What they make gets new memory, and what they write in place is copied.
        given: Gives the storage of a buffer that exists before them.
        kept: The buffers that are read after the ops. `passed` frees all others.
    """

    def __init__(
        self,
        ops: Iterable[Op],
        given: Callable[[Buffer], torch.UntypedStorage],
        kept: Collection[Buffer] = (),
    ) -> None:
        self._given, self._kept = given, kept
        self._own: dict[Buffer, torch.UntypedStorage] = {}
        self._made: dict[Buffer, int] = {}
        self._last_use: dict[Buffer, Op] = {}
        for op in ops:
            made = self._made
            if op.target is not schemas.RECEIVE:
                made.update((view.buffer, 0) for view in op.results if view is not None)
            for view in (*op.reads, *op.outputs):
                if view.buffer in made:
                    made[view.buffer] = max(made[view.buffer], view.extent)
                    self._last_use[view.buffer] = op
            for buffer in {view.buffer for view in op.writes}:
                if buffer not in made and buffer not in self._own:
                    self._own[buffer] = as_bytes(given(buffer)).clone().untyped_storage()

    def __call__(self, view: View) -> Tensor:
        if not view.numel:
            return view.empty()
        if (own := self._own.get(buffer := view.buffer)) is None and buffer in self._made:
            own = self._own[buffer] = allocate(self._made[buffer], buffer.device)
        return view.over(self._given(buffer) if own is None else own)

    def passed(self, op: Op) -> None:
        """Free the temporaries that no later op uses."""
        for view in (*op.reads, *op.outputs):
            if self._last_use.get(view.buffer) is op and view.buffer not in self._kept:
                self._own.pop(view.buffer, None)


def try_out(
    ops: Sequence[Op], given: Callable[[Buffer], torch.UntypedStorage], results: Iterable[View]
) -> Scratch:
    """Run ops in a `Scratch`, and return that. Of what they make, it keeps only these results."""
    scratch = Scratch(ops, given, {view.buffer for view in results})
    for op in ops:
        bind(op, scratch)()
        scratch.passed(op)
    return scratch
