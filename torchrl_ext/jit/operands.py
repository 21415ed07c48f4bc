"""Turns a `Number` into a tensor where torch takes a scalar."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrl_ext.fusion import tensors_in
from torchrl_ext.jit.arrays import Array
from torchrl_ext.jit.history import Histories
from torchrl_ext.jit.numbers import Number, plain, tensor_of

# These take a tensor without dimensions wherever they take a number.
ELEMENTWISE = {
    *("add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "rtruediv", "true_divide", "pow"),
    *("rpow", "eq", "ne", "lt", "le", "gt", "ge", "lerp", "addcmul", "addcdiv", "where"),
    *("clamp", "clip", "clamp_min", "clamp_max"),
}
SCALED = {"add", "sub", "addcmul", "addcdiv"}
INEXACT = {"pow", "rpow", "lerp", "addcmul", "addcdiv", "uniform", "normal"}
FILLS = {"fill", "masked_fill", "copy", "setitem"}  # Their last argument takes the first's dtype.
# For each function that makes a tensor of a number: the position and the name of that argument.
FACTORIES = {
    **dict.fromkeys(("tensor", "as_tensor", "scalar_tensor"), (0, "data")),
    **dict.fromkeys(("full", "full_like"), (1, "fill_value")),
    "new_tensor": (1, "data"),
    "new_full": (2, "fill_value"),
}


class NumberOperands(TorchFunctionMode):
    """Any other function gets the number's present value, which is a guard.

    Args:
        exact: So does any function that rounds otherwise for a tensor than for a number.
    """

    def __init__(self, exact: bool = False) -> None:
        super().__init__()
        self._exact = exact

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not _has_number((args, *kwargs.values())):
            return func(*args, **kwargs)
        if self._exact and (name.strip("_") in INEXACT or "alpha" in kwargs or "foreach" in name):
            return func(*plain(args), **plain(kwargs))
        if name.startswith("_foreach_"):
            return _foreach(func, name.removeprefix("_foreach_"), args, kwargs)
        return _call(func, name, args, kwargs)


class Operands(NumberOperands):
    """For a function. It also makes a `Number` of each `item()`, and follows gradients.

    Args:
        histories: Is asked before each backward pass.

    Attributes:
        gave_user_a_number: Whether other code than an optimiser's has called `item()`.
    """

    def __init__(self, histories: Histories) -> None:
        super().__init__()
        self._histories, self.gave_user_a_number = histories, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("item", "__format__") and _is_number(args[0], name):
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            self.gave_user_a_number |= not caller.startswith("torch.optim.")
            return Number.read(args[0]) if name == "item" else format(Number.read(args[0]), args[1])
        if name == "lstm" and args[0].is_cpu:
            return _as_cells(func, args, kwargs)
        if name in ("__get__", "__set__", "__delete__") and _is_gradient(func.__self__):
            self._histories.use_gradient(args[0], name == "__get__")
        if name in ("backward", "grad"):
            self._histories.check_backward(tensors_in([args[0], kwargs.get("gradient")]))
        if name in ("as_tensor", "tensor") and args and type(args[0]) is Array:
            return _from_array(name, *args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            # A gathered part is contiguous, and so must give results with the strides of a view's.
            gathers = name == "__setitem__" or args[0].is_contiguous()
            args = args[0], _as_index(args[1], args[0].device if gathers else None), *args[2:]
        if Array in types:
            args = [each.as_operand() if type(each) is Array else each for each in args]
        for keyword in ("alpha", "value") if name.strip("_") in SCALED else ():
            if type(factor := kwargs.get(keyword)) is Tensor and _is_number(factor, keyword):
                kwargs = {**kwargs, keyword: Number.read(factor)}  # As a learning rate may be.
        return super().__torch_function__(func, types, args, kwargs)


def _from_array(name: str, array: Array, dtype: Any = None, device: Any = None, **more: Any) -> Any:
    is_copy = name == "tensor" or array.kind is not np.ndarray
    device = device or torch.get_default_device()
    made = array.tensor.detach().to(device, dtype or array.tensor.dtype, copy=is_copy)
    return made.requires_grad_(more.get("requires_grad", False))


def _as_index(index: Any, device: torch.device | None) -> Any:
    """Arrays become tensors and, given a device, so do ints that change."""
    if type(index) is tuple:
        return tuple(_as_index(each, device) for each in index)
    if type(index) is Array:
        return index.tensor if index.kind is np.ndarray else _as_index(index.as_operand(), device)
    if type(index) is Number and index.kind is int and device is not None:
        return index.tensor.to(device)
    if type(index) is slice and type(index.start) is type(index.stop) is Number:
        return slice(_as_index(index.start, device), _as_index(index.stop, device), index.step)
    return index


def _as_cells(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """oneDNN's layer hands its backward pass a workspace that no replay can make."""
    library: Any = torch.backends.mkldnn
    enabled, library.enabled = library.enabled, False
    try:
        return func(*plain(args), **plain(kwargs))
    finally:
        library.enabled = enabled


