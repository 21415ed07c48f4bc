"""Layers with their first weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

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


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017) of [batch, size], in float32.

    It uses its running statistics, except within `batch_statistics`. It ignores `train()`, which
    TorchRL's losses and collectors call as they please. TorchRL's `BatchRenorm1d` heeds that, and
    multiplies its corrections by the number of warm-ups that have passed.

    Args:
        size: The number of features.
        warm_up: For so many batches it is plain batch normalisation.
    """

    MOMENTUM, EPSILON = 0.01, 1e-3
    MOST_RATIO, MOST_SHIFT = 3.0, 5.0  # The paper's r_max and d_max.

    running_mean: Tensor
    running_var: Tensor
    batches: Tensor

    def __init__(self, size: int, warm_up: int) -> None:
        super().__init__()
        self.warm_up, self.uses_batch = warm_up, False
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("running_mean", torch.zeros(size))
        self.register_buffer("running_var", torch.ones(size))
        self.register_buffer("batches", torch.zeros(1, dtype=torch.int64))

    def forward(self, values: Tensor) -> Tensor:
        values, running_scale = values.float(), (self.running_var + self.EPSILON).rsqrt()
        if not self.uses_batch:
            return (values - self.running_mean) * (running_scale * self.weight) + self.bias
        # The mean's gradient goes through the offset, which spares two passes over the batch.
        mean = values.mean(0)
        centred = values - mean.detach()
        var = centred.square().mean(0)
        scale = (var + self.EPSILON).rsqrt()
        with torch.no_grad():
            is_warm = self.batches >= self.warm_up
            ratio = (running_scale / scale).clamp(1 / self.MOST_RATIO, self.MOST_RATIO)
            shift = (mean - self.running_mean) * running_scale
            shift = shift.clamp(-self.MOST_SHIFT, self.MOST_SHIFT)
            ratio, shift = torch.where(is_warm, ratio, 1.0), torch.where(is_warm, shift, 0.0)
            self.batches.add_(1)
            momentum = (1 / self.batches).clamp_min(self.MOMENTUM)  # At first, a plain mean.
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(var, momentum)
        factor = scale * ratio * self.weight
        offset = shift * self.weight + self.bias - (mean - mean.detach()) * factor
        return centred * factor + offset


@contextmanager
def batch_statistics(network: nn.Module) -> Iterator[None]:
    """Its `BatchRenorm` layers normalise by each batch, and move their running statistics."""
    layers = [each for each in network.modules() if isinstance(each, BatchRenorm)]
    for layer in layers:
        layer.uses_batch = True
    try:
        yield
    finally:
        for layer in layers:
            layer.uses_batch = False
