"""Where torch's own functions reach their limits.

One ulp decides whether `log(1 - tanh(x)**2)` is finite. The place depends on the maths library
that torch was built with, so it is looked up and not fixed.
"""

from __future__ import annotations

import functools

import torch

from torchrl_ext.devices import CPU

_FAR = 64.0  # Each function has reached its limit there, also in float64.
_LANES = 64  # Enough for torch to use its vector code.


def saturation_point(name: str, dtype: torch.dtype) -> str:
    """As a C++ literal: the least |x| at which "tanh" or "erf" is 1, or "expm1" is -1."""
    if dtype is torch.float64:
        return _search(name, dtype).hex()
    return _search(name, torch.float32).hex() + "f"


@functools.cache
def _search(name: str, dtype: torch.dtype) -> float:
    low, high = 0.0, _FAR
    while True:
        x = torch.full((_LANES,), -(low + high) / 2, dtype=dtype, device=CPU.torch)
        middle = -x[0].item()
        if middle in (low, high):
            return high
        if getattr(torch, name)(x)[0].item() == -1:
            high = middle
        else:
            low = middle
