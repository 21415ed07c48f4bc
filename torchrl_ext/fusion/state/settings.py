"""The global switches of torch, tensordict and TorchRL that change what a step computes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from tensordict.nn import composite_lp_aggregate, skip_existing
from tensordict.nn.probabilistic import interaction_type
from torchrl.modules import recurrent_mode

from torchrl_ext.devices.resolve import precision_settings


def torch_settings() -> Hashable:
    """Their present values. When these change, traces are thrown away."""
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_inference_mode_enabled(),
        torch.distributions.Distribution._validate_args,
        precision_settings(),
        interaction_type(),
        composite_lp_aggregate(nowarn=True),
        skip_existing(),
        recurrent_mode(),
    )


@contextmanager
def visible_ops() -> Iterator[None]:
    """Inside, neither `torch.compile` nor autocast's cache hides an op from a trace."""
    cached = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
