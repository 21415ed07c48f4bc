"""Rules for ops that work element by element, and for those that only fill or copy."""

from __future__ import annotations

from functools import partial

import torch

from torchrl_ext.fusion.backends.cpp.call import Call, Rule, require
from torchrl_ext.fusion.backends.cpp.primitives import Map, Operand, narrow, unsqueeze
from torchrl_ext.fusion.backends.cpp.saturation import saturation_point
from torchrl_ext.fusion.ir.ops import View

# In each expression, {0} and so on are the arguments in the order of the op's schema.
ARITHMETIC = {
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "rx::abs({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "sgn": "({0} > 0) - ({0} < 0)",
    "maximum": "rx::max({0}, {1})",
    "minimum": "rx::min({0}, {1})",
    "clamp_min": "rx::max({0}, {1})",
    "clamp_max": "rx::min({0}, {1})",
    "hardtanh": "rx::min(rx::max({0}, {1}), {2})",
    "relu": "{0} < 0 ? 0 : {0}",
    "remainder": "rx::remainder({0}, {1}, fault)",
    "addcmul": "{0} + {3} * {1} * {2}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
}
FLOATING = {
    **{
        name: f"rx::{name}({{0}})"
        for name in (
            *("exp", "expm1", "log", "log1p", "sqrt", "tan", "sigmoid"),
            *("asin", "acos", "atan", "atanh", "floor", "ceil", "trunc", "round"),
        )
    },
    "sin": "rx::sin({0}, fault)",
    "cos": "rx::cos({0}, fault)",
    "atan2": "rx::atan2({0}, {1})",
    "logaddexp": "{0} == {1} && rx::abs({0}) == __builtin_inf() ? {0} : "
    "rx::max({0}, {1}) + rx::log1p(rx::exp(-rx::abs({0} - {1})))",
    "fmod": "rx::fmod({0}, {1})",
    "reciprocal": "1 / {0}",
    "rsqrt": "1 / rx::sqrt({0})",
    "addcdiv": "{0} + {3} * {1} / {2}",
    "lerp": "rx::abs({2}) < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1 - {2})",
    "silu": "{0} * rx::sigmoid({0})",
    "leaky_relu": "{0} > 0 ? {0} : {0} * {1}",
    "softplus": "{0} * {1} > {2} ? {0} : rx::log1p(rx::exp({0} * {1})) / {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "silu_backward": "{0} * rx::sigmoid({1}) * (1 + {1} * (1 - rx::sigmoid({1})))",
    "softplus_backward": "{1} * {2} > {3} ? {0} : {0} * rx::softplus_slope({1} * {2})",
    "elu_backward": "{5} > 0 ? {0} * {2} : {0} * {3} * "
    "({4} ? {5} + {1} * {2} : {1} * {2} * rx::exp({5} * {3}))",
}
# With the function whose `saturation_point` takes the place of LIMIT. A bare expm1 reaches -1 at
# -16.98, and torch's at -16.64: Adam's bias correction passes through there, so moving it would
# change the weights of every run.
SATURATING = {
    **{name: (name, f"rx::{name}({{0}}, LIMIT)") for name in ("tanh", "erf")},
    "elu": ("expm1", "{0} > 0 ? {0} * {2} : rx::expm1({0} * {3}, LIMIT) * ({1} * {2})"),
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
LOGICAL = {
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_xor": "{0} ^ {1}",
    "logical_not": "!{0}",
}
POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "rx::sqrt({0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}
CONSTANTS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
}


def _common_dtype(*operands: Operand) -> torch.dtype:
    def stand_in(operand: Operand) -> object:
        if not isinstance(operand, View):
            return operand
        return torch.empty((0,) * bool(operand.size), dtype=operand.dtype, device="cpu")

    return torch.result_type(*map(stand_in, operands))  # type: ignore[call-overload]


def _compute_dtype(call: Call) -> torch.dtype:
    """The dtype of the result, unless that goes into a given tensor of a narrower dtype."""
    dtype = call.out.dtype
    if call.op.writes:
        require(all(torch.promote_types(view.dtype, dtype) == dtype for view in call.op.reads))
        require(dtype == call.op.reads[0].dtype)
    return dtype


def _apply(expression: str, floating: bool, call: Call) -> None:
    operands = list(call.arguments.values())
    require(f"{{{len(operands) - 1}}}" in expression and f"{{{len(operands)}}}" not in expression)
    require(call.out.dtype.is_floating_point or not floating)
    call.map(call.out, expression, *operands, dtype=_compute_dtype(call))


def _saturate(call: Call) -> None:
    function, expression = SATURATING[call.name]
    _apply(expression.replace("LIMIT", saturation_point(function, call.out.dtype)), True, call)