def _is_gradient(descriptor: object) -> bool:
    return getattr(descriptor, "__name__", None) in ("grad", "_grad")


def _is_number(tensor: Tensor, name: str) -> bool:
    alone = tensor.numel() == 1 if name == "item" else type(tensor) is Tensor and not tensor.ndim
    return alone and tensor.dtype is not torch.bool and not tensor.is_complex()


def _has_number(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_has_number, value))
    if type(value) is slice:
        return _has_number((value.start, value.stop, value.step))
    return type(value) is Number


def _foreach(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """One op for each tensor, as no `_foreach_` op takes a tensor for each of its numbers."""
    stem = name.removesuffix("_")
    packed = stem in ("addcmul", "addcdiv") and isinstance([*args, None][3], Tensor)
    if stem not in ELEMENTWISE or packed or kwargs.keys() - {"alpha", "value"}:
        return func(*plain(args), **plain(kwargs))
    results = []
    for i in range(len(next(each for each in args if type(each) in (list, tuple)))):
        row = [each[i] if type(each) in (list, tuple) else each for each in args]
        options = {**kwargs}
        if stem in ("addcmul", "addcdiv") and row[3:]:
            options["value"] = row.pop()
        single = torch.pow if name == "pow" else getattr(Tensor, name)
        results.append(_call(single, name, row, options))
    return args[0] if name.endswith("_") else tuple(results)


def _call(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs, stem = list(args), dict(kwargs), name.strip("_")
    if name in FACTORIES:
        position, keyword = FACTORIES[name]
        holder: Any
        holder, key = (args, position) if position < len(args) else (kwargs, keyword)
        if type(number := holder[key]) is Number and not kwargs.get("requires_grad"):
            holder[key] = number.kind()
            if _holds_any((made := func(*plain(args), **plain(kwargs))).dtype, number):
                return made.copy_(number.tensor)
            holder[key] = number
    elif stem in FILLS and type(args[-1]) is Number and _holds_any(args[0].dtype, args[-1]):
        args[-1] = args[-1].tensor.to(args[0].dtype).to(args[0].device)
    elif name == "broadcast_tensors":  # A distribution takes a stand-in for a tensor.
        like = next((each for each in args if isinstance(each, Tensor)), torch.empty(0))
        if like.is_floating_point():
            args = [n.tensor.to(like) if type(n) is Number else n for n in args]
    elif name in ("uniform_", "normal_") and _is_ordinary_draw(name, args, kwargs):
        tensor, first, second = args
        scale = second - first if name == "uniform_" else second
        scaled = _call(Tensor.mul_, "mul_", (func(tensor, **kwargs), scale), {})
        return _call(Tensor.add_, "add_", (scaled, first), {})
    elif stem in ELEMENTWISE and "rounding_mode" not in kwargs:
        _make_operands(stem, args, kwargs)
    elif name.startswith("_fused_") and type(kwargs.get("lr")) is Number:
        kwargs["lr"] = kwargs["lr"].tensor.float().to(args[0][0].device)
    return func(*plain(args), **plain(kwargs))


def _is_ordinary_draw(name: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether it is a standard draw, scaled and shifted. For other bounds, torch raises."""
    if len(args) != 3 or kwargs.keys() - {"generator"} or args[0].dtype is not torch.float32:
        return False
    return bool(args[2] >= (args[1] if name == "uniform_" else 0))


def _make_operands(stem: str, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Replace numbers by tensors that promote as the numbers would."""
    values = [*args[stem == "where" :], *kwargs.values()]
    like = next((each for each in values if isinstance(each, Tensor)), None)
    if like is None or (like.itemsize < 4 and like.is_floating_point() and not like.ndim):
        return
    numbers = [each for each in values if type(each) is Number]
    if not all(_holds_any(torch.result_type(like, each.kind()), each) for each in numbers):
        return
    if "pow" in stem and not like.is_floating_point():  # A negative exponent raises.
        return

    def operand(value: Any) -> Any:
        if type(value) is not Number:
            bound = stem.startswith("cl") and type(value) in (int, float)  # All tensors, or none.
            return operand(Number(tensor_of(value), type(value))) if bound else value
        dtype = torch.result_type(like, value.kind())
        # torch computes with halves in float32, and does not round a number to their precision.
        dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        return value.tensor.to(dtype).to(like.device)

    for keyword in ("alpha", "value"):
        if type(kwargs.get(keyword)) is Number and args[1:]:
            scaled = args[1] if type(args[1]) is Number or isinstance(args[1], Tensor) else None
            factor = kwargs.pop(keyword)
            args[1] = args[1] * factor if scaled is None else operand(scaled) * operand(factor)
    args[:] = map(operand, args)
    kwargs.update({key: operand(v) for key, v in kwargs.items() if key not in ("alpha", "value")})


def _holds_any(dtype: torch.dtype, number: Number) -> bool:
    """Whether no value of the number wraps around or raises, where a cast would do neither."""
    return dtype.is_floating_point or (dtype is torch.int64 and number.kind is int)
