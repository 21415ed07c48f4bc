"""Runs ops as another correct kernel might round them. Uses torch's private dispatch modes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_ext import upstream

TorchDispatchMode: Any = upstream.find("torch.utils._python_dispatch:TorchDispatchMode", object)

# Every kernel gives the same bits for these, as they move, select or add values. So a weight stays
# exact while a small update is added to it, and a maximum stays equal to one of its inputs.
EXACT = frozenset(
    """
    add sub rsub neg abs sign sgn floor ceil round trunc
    clone copy to_copy unsafe_view cat stack repeat flip roll constant_pad_nd tril triu
    index index_select index_copy index_put index_put_impl gather scatter embedding
    select_backward slice_backward where masked_fill fill zero
    max min amax amin aminmax maximum minimum argmax argmin sort topk
    clamp clamp_min clamp_max relu threshold_backward
    any all nonzero equal local_scalar_dense
    empty empty_like empty_strided new_empty full full_like ones ones_like zeros zeros_like
    new_full new_ones new_zeros scalar_tensor
    """.split()  # noqa: SIM905
)
# These subtract from one, or add to it, inside. A result near zero has the error of a larger one.
CANCELLING = frozenset({"gelu", "gelu_backward", "elu", "celu", "softplus", "mish", "erf"})
# An accelerator may compute these in TF32, which keeps ten bits of each input.
MATRIX_MULTIPLICATIONS = ("mm", "convolution", "convolution_backward", "rnn", "rnn_backward")
TF32_ERROR = 2.0**-10
# As shares of a value, in units of its dtype's epsilon. Half precision is summed in float32.
RESULT_ERROR, SUM_ERROR, HALF_ERROR = 2, 32, 1
DRAWS = 8191  # A larger tensor repeats them. It is a prime, so that no two rows get the same.

_STATISTICS = ("running_mean", "running_var")  # Batch norms write them without saying so.


class Jitter(TorchDispatchMode):
    """Inside it, each op's floating-point results are off by a few ulp, at random.

    The terms of a sum are off as well, as its error is relative to those and not to its result.
    The draws come from a generator of its own, so they disturb no other and are the same each time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func._schema.name.partition("::")[2].removeprefix("_foreach_").strip("_")
        if name in EXACT or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        args, written = list(args), []
        for i, argument in enumerate(func._schema.arguments):
            value = args[i] if i < len(args) else kwargs.get(argument.name)
            if argument.alias_info is not None and argument.alias_info.is_write:
                written.append(value)
            elif i < len(args) and not _is_elementwise(name) and argument.name not in _STATISTICS:
                args[i] = _map_floats(functools.partial(self._term, name), value)
        result = func(*args, **kwargs)
        _map_floats(functools.partial(self._disturb_result, name), written or result)
        return result

    def _term(self, name: str, tensor: Tensor) -> Tensor:
        if _repeats_elements(tensor):
            return tensor
        error = _error(tensor, SUM_ERROR)
        if not tensor.is_cpu and name.endswith(MATRIX_MULTIPLICATIONS) and tensor.itemsize <= 4:
            error = max(error, TF32_ERROR)
        # With the same strides, as some kernels ask for an alignment.
        copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return copy.copy_(self._moved(tensor, error * tensor.abs(), saturates=False))

    def _disturb_result(self, name: str, tensor: Tensor) -> Tensor:
        if _repeats_elements(tensor):
            return tensor
        error = _error(tensor, RESULT_ERROR)
        if name in CANCELLING:
            return tensor.add_(error * self._noise(tensor))
        saturates = name in ("tanh", "sigmoid", "exp", "sin", "cos")
        return tensor.copy_(self._moved(tensor, error * tensor.abs(), saturates))

    def _moved(self, tensor: Tensor, reach: Tensor, saturates: bool) -> Tensor:
        """Each value moved by up to `reach`, but not past a whole number nor away from one.

        Such numbers are counts, masks, indices and the bounds of probabilities. On an accelerator,
        an index or a probability out of range would end the process. If the op `saturates`, a
        result of one may become smaller.
        """
        moved = tensor + reach * self._noise(tensor)
        low, high = tensor.floor(), tensor.ceil()
        if saturates:
            low, high = low.masked_fill(tensor == 1, 0), high.masked_fill(tensor == -1, 0)
        is_large = tensor.abs() * torch.finfo(tensor.dtype).eps > 1 / 8  # Whole only by rounding.
        moved = torch.where(is_large, moved, moved.maximum(low).minimum(high))
        return torch.where(tensor.isfinite(), moved, tensor)

    def _noise(self, like: Tensor) -> Tensor:
        """Uniform between -1 and 1."""
        count = like.numel()
        draws = torch.empty(min(count, DRAWS), dtype=torch.float32, device="cpu")
        draws = draws.uniform_(-1, 1, generator=self._generator).to(like.device, like.dtype)
        if count > DRAWS:
            draws = draws.repeat(count // DRAWS + 1)[:count]
        return draws.view(like.shape)


def _error(tensor: Tensor, epsilons: int) -> float:
    return torch.finfo(tensor.dtype).eps * (HALF_ERROR if tensor.itemsize == 2 else epsilons)


def _repeats_elements(tensor: Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _map_floats(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_map_floats(function, item) for item in value]
    is_float = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1
    return function(value) if is_float and value.numel() else value


@functools.cache
def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if packet is None:
        return False
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
