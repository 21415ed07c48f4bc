"""Adam over one flat tensor, written so that it traces: every changing number is a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.999)
EPSILON = 1e-5


def flatten_(tensors: Sequence[Tensor]) -> Tensor:
    """Make the tensors views of one flat tensor, and return that."""
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.data = part.view_as(tensor)
    return flat


def clipped(gradient: Tensor, limit: float, norm: Tensor | None = None) -> Tensor:
    """Scaled down to a norm of at most `limit`. Its `norm` may be known already."""
    norm = torch.linalg.vector_norm(gradient) if norm is None else norm
    return gradient * (limit / (norm + 1e-6)).clamp_max(1)


class FlatAdam:
    """Makes the parameters views of `weights`, so that one all-reduce and a few ops serve all.

    The gradient of the last `apart` weights is clipped by a norm of its own.

    Attributes:
        pace: If it is set before the first step, it multiplies each weight's learning rate.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        max_grad_norm: float | None,
        apart: int = 0,
        epsilon: float = EPSILON,
        betas: tuple[float, float] = BETAS,
    ) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.weights = flatten_(self.parameters)
        self.max_grad_norm, self._apart, self._epsilon = max_grad_norm, apart, epsilon
        self._betas = betas
        self.pace: Tensor | None = None
        self.lr = self.weights.new_tensor(lr)
        self.steps = self.weights.new_zeros((), dtype=torch.int64)
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Flat pieces that join to the gradient of `weights`."""
        grads = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return [grad.reshape(-1) for grad in grads]

    def step(self, gradient: Tensor) -> Tensor:
        """Clip, update, and return the norm from before clipping."""
        norm = torch.linalg.vector_norm(gradient)
        if self.max_grad_norm is not None and self._apart:
            parts = gradient.split([len(gradient) - self._apart, self._apart])
            gradient = torch.cat([clipped(x, self.max_grad_norm) for x in parts])
        elif self.max_grad_norm is not None:
            gradient = clipped(gradient, self.max_grad_norm, norm)
        self.steps += 1
        self.mean.lerp_(gradient, 1 - self._betas[0])
        self.square.lerp_(gradient.square(), 1 - self._betas[1])
        mean_bias, square_bias = (-(self.steps * math.log(beta)).expm1() for beta in self._betas)
        denominator = (self.square / square_bias).sqrt() + self._epsilon
        lr = self.lr if self.pace is None else self.lr * self.pace
        self.weights -= lr / mean_bias * self.mean / denominator
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        return {"lr": self.lr, "steps": self.steps, "mean": self.mean, "square": self.square}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])

    def written(self) -> list[Tensor]:
        """All that a step changes."""
        return [self.weights, *self.state_dict().values()]
