"""Gymnasium's envs and those of the benchmarks compile unmodified, and play like the real ones."""

import pytest
import torch
from compiled_envs import ENVS

from torchrl_ext import compile_env, make_env, rollout

NUM_ENVS, STEPS = 128, 24


@pytest.mark.parametrize("name", ENVS)
def test_random_play_has_the_real_envs_means(name):
    """Their draws differ, so this holds the samplers to Gymnasium's use of NumPy's."""
    ours, real = (make(ENVS[name], NUM_ENVS, seed=0) for make in (compile_env, make_env))
    assert ours.specs == real.specs
    torch.manual_seed(0)
    played = [rollout(env, STEPS, break_when_any_done=False)["next"] for env in (ours, real)]
    for key in played[1].keys(True, True):
        mine, theirs = (each[key].double().mean(1) for each in played)
        error = ((mine.var(0) + theirs.var(0)) / NUM_ENVS).sqrt()
        assert ((mine.mean(0) - theirs.mean(0)).abs() <= 5 * error + 1e-6).all(), key
    assert ours._runners["step"].repairs == 0
