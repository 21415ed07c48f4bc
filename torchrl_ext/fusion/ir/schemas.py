"""What aten's schemas and tags say about an op. Uses torch's private `_schema`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion.ir.ops import Op, View

RECEIVE = "receive"  # The target of the op that stands for the arrival of a callback's result.
OWN_OPS = "torchrl_ext"  # The namespace of this package's ops, which keep no state.

# These update their running statistics without saying so in their schema.
_BATCH_NORMS = {
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"),
    *("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
}
# These work in the `reserve` that their forward op left, also without saying so.
_RNN_BACKWARDS = {"_cudnn_rnn_backward", "miopen_rnn_backward"}
# Attention's results for its backward op, which are left as they were allocated without dropout.
_DROPOUT_RESULTS = {"philox_seed", "philox_offset", "rng_state", "unused", "debug_attn_mask"}
# C++ reads tensors of these names straight from memory, to choose sizes or which ops to run. No tag
# says so. A test goes through all of aten's schemas for more.
SIZE_ARGUMENTS = {
    *("batch_sizes", "lengths", "input_lengths", "target_lengths", "tensor_indices_or_sections"),
    *("shape", "nested_size", "sobolstate"),
}
_SIZED_BY_OFFSETS = {"_padded_dense_to_jagged_forward"}


@functools.cache
def name_of(target: Any) -> str:
    """The name without namespace or overload: "add_" for `aten.add_.Tensor`."""
    return target if target is RECEIVE else target._schema.name.partition("::")[2]


def arguments(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument but the `out=` ones, by name, in order, with defaults filled in."""
    return {
        name: args[i] if i < len(args) else kwargs.get(name, default)
        for i, name, default in _parameters(target)
    }


@functools.cache
def _parameters(target: Any) -> list[tuple[int, str, Any]]:
    """The place, the name and the default of each."""
    found = []
    for i, argument in enumerate(target._schema.arguments):
        if not argument.is_out:
            default = argument.default_value
            default = tuple(default) if isinstance(default, list) else default
            found.append((i, argument.name, default))
    return found


