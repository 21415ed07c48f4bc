"""Which episodes the logged returns and lengths are those of."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrl_ext.devices import CPU
from torchrl_ext.training.episodes import Episodes


def later_episodes(reward, done):
    """The summed returns and lengths, and the count, of all episodes but each env's first."""
    totals = torch.zeros(3)
    for rewards, ends in zip(reward, done, strict=True):
        stops = (ends.nonzero().flatten() + 1).tolist()
        for start, stop in pairwise(stops):
            totals += torch.tensor([rewards[start:stop].sum(), stop - start, 1])
    return totals


@pytest.mark.parametrize("method", ["_totals", "_totals_in_numpy"])
@given(st.integers(1, 4), st.integers(1, 9), st.floats(0, 1), st.integers(0, 99))
def test_skipped_episodes_are_left_out_also_across_a_resume(method, envs, steps, share, seed):
    torch.manual_seed(seed)
    reward, done = torch.randn(envs, 4 * steps), torch.rand(envs, 4 * steps) < share
    episodes, totals = Episodes(envs, CPU.torch), torch.zeros(3)
    episodes.skip_running()
    for rewards, ends in zip(reward.split(steps, 1), done.split(steps, 1), strict=True):
        totals += getattr(episodes, method)({"reward": rewards, "done": ends})
        saved, episodes = episodes.carried, Episodes(envs, CPU.torch)
        episodes.carried.copy_(saved)
    torch.testing.assert_close(totals, later_episodes(reward, done), atol=1e-4, rtol=1e-4)
