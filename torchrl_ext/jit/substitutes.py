"""Functions of the libraries that a step calls in another form, with the same results.

They are replaced only in a rehearsal, and the audit holds them against the originals, strides too.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor

from torchrl_ext.fusion import is_library
from torchrl_ext.jit import recurrent
from torchrl_ext.jit.numbers import Number, plain
from torchrl_ext.jit.services import is_inside_function, is_rehearsing
from torchrl_ext.scan import scan
from torchrl_ext.switches import SharedSwitch

_FUNCTIONAL = "torchrl.objectives.value.functional"


def _discounted(values: Tensor, done: Tensor, factor: Any, contain_nan: bool = True) -> Tensor:
    """Sums over the rest of each episode. Time is the last dimension but one."""
    decay = (~done).to(values.dtype) * factor
    return scan(values.mT.flip(-1), decay.mT.flip(-1), contain_nan).flip(-1).contiguous().mT


def _gae(
    reward: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: Any,
    lmbda: Any,
    thr: float = 0,
) -> tuple[Tensor, Tensor]:
    errors = reward + gamma * (next_state_value * ~terminated) - state_value
    advantage = _discounted(errors, done, gamma * lmbda)
    return advantage, advantage + state_value


def _looped_gae(
    gamma: Any, lmbda: Any, *values: Tensor, time_dim: int = -2, **flags: Tensor
) -> tuple[Tensor, Tensor]:
    """TorchRL's default loops over time, which would be thousands of ops for a long rollout."""
    tensors = [*values, *map(flags.get, ("done", "terminated"))]
    shapes = {getattr(each, "shape", ()) for each in tensors}
    varying = any(isinstance(each, Tensor) and each.numel() > 1 for each in (gamma, lmbda))
    mixed = len(shapes) > 1 or len({each.dtype for each in values}) > 1
    if varying or mixed or len(values) != 3 or values[0].ndim < 2:
        original = sys.modules[_FUNCTIONAL].generalized_advantage_estimate
        return original(gamma, lmbda, *values, time_dim=time_dim, **flags)
    value, following, reward, done, terminated = (
        t.transpose(time_dim, -2) for t in tensors if t is not None
    )
    errors = reward + gamma * (following * ~terminated) - value
    advantage = _discounted(errors, done, gamma * lmbda, contain_nan=False).contiguous()
    return advantage.transpose(time_dim, -2), (advantage + value).transpose(time_dim, -2)


def _td_lambda(
    gamma: Any,
    lmbda: Any,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    thr: float = 0,
) -> Tensor:
    goes_on = (~done).to(reward.dtype)
    goes_on[..., -1, :] = 0
    bootstrap = gamma * (next_state_value * ~terminated) * (1 - lmbda * goes_on)
    return _discounted(reward + bootstrap, done, gamma * lmbda)


def _validated(original: Any, node: Any, value: Any) -> Any:
    """OmegaConf asks a number for its exact type, as where a typed field interpolates it."""
    if type(value) is not Number:
        return original(node, value)
    kept = {float: ("AnyNode", "FloatNode"), int: ("AnyNode", "IntegerNode")}.get(value.kind, ())
    return value if type(node).__name__ in kept else original(node, plain(value))


# TorchRL pads episodes to one length for its returns, which gives new sizes for every batch.
# It also leaves out the terms whose weight is below `thr`, which is less than float32 resolves.
SUBSTITUTES: dict[tuple[str, str], Callable[..., Any]] = {
    (_FUNCTIONAL, "_fast_vec_gae"): _gae,
    (_FUNCTIONAL, "_fast_td_lambda_return_estimate"): _td_lambda,
    ("torchrl.objectives.value.advantages", "generalized_advantage_estimate"): _looped_gae,
}
# Methods, by module and class. A substitute is given the original, for the cases that it leaves.
METHODS: dict[tuple[str, str, str], Callable[..., Any]] = {
    (recurrent.MODULE, "LSTMModule", "forward"): functools.partial(recurrent.forward, "lstm"),
    (recurrent.MODULE, "GRUModule", "forward"): functools.partial(recurrent.forward, "gru"),
    ("omegaconf.nodes", "ValueNode", "validate_and_convert"): _validated,
}
# TorchRL leaves these timers out of compiled code itself. They are left out of the real call too.
LEFT_OUT: dict[tuple[str, str], Callable[..., Any]] = {
    ("torchrl.objectives.dreamer", "_maybe_timeit"): nullcontext
}


def _substitute(stack: ExitStack) -> None:
    for table, applies in ((SUBSTITUTES, is_rehearsing), (LEFT_OUT, is_inside_function)):
        for (module, name), substitute in table.items():
            members = getattr(sys.modules.get(module), "__dict__", {})
            if _is_unpatched(members.get(name)):
                stack.callback(members.__setitem__, name, members[name])
                members[name] = functools.partial(_either, applies, members[name], substitute)
    for (module, cls, name), substitute in METHODS.items():
        owner: Any = getattr(sys.modules.get(module), cls, None)
        if owner is not None and _is_unpatched(original := vars(owner).get(name)):
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, _method(original, functools.partial(substitute, original)))


def _is_unpatched(function: Any) -> bool:
    """Whether it is its library's own, with none but the libraries' decorators around it."""
    module = str(getattr(function, "__globals__", {}).get("__name__"))
    if hasattr(function, "__wrapped__") and is_library(module):
        return _is_unpatched(function.__wrapped__)
    return module.startswith(("torchrl.", "omegaconf."))


def _method(original: Any, substitute: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return _either(is_rehearsing, original, substitute, *args, **kwargs)

    return method


def _either(applies: Any, original: Any, substitute: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (substitute if applies() else original)(*args, **kwargs)


SUBSTITUTED = SharedSwitch(_substitute)
