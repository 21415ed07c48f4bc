"""Changes a critic's last layer as its atoms move, so that its values stay as they were."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.errors import UsageError
from torchrl_ext.modules.networks import Network

# An atom beyond the former ends gets the logit of that end, less so much for each atom between.
# The limit keeps it within the reach of a few updates.
FALL, DEEPEST_FALL = 4.0, 8.0


@torch.no_grad()
def output_path(critic: Network, inputs: dict[str, Tensor]) -> tuple[str, ...]:
    """The path of the linear layer whose result the critic returns for these inputs."""
    results: dict[nn.Module, Any] = {}
    layers = {name: each for name, each in critic.named_modules() if type(each) is nn.Linear}
    with ExitStack() as hooks:
        for layer in layers.values():
            hook = layer.register_forward_hook(lambda own, _, out: results.update({own: out}))
            hooks.enter_context(hook)
        logits, _ = critic(inputs, None)
    for name, layer in layers.items():
        if results.get(layer) is logits and layer.bias is not None and layer.bias.requires_grad:
            return tuple(name.split("."))
    raise UsageError(
        "To fit the range of algo.atoms, the critic of model.factory has to end in an nn.Linear "
        "with a bias. End it so, or give algo.value_range."
    )


def output_layers(loss: Any, path: tuple[str, ...]) -> list[tuple[Tensor, Tensor]]:
    """The weight and the bias there, stacked for both critics, and again for their targets."""
    both: list[TensorDictBase] = [loss.qvalue_network_params, loss.target_qvalue_network_params]
    layers = [each.get(("module", "network", *path)) for each in both]
    return [(layer.get("weight").data, layer.get("bias").data) for layer in layers]


def move_atoms_(weight: Tensor, bias: Tensor, before: Tensor, after: Tensor) -> None:
    """Each atom gets the logit that lay at its return, by interpolation."""
    last = len(before) - 1
    within = after.clamp(before[0], before[-1])
    places = (within - before[0]) / (before[-1] - before[0]) * last
    below = places.floor().clamp_max(last - 1)
    share, index = places - below, below.long()
    beyond = (after - within).abs() / (after[1] - after[0])
    fall = (FALL * (beyond - beyond.min())).clamp_max(DEEPEST_FALL)
    weight.copy_(weight[:, index].lerp(weight[:, index + 1], share[:, None]))
    bias.copy_(bias[:, index].lerp(bias[:, index + 1], share) - fall)
