"""A linear recurrence in few ops, whose sizes do not depend on where episodes end."""

import torch
from torch import Tensor


def scan(values: Tensor, decay: Tensor, contain_nan: bool = False) -> Tensor:
    """`out[t] = values[t] + decay[t] * out[t - 1]` along the last dim, in log(steps) passes.

    With `contain_nan`, a decay of zero also stops values that are not finite.
    """
    values = values.movedim(-1, 0).clone(memory_format=torch.contiguous_format)
    decay, reach = decay.movedim(-1, 0).contiguous(), 1
    while reach < len(values):
        carried = decay[reach:] * values[:-reach]
        values[reach:] += carried.masked_fill(decay[reach:] == 0, 0) if contain_nan else carried
        decay = torch.cat([decay[:reach], decay[reach:] * decay[:-reach]])
        reach *= 2
    return values.movedim(0, -1)
