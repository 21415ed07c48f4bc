"""Compares the results of two ways to do the same work."""

import torch
from torch import Tensor


def agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether two tensors are equal, floats to within a share of the largest value."""
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(actual, expected)
    if expected.is_cpu and expected.itemsize > 1 and torch.equal(actual, expected):
        return True
    tolerance = max(tolerance, 4 * torch.finfo(expected.dtype).eps)
    actual, expected = computable(actual), computable(expected)
    scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1e-3)
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)


def largest_difference(actual: Tensor, expected: Tensor) -> float:
    """It is zero only if all values are equal, and infinite if only one side has a NaN."""
    actual, expected = computable(actual).cpu(), computable(expected).cpu()
    unequal = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not unequal.any():
        return 0.0
    gaps = (actual[unequal].double() - expected[unequal].double()).abs()
    return float(gaps.nan_to_num(torch.inf, torch.inf).max()) or 1.0  # Huge integers round alike.


def computable(tensor: Tensor) -> Tensor:
    """The same values as real numbers that torch has kernels for. float8 has almost none."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
