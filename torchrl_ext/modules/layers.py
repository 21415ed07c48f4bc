"""Layers with their first weights."""

from __future__ import annotations

import math
from typing import Any

from torch import nn


def cnn(shape: tuple[int, ...]) -> nn.Module:
    """The network of Mnih et al. (2015), or a lighter one for images under 36 pixels."""
    convolutions, features, outputs = cnn_plan(shape)
    layers: list[nn.Module] = []
    for arguments in convolutions:
        layers += [initialised(nn.Conv2d(*arguments)), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.Flatten(), initialised(nn.Linear(features, outputs)), nn.ReLU()
    )


def cnn_plan(shape: tuple[int, ...]) -> tuple[list[Any], int, int]:
    """The arguments of each convolution, and the inputs and outputs of the layer after them."""
    channels, *sides = shape
    large, convolutions = min(sides) >= 36, []
    for width, kernel, stride, padding in (
        [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)] if large else [(16, 3, 2, 1), (32, 3, 2, 1)]
    ):
        convolutions.append((channels, width, kernel, stride, padding))
        channels, sides = width, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    return convolutions, channels * math.prod(sides), 512 if large else 128


def initialised(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
