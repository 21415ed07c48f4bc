"""What a process does only once must stay out of its first trace."""

import torch
from support.twins import batches, compare

from torchrl_ext.fusion.state import refs

MODEL = torch.nn.Linear(3, 2)


@torch.no_grad()
def act(x):
    return MODEL(x)


def test_the_first_fused_function_may_use_a_global_model():
    def script(wrap):
        refs._no_gradient.cache_clear()
        return list(map(wrap(act), batches(5)))

    compare(script)