def written(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a call changes."""
    if name_of(target) in _BATCH_NORMS:
        named = arguments(target, args, kwargs)
        if named.get("training", True):
            return list(tensors_in([named["running_mean"], named["running_var"]]))
    if name_of(target) in _RNN_BACKWARDS:
        return [arguments(target, args, kwargs)["reserve"]]
    if not target._schema.is_mutable or only_reshapes(target):
        return []
    values = [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(target._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return list(tensors_in(values))


def read_as_sizes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among `SIZE_ARGUMENTS`, in a call of any op or function of this name."""
    places = _size_arguments(name)
    values = [args[i] if i < len(args) else kwargs.get(argument) for i, argument in places]
    return [tensor for tensor in tensors_in(values) if not tensor.is_floating_point()]


@functools.cache
def _size_arguments(name: str) -> set[tuple[int, str]]:
    return {
        (i, argument.name)
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        for i, argument in enumerate(schema.arguments)
        if argument.name in SIZE_ARGUMENTS and "Tensor" in str(argument.type)
    }


def draws_from_own_state(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call belongs to a recurrent network whose dropout a library draws by itself."""
    if name_of(target).endswith("init_dropout_state"):
        return True
    if _dropout_state_place(target) is None:
        return False
    named = arguments(target, args, kwargs)
    return bool(named["train"] and named["dropout"])


def without_dropout_state(target: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Once that state exists, torch also passes it to networks that have no use for it."""
    place = _dropout_state_place(target)
    return args if place is None else (*args[:place], None, *args[place + 1 :])


@functools.cache
def _dropout_state_place(target: Any) -> int | None:
    names = [argument.name for argument in target._schema.arguments]
    return names.index("dropout_state") if "dropout_state" in names else None


def writes_at_indices(target: Any) -> bool:
    return any(a.name in ("index", "indices") for a in target._schema.arguments)


def only_reshapes(target: Any) -> bool:
    return torch.Tag.inplace_view in target.tags


def only_allocates(target: Any) -> bool:
    return target is RECEIVE or name_of(target).removeprefix("new_").startswith("empty")


def workspaces(op: Op) -> set[View]:
    """The outputs that only a library can read, and of which it need not write every byte.

    Two runs of the op may differ in them, so no check compares them. Most are raw bytes beside
    floating-point results, such as cuDNN's `reserve`.
    """
    if len(op.outputs) < 2 or op.target is RECEIVE or name_of(op.target).startswith("_foreach_"):
        return set()
    returns = zip(op.target._schema.returns, op.results, strict=False)
    found = {view for result, view in returns if view and result.name in _DROPOUT_RESULTS}
    if any(view.dtype.is_floating_point for view in op.outputs):
        found.update(view for view in op.outputs if view.dtype is torch.uint8)
    return found


def fill_value(op: Op) -> bool | int | float | None:
    """The number that an op such as `zeros` or `full_like` fills its result with."""
    name = name_of(op.target).removeprefix("new_").removesuffix("_like")
    if op.writes or name not in ("zeros", "ones", "full", "scalar_tensor"):
        return None
    named = arguments(op.target, op.args, op.kwargs)
    return named.get("fill_value", named.get("s", int(name == "ones")))


def converts_a_number(target: Any, args: tuple[Any, ...]) -> bool:
    """`vmap` casts the tensor that wraps a Python number, and a mode is shown only the number."""
    return target is torch.ops.aten._to_copy.default and not isinstance(args[0], Tensor)


def sizes_depend_on_values(op: Op) -> bool:
    if name_of(op.target) == "index":
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in op.args[1])
    if name_of(op.target) == "one_hot":
        return False
    tagged = torch.Tag.dynamic_output_shape in op.target.tags
    return tagged or name_of(op.target) in _SIZED_BY_OFFSETS


@functools.cache
def out_variant(target: Any) -> tuple[Any, str] | None:
    """The overload that writes the op's one result into a given tensor, and that argument."""
    plain = _signature(target._schema.arguments)
    if any(name == "reduction" for name, _ in plain):
        return None  # A loss first writes all its terms there, beyond the one element.
    packet = target.overloadpacket
    for name in packet.overloads():
        overload = getattr(packet, name)
        outs = [a for a in overload._schema.arguments if a.is_out]
        others = _signature(a for a in overload._schema.arguments if not a.is_out)
        if len(outs) == 1 and str(outs[0].type) == "Tensor" and others == plain:
            # A generated overload only makes a new tensor and copies it.
            return None if torch.Tag.generated in overload.tags else (overload, outs[0].name)
    return None


@functools.cache
def functional_variant(target: Any) -> Any:
    """For an elementwise in-place op, the overload that returns a new tensor instead; else None."""
    name = name_of(target)
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    if packet is None or torch.Tag.pointwise not in target.tags:
        return None
    plain = _signature(target._schema.arguments)
    overloads = (getattr(packet, each) for each in packet.overloads())
    return next((o for o in overloads if _signature(o._schema.arguments) == plain), None)


@functools.cache
def generator_variant(target: Any) -> Any:
    """The overload of a random op that also takes `generator=`; None if it has none."""
    plain = [each for each in _signature(target._schema.arguments) if each[0] != "generator"]
    packet = target.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        parameters = overload._schema.arguments
        others = [each for each in parameters if not (each.name == "generator" and each.kwarg_only)]
        if len(others) < len(parameters) and _signature(others) == plain:
            return overload
    return None


def _signature(parameters: Iterable[Any]) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in parameters]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def flat_results(result: Any) -> list[Any]:
    if isinstance(result, list | tuple) and not isinstance(result, View):
        return [item for part in result for item in flat_results(part) or [None]]
    return [] if result is None else [result]
