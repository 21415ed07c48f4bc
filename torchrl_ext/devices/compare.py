"""The one rule by which two ways to do the same work are compared.

It judges what the work changes, as an update may be far smaller than any tolerance on the weights.
A value that fails gets a second hearing: the reference is run again with its rounding disturbed,
and a difference is excused only if that moves the same value about as far.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_ext.devices.jitter import Jitter

# Shares of the largest change in a tensor. No value may be off by more than the tolerance, and
# any may be off by the floor.
TOLERANCE, HALF_TOLERANCE, FLOOR = 1e-3, 3e-2, 1e-6
# Between those, a value may be off by this share of its own change. So a parameter with a small
# gradient cannot hide beside others in a flat vector.
OWN_SHARE = 0.25
# A sign or a comparison that rounding decides goes the other way in about every second rerun.
MAX_RERUNS = 24
NOISE_MARGIN = 3  # A difference may be this many times the largest that a rerun has shown.

Rerun = Callable[[], Sequence[Tensor]]


class Pair(NamedTuple):
    """One result, computed both ways.

    Attributes:
        name: What messages call it.
        before: What it replaces, if anything. A wrong guess only makes the rule stricter.
    """

    name: str
    actual: Tensor
    expected: Tensor
    before: Tensor | None = None


def first_difference(
    pairs: Sequence[Pair], tolerance: float = TOLERANCE, rerun: Rerun | None = None
) -> Pair | None:
    """The first pair that differs by more than rounding explains.

    Args:
        pairs: The results.
        tolerance: See `tolerance_for`.
        rerun: Does the work again from the same start, with torch's own ops, and gives new tensors
            in the order of `pairs`. It is called only if some pair fails the strict comparison.
    """
    unequal = _any_set((i, _differ(pair.actual, pair.expected)) for i, pair in enumerate(pairs))
    failed = _any_set((i, _excess(pairs[i], tolerance) > 0) for i in unequal)
    if failed and rerun is not None:
        failed = _unexplained({i: _excess(pairs[i], tolerance) for i in failed}, rerun)
    return pairs[failed[0]] if failed else None


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    """The tolerance for work that computes in these dtypes."""
    halves = any(dtype in (torch.bfloat16, torch.float16) for dtype in dtypes)
    return HALF_TOLERANCE if halves else TOLERANCE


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


def _any_set(masks: Iterable[tuple[int, Tensor]]) -> list[int]:
    """The keys of the masks with a true element, in order. Each device is read once."""
    flags: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for key, mask in masks:
        flags[mask.device][key] = mask.any()
    found: list[int] = []
    for on_device in flags.values():
        values = torch.stack(list(on_device.values())).tolist()
        found += [key for key, value in zip(on_device, values, strict=True) if value]
    return sorted(found)


def _differ(left: Tensor, right: Tensor) -> Tensor:
    return computable(left.detach()) != computable(right.detach())


def _wide(tensor: Tensor) -> Tensor:
    tensor = computable(tensor.detach())
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def _gap(left: Tensor, right: Tensor) -> Tensor:
    """The size of each difference. It is infinite where only one side is a NaN."""
    differ, is_integer = _differ(left, right), not computable(left).is_floating_point()
    left, right = _wide(left), _wide(right)
    gap = (left - right).abs().nan_to_num(torch.inf, torch.inf)
    if is_integer:
        gap = gap.clamp_min(1)  # Huge ones round alike.
    return gap.masked_fill(~differ | (left.isnan() & right.isnan()), 0)


def _excess(pair: Pair, tolerance: float) -> Tensor:
    """How far each value is beyond what the strict comparison allows."""
    gap = _gap(pair.actual, pair.expected)
    if not computable(pair.expected).is_floating_point():
        return gap
    info = torch.finfo(pair.expected.dtype)
    size = change = _wide(pair.expected).nan_to_num(0, 0, 0).abs()
    if pair.before is not None:
        change = change.minimum(_gap(pair.expected, pair.before))
    largest = change.max()
    allowed = (OWN_SHARE * change).minimum(max(tolerance, 4 * info.eps) * largest)
    return gap - allowed.maximum(FLOOR * largest) - info.eps * size - info.tiny


def _unexplained(excesses: dict[int, Tensor], rerun: Rerun) -> list[int]:
    """The keys of the excesses that are larger than the noise of rounding."""
    usual, jitter = rerun(), Jitter()
    for _ in range(MAX_RERUNS):
        try:
            with jitter:
                disturbed = rerun()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):  # It took the work another way, which excuses nothing.
            continue
        for i, excess in excesses.items():
            noise = _gap(disturbed[i], usual[i]).nan_to_num(0, 0).to(excess.device)
            excess.masked_fill_(excess < NOISE_MARGIN * noise, 0)
        left = _any_set((i, excess > 0) for i, excess in excesses.items())
        excesses = {i: excesses[i] for i in left}
        if not excesses:
            break
    return list(excesses)
