"""Runs recorded ops with torch. It is the reference against which all generated code is checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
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
    """

    def __init__(self, ops: Iterable[Op], given: Callable[[Buffer], torch.UntypedStorage]) -> None:
        self._given = given
        self._own: dict[Buffer, torch.UntypedStorage] = {}
        made: dict[Buffer, int] = {}
        for op in ops:
            if op.target is not schemas.RECEIVE:
                made.update((view.buffer, 0) for view in op.results if view is not None)
            for view in (*op.reads, *op.outputs):
                if view.buffer in made:
                    made[view.buffer] = max(made[view.buffer], view.extent)
            for buffer in {view.buffer for view in op.writes} - made.keys() - self._own.keys():
                self._own[buffer] = as_bytes(given(buffer)).clone().untyped_storage()
        self._own.update((buffer, allocate(size, buffer.device)) for buffer, size in made.items())

    def __call__(self, view: View) -> Tensor:
        if not view.numel:
            return view.empty()
        own = self._own.get(view.buffer)
        return view.over(self._given(view.buffer) if own is None else own)


def try_out(ops: Sequence[Op], given: Callable[[Buffer], torch.UntypedStorage]) -> Scratch:
    """Run ops in a `Scratch`, and return that."""
    scratch = Scratch(ops, given)
    for op in ops:
        bind(op, scratch)()
    return scratch
