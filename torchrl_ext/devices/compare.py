"""Compares the results of two ways to do the same work."""

import torch
from torch import Tensor


def agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether two tensors are equal, floats to within a share of the largest value."""
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    tolerance = max(tolerance, 4 * torch.finfo(expected.dtype).eps)
    scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1e-3)
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
