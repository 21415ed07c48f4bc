"""Fused updates on cards, against plain ones on the CPU."""

import pytest
import torch
from support import npu
from torch import nn

from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.algorithms.updates import Updates
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]


def attention(layer, x):
    x = layer(x).view(2, 1, 2, 8)
    return nn.functional.scaled_dot_product_attention(x, x, x)


NETWORKS = {
    "lstm": (lambda: nn.LSTMCell(3, 4), lambda cell, x: cell(x, cell(x))[0]),
    "gru": (lambda: nn.GRUCell(3, 4), lambda cell, x: cell(x, cell(x))),
    "gather": (lambda: nn.Linear(3, 4), lambda f, x: f(x).relu().gather(1, x.argmax(1, True))),
    "gelu": (lambda: nn.Linear(3, 4), lambda f, x: nn.functional.gelu(f(x))),
    "attention": (lambda: nn.Linear(3, 8), attention),
}


def descend(name, device, fuse):
    torch.manual_seed(0)
    make, forward = NETWORKS[name]
    network, x = make().to(device.torch), torch.randn(4, 3).to(device.torch)
    optimizer = FlatAdam(network.parameters(), 0.01, 0.5)

    def update():
        with torch.enable_grad():
            gradients = optimizer.gradients((forward(network, x) - 1).square().mean())
        return optimizer.step(torch.cat(gradients))

    state = {"network": network, "optimizer": optimizer, "update": update}
    updates = Updates(update, state, Ranks(device), fuse, 1)
    with device.activate():
        norms = updates.run(6)
    assert updates.fused == fuse
    return norms.cpu(), optimizer.weights.cpu()


@pytest.mark.also_simulated
@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_are_those_of_the_cpu_and_the_update_is_captured(card, name, counts):
    if name == "lstm" and card.kind == "npu":
        pytest.skip("Ascend cannot capture this cell: see test_ascend.py")
    torch.testing.assert_close(
        descend(name, card, True), descend(name, CPU, False), atol=1e-3, rtol=1e-3
    )
    assert counts is None or counts["replays"] >= 3
    assert not npu.counts["cpu fallbacks"]
