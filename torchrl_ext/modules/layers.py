"""Layers with their first weights."""

from __future__ import annotations

import math

from torch import nn

# The channels, kernel size, stride and padding of each convolution.
LARGE_CNN = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
SMALL_CNN = ((16, 3, 2, 1), (32, 3, 2, 1))


def cnn(shape: tuple[int, ...]) -> nn.Module:
    """The network of Mnih et al. (2015), or a lighter one for images under 36 pixels."""
    channels, *sides = shape
    large = min(sides) >= 36
    layers: list[nn.Module] = []
    for width, kernel, stride, padding in LARGE_CNN if large else SMALL_CNN:
        layers += [initialised(nn.Conv2d(channels, width, kernel, stride, padding)), nn.ReLU()]
        channels, sides = width, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    last = initialised(nn.Linear(channels * math.prod(sides), 512 if large else 128))
    return nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())


def initialised(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
