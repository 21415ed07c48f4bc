"""`fuse` on the networks and optimisers that users bring, against the plain function."""

import copy

import pytest
import torch
from support.twins import compare
from torch import nn, optim

from torchrl_ext.fusion.backends.inductor import backend

pytestmark = pytest.mark.accelerator


class Last(nn.Module):
    """The last output of a recurrent network."""

    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(8, 6, batch_first=True, **options)

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


class Copied(Last):
    """As in a target network, its weights no longer lie in one buffer."""

    def to(self, device):
        return copy.deepcopy(super().to(device))


class Halved(Last):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16):
            return super().forward(x).float()


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(8, 6), nn.GRUCell(6, 6)

    def forward(self, x):
        lstm_state = gru_state = None
        for step in x.unbind(1):
            lstm_state = self.lstm(step, lstm_state)
            gru_state = self.gru(lstm_state[0], gru_state)
        return gru_state


def convolutions():
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 3)), nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 4, 1, groups=4), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 1, 2)),
    )


def transformer(dropout):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)


# Each takes a tensor of [5, 3, 8].
NETWORKS = {
    "lstm": lambda: Last(nn.LSTM),
    "gru": lambda: Last(nn.GRU),
    "deep lstm": lambda: Last(nn.LSTM, num_layers=2, bidirectional=True, proj_size=4),
    "rnn without bias": lambda: Last(nn.RNN, bias=False),
    "copied lstm": lambda: Copied(nn.LSTM),
    "lstm under autocast": lambda: Halved(nn.LSTM),
    "cells": Cells,
    "convolutions": convolutions,
    "norms and dropout": lambda: nn.Sequential(
        *(nn.Flatten(), nn.Linear(24, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.LayerNorm(8))
    ),
    "attention": lambda: transformer(0.0),
    "attention with dropout": lambda: transformer(0.1),
}
OPTIMISERS = {
    "SGD": lambda weights: optim.SGD(weights, 0.01, momentum=0.9, nesterov=True),
    "Adam": optim.Adam,
    "Adam, fused": lambda weights: optim.Adam(weights, fused=True),
    "Adam, capturable": lambda weights: optim.Adam(weights, capturable=True),
    "AdamW": lambda weights: optim.AdamW(weights, amsgrad=True),
    "RMSprop": optim.RMSprop,
}
# Compiling takes half a minute for each, so these few have every kind of layer and of optimiser.
WITH_INDUCTOR = [
    ("lstm", "Adam"),
    ("gru", "Adam, fused"),
    ("cells", "RMSprop"),
    ("convolutions", "SGD"),
    ("attention", "AdamW"),
]


def small_steps(weights):
    """Each lies well within any tolerance of the weights themselves."""
    return optim.SGD(weights, 1e-4)


def check(card, network, optimiser, counts, refusal=None, scale=1.0):
    def script(wrap):
        model = network().to(card.torch)
        optimizer = optimiser(model.parameters())
        start = [weights.detach().clone() for weights in model.parameters()]

        @wrap
        def update(x):
            loss = (model(x).flatten(1) - x[:, 0, :1]).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 10.0)
            optimizer.step()
            optimizer.zero_grad()  # No gradient is left by which a missing one would show.
            return loss.detach()

        losses = [update(torch.randn(5, 3, 8).to(card.torch)) for _ in range(7)]
        pairs = zip(model.parameters(), start, strict=True)
        return losses, [(now.detach() - then) * scale for now, then in pairs], [*model.buffers()]

    with card.activate():
        (fused,) = compare(script, refusal)
    if refusal is None:
        assert "fail" not in fused.plan.reason and "differs" not in fused.plan.reason
        assert counts is None or counts["replays"] >= 3
    return fused.plan.reason


@pytest.mark.filterwarnings("default:RNN module weights")
@pytest.mark.parametrize("name", NETWORKS)
def test_every_weight_moves_as_it_does_plainly(card, name, counts):
    check(card, NETWORKS[name], small_steps, counts, scale=30)


@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser(card, name, counts):
    check(card, NETWORKS["lstm"], OPTIMISERS[name], counts)


@pytest.mark.stand_in
def test_dropout_inside_cudnn_runs_plainly_as_its_state_is_hidden(card, counts):
    def network():
        torch.cuda.manual_seed(0)  # cuDNN draws a new state after it.
        return Last(nn.LSTM, num_layers=2, dropout=0.5)

    check(card, network, small_steps, counts, "Stack single layers", scale=30)
    check(card, NETWORKS["gru"], small_steps, counts)  # Now it is given that state too.


@pytest.mark.stand_in
def test_flattening_the_weights_at_each_call_runs_plainly(card, counts):
    def network():
        model = Last(nn.GRU)
        model.register_forward_pre_hook(lambda module, _: module.rnn.flatten_parameters())
        return model

    check(card, network, small_steps, counts, "Call that only once", scale=30)


@pytest.mark.parametrize(("network", "optimiser"), WITH_INDUCTOR)
def test_with_inductor(card, network, optimiser, counts, monkeypatch):
    monkeypatch.setenv("TORCHRL_EXT_INDUCTOR", "on")
    monkeypatch.setenv("CUDA_STAND_IN_VALUES", "triton" if network == "lstm" else "torch")
    monkeypatch.setattr(backend, "_compiled", {})
    # Adam magnifies rounding: plain float32 leaves this transformer 1e-4 from float64's weights.
    scale = 0.1 if network == "attention" else 1.0
    assert "Inductor" not in check(
        card, NETWORKS[network], OPTIMISERS[optimiser], counts, None, scale
    )
    assert backend._compiled
