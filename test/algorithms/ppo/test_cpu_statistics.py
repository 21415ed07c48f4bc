"""What the CPU computes in NumPy, against what cards compute in torch."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrl_ext.algorithms.ppo import cpu_statistics
from torchrl_ext.devices import CPU
from torchrl_ext.training.episodes import Episodes

SIZES = st.tuples(st.integers(1, 5), st.integers(1, 20))


@given(SIZES, st.integers(0, 99))
def test_discounted_sums_follow_their_definitions(size, seed):
    values, decay = np.random.default_rng(seed).random((2, *size))
    so_far, to_come = values.copy(), values.copy()
    for t in range(1, size[1]):
        so_far[:, t] += decay[:, t - 1] * so_far[:, t - 1]
        to_come[:, -1 - t] += decay[:, -1 - t] * to_come[:, -t]
    np.testing.assert_allclose(cpu_statistics.sums_so_far(values, decay), so_far)
    np.testing.assert_allclose(cpu_statistics.sums_to_come(values, decay), to_come)


@given(SIZES, st.floats(0, 1), st.integers(0, 99))
def test_episodes_are_counted_alike(size, chance, seed):
    torch.manual_seed(seed)
    ours, plain = Episodes(size[0], CPU.torch), Episodes(size[0], CPU.torch)
    for _ in range(3):
        steps = {"reward": torch.randn(size), "done": torch.rand(size) < chance}
        torch.testing.assert_close(ours._totals_in_numpy(steps), plain._totals(steps))
        torch.testing.assert_close(ours.carried, plain.carried)