def _compare(call: Call) -> None:
    left, right = call["self"], call["other"]
    require(isinstance(right, Operand))
    dtype = _common_dtype(left, right)
    if type(right) is int and not dtype.is_floating_point:
        require(dtype is torch.int64 or 0 <= right <= 127)
    call.map(call.out, f"{{0}} {COMPARISONS[call.name]} {{1}}", left, right, dtype=dtype)


def _logical(call: Call) -> None:
    call.map(call.out, LOGICAL[call.name], *call.arguments.values(), dtype=torch.bool)


def _invert(call: Call) -> None:
    call.map(call.out, "!{0}" if call["self"].dtype is torch.bool else "~{0}", call["self"])


def _classify(call: Call) -> None:
    test = "{0} != {0}" if call.name == "isnan" else "rx::abs({0}) == __builtin_inf()"
    call.map(call.out, test, call["self"])


def _divide(call: Call) -> None:
    mode = "floor" if call.name == "floor_divide" else call.arguments.get("rounding_mode")
    require((mode is None) == call.out.dtype.is_floating_point and mode != "trunc")
    expression = "rx::floor_divide({0}, {1}, fault)" if mode else "{0} / {1}"
    call.map(call.out, expression, call["self"], call["other"], dtype=_compute_dtype(call))


def _power(call: Call) -> None:
    base, exponent, dtype = call["self"], call["exponent"], _compute_dtype(call)
    require(dtype.is_floating_point or exponent in (1, 2, 3))
    if not isinstance(exponent, View) and exponent in POWERS:
        call.map(call.out, POWERS[exponent], base, dtype=dtype)
    else:
        call.map(call.out, "rx::pow({0}, {1})", base, exponent, dtype=dtype)


def _clamp(call: Call) -> None:
    expression, operands = "{0}", [call["self"]]
    for bound, function in (("min", "rx::max"), ("max", "rx::min")):
        if call[bound] is not None:
            expression = f"{function}({expression}, {{{len(operands)}}})"
            operands.append(call[bound])
    call.map(call.out, expression, *operands, dtype=_compute_dtype(call))


def _where(call: Call) -> None:
    if call.name == "where":
        operands = call["condition"], call["self"], call["other"]
    else:
        operands = call["mask"], call["value"], call["self"]
    if call.out.dtype is torch.bool:  # g++ does not vectorise a select of bools.
        call.map(call.out, "({0} & {1}) | (!{0} & {2})", *operands, dtype=torch.bool)
    else:
        call.map(call.out, "{0} ? {1} : {2}", *operands)


def _copy(call: Call) -> None:
    call.map(call.out, "{0}", call["src" if call.name == "copy" else "self"])


def _fill(call: Call) -> None:
    named = (
        call.arguments[name] for name in ("fill_value", "value", "s") if name in call.arguments
    )
    call.map(call.out, "{0}", next(named, CONSTANTS.get(call.name)))  # type: ignore[arg-type]


def _join(call: Call) -> None:
    dim, start, group = call["dim"] % len(call.out.size), 0, object()
    for part in call["tensors"]:
        part = unsqueeze(part, dim) if call.name == "stack" else part
        target = narrow(call.out, dim, start, part.size[dim])
        call.primitives.append(Map(target, "{0}", (part,), group=group))
        start += part.size[dim]


def _roll(call: Call) -> None:
    require(len(call["dims"]) == 1)
    dim = call["dims"][0] % len(call.out.size)
    length = call.out.size[dim]
    shift = call["shifts"][0] % length
    for target, source, count in ((shift, 0, length - shift), (0, length - shift, shift)):
        if count:
            part = narrow(call["self"], dim, source, count)
            call.map(narrow(call.out, dim, target, count), "{0}", part)


RULES: dict[str, Rule] = {
    **{name: partial(_apply, expression, False) for name, expression in ARITHMETIC.items()},
    **{name: partial(_apply, expression, True) for name, expression in FLOATING.items()},
    **dict.fromkeys(SATURATING, _saturate),
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(LOGICAL, _logical),
    **dict.fromkeys(("isnan", "isinf"), _classify),
    **dict.fromkeys(("div", "floor_divide"), _divide),
    **dict.fromkeys(("where", "masked_fill"), _where),
    **dict.fromkeys(("clone", "_to_copy", "copy"), _copy),
    **dict.fromkeys((*CONSTANTS, "full", "full_like", "new_full", "fill", "scalar_tensor"), _fill),
    **dict.fromkeys(("cat", "stack"), _join),
    "bitwise_not": _invert,
    "pow": _power,
    "clamp": _clamp,
    "roll": _roll,
}
