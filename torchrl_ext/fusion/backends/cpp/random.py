"""Rules for random ops. They take the same numbers from the generator as torch's CPU kernels."""

from __future__ import annotations

import torch

from torchrl_ext.fusion.backends.cpp.call import Call, Rule, require
from torchrl_ext.fusion.backends.cpp.primitives import Split, unsqueeze
from torchrl_ext.fusion.backends.cpp.reductions import arg_best
from torchrl_ext.fusion.ir.ops import View

STATE_BYTES = 5056  # Of the serialised CPU generator that random.h describes.


def _draw(call: Call, function: str, out: View, *scalars: float) -> View:
    assert call.op.rng is not None
    require(out.contiguous)
    state = View.dense(call.op.rng, torch.uint8, (STATE_BYTES,))
    more = [f"s[{i}]" for i in range(len(scalars))]
    arguments = ", ".join(["*(rx::Generator *)$1", "$0", str(out.numel), *more])
    body = f"fault |= rx::{function}({arguments});"
    call.code(body, (out, state), scalars=tuple(map(float, scalars)))
    return out


def _uniform(call: Call) -> None:
    require(call.out.dtype is torch.float32)
    _draw(call, "uniform", call.out, call.arguments.get("from", 0), call.arguments.get("to", 1))


def _normal(call: Call) -> None:
    mean, std, out = call.arguments.get("mean", 0), call.arguments.get("std", 1), call.out
    require(out.dtype is torch.float32 and out.contiguous)
    if not isinstance(mean, View) and not isinstance(std, View):
        _draw(call, "normal", out, mean, std)
        return
    noise = _draw(call, "normal", call.temporary(out.dtype, out.size), 0, 1)
    call.map(out, "(fault |= !({1} >= 0), {0} * {1} + {2})", noise, std, mean, dtype=out.dtype)


def _exponential(call: Call) -> None:
    require(call.out.dtype is torch.float32)
    _draw(call, "exponential", call.out, call["lambd"])


def _integers(call: Call) -> None:
    low, high = call.arguments.get("low", 0), call["high"]
    require(type(high) is int and high - low < 1 << 24 and abs(low) < 1 << 24)
    require(call.out.dtype in (torch.int64, torch.int32))
    _draw(call, "integers", call.out, low, high)


def _bernoulli(call: Call) -> None:
    chances = call["self"]
    require(len(call.arguments) == 2 and chances.dtype is torch.float32 and chances.contiguous)
    noise = _draw(call, "uniform", call.temporary(torch.float32, chances.size), 0, 1)
    call.map(call.out, "(fault |= !(({1} >= 0) & ({1} <= 1)), {0} < {1})", noise, chances)


def _check_weights(weights: View) -> str:
    return "fault |= rx::bad_weights<{}, {}>($0);".format(*weights.size)


def _multinomial(call: Call) -> None:
    weights, out = call["self"], call.out
    require(call["num_samples"] == 1 and weights.dtype is torch.float32 and weights.contiguous)
    if len(weights.size) == 1:
        weights, out = unsqueeze(weights, 0), unsqueeze(out, 0)
    call.code(_check_weights, (), weights, splits=[Split((0,))], cycles=weights.numel)
    noise = _draw(call, "exponential", call.temporary(torch.float32, weights.size), 1)
    scores = call.map(call.temporary(torch.float32, weights.size), "{0} / {1}", weights, noise)
    arg_best(call, out, scores, 1, ">")


RULES: dict[str, Rule] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal"), _normal),
    **dict.fromkeys(("randint", "randint_like"), _integers),
    "exponential": _exponential,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
