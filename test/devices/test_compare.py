"""The rule by which results are compared, and the jitter that measures their noise."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrl_ext.devices.compare import HALF_TOLERANCE, TOLERANCE, Pair, first_difference
from torchrl_ext.devices.jitter import Jitter

NAN, INF = torch.nan, torch.inf


def differ(actual, expected, before=None, **options):
    return first_difference([Pair("x", actual, expected, before)], **options) is not None


@pytest.mark.parametrize(
    ("actual", "expected", "different"),
    [
        ([NAN, INF, 1.0], [NAN, INF, 1.0001], False),
        ([NAN, 1.0], [0.0, 1.0], True),
        ([3e38, 1.0], [INF, 1.0], True),
        ([INF, 1.1], [INF, 1.0], True),
        ([1e-9, 1.0], [0.0, 1.0], False),
        ([0.0, 1.0], [1e-4, 1.0], True),
        ([2**60], [2**60 + 1], True),
        ([True], [False], True),
        ([1 + 1j], [1 + 1.0001j], False),
        ([1 + 1j], [1 + 1.1j], True),
        ([], [], False),
    ],
)
def test_special_values(actual, expected, different):
    assert differ(torch.tensor(actual), torch.tensor(expected)) == different


@pytest.mark.parametrize("before", [1e30, NAN, INF])
def test_stale_memory_as_the_old_value_hides_nothing(before):
    assert differ(torch.tensor([1.1]), torch.tensor([1.0]), torch.tensor([before]))


def test_the_first_pair_that_fails_is_named_and_a_pass_needs_no_rerun():
    one, near, two = torch.ones(2), torch.full((2,), 1.00001), torch.full((2,), 2.0)
    pairs = [Pair("same", one, one), Pair("near", near, one), Pair("far", two, one)]
    assert first_difference(pairs[:2], rerun=pytest.fail) is None
    assert first_difference([*pairs, Pair("later", two, one)]).name == "far"


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**31),
    rows=st.sampled_from([8, 100, 2000]),
    mean=st.sampled_from([0.0, 60.0]),
    half=st.booleans(),
    adam=st.booleans(),
    factor=st.sampled_from([0.0, -1.0, 2.0]),
)
def test_another_order_of_summation_passes_and_a_wrong_update_fails(
    seed, rows, mean, half, adam, factor
):
    """The flat weights are a matrix, a bias that centring cancels, and a gain of little effect."""
    generator = torch.Generator().manual_seed(seed)
    x = mean + torch.randn(rows, 6, generator=generator)
    weights = torch.randn(24 + 4 + 4, generator=generator) / 8
    weights[-4:] /= 100
    dtype = torch.bfloat16 if half else torch.float32

    def update(order=slice(None), gain_factor=1.0):
        matrix, bias, gain = weights.split([24, 4, 4])
        data = x[order].to(dtype)
        hidden = (data @ matrix.view(6, 4).to(dtype)).float() + bias
        error = hidden - hidden.mean(0) + gain - 1
        inner = error - error.mean(0)
        parts = (data.T @ inner.to(dtype)).float().flatten(), inner.sum(0), error.sum(0) / 1000
        gradient = torch.cat([*parts[:2], parts[2] * gain_factor]) / rows
        step = gradient / (gradient.abs() + 1e-12) if adam else gradient
        return weights - 1e-4 * step, gradient

    def verdict(results):
        pairs = [Pair("weights", results[0], expected[0], weights)]
        pairs += [Pair("gradient", results[1], expected[1])] if adam else []
        rerun = lambda: update()[: len(pairs)]  # noqa: E731
        return first_difference(pairs, HALF_TOLERANCE if half else TOLERANCE, rerun)

    expected, order = update(), torch.randperm(rows, generator=generator)
    assert verdict(update(order)) is None
    assert verdict(update(order, factor)) is not None


def test_a_comparison_that_rounding_tips_is_excused_and_no_other():
    x = torch.tensor([0.3, 0.1])
    limit = x[0].exp()
    expected = x.exp() > limit

    def rerun():
        return [x.exp() > limit]

    assert not differ(torch.tensor([True, False]), expected, rerun=rerun)
    assert differ(torch.tensor([False, True]), expected, rerun=rerun)


def test_jitter_keeps_indices_and_probabilities_in_range_and_touches_nothing_else():
    x, state = torch.linspace(-20, 20, 401), torch.get_rng_state()
    original, statistics = x.clone(), (torch.zeros(1), torch.ones(1))
    with Jitter():
        probabilities, bins = x.sigmoid(), (x.clamp(-10, 10) + 10) / 0.4
        total, largest = x + 1e-3, x.amax()
        torch.native_batch_norm(x[:, None] + 5, None, None, *statistics, True, 0.1, 1e-5)
    assert not torch.equal(probabilities, x.sigmoid()) and probabilities.max() <= 1
    assert (bins.floor().min(), bins.ceil().max()) == (0, 50)
    assert torch.equal(total, x + 1e-3) and largest == 20
    assert statistics[0] == pytest.approx(0.5, rel=1e-3)
    assert torch.equal(x, original) and torch.equal(torch.get_rng_state(), state)
