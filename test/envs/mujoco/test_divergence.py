"""Worlds whose physics blows up."""

import pytest
import torch

from torchrl_ext import SyncDataCollector

pytest.importorskip("mujoco.batch", exc_type=ImportError)  # mjlab pins an older MuJoCo.
from torchrl_ext.envs.mujoco.tasks import HalfCheetah


class Struck(HalfCheetah):
    """Each env is struck at an age of its own, in every episode."""

    ages, max_episode_steps = (), 6

    def act(self, action):
        due = self.steps + 1 == torch.tensor(self.ages)[:, None]
        self.data.qfrc_applied = 1e15 * due


@pytest.mark.filterwarnings("ignore:.*diverged")
@pytest.mark.parametrize("fuse", [False, "exact", True])
@pytest.mark.parametrize("ages", [(0, 2, 5), (3, 3, 3)])
def test_the_first_divergence_is_kept_until_all_are_reset(fuse, ages):
    env = Struck(3, ages=ages)
    collector = SyncDataCollector(env, frames_per_batch=3 * 20, fuse=fuse)
    for _ in range(2):
        collector.reset()
        assert env.steps_to_divergence().tolist() == [0, 0, 0]
        collector.next()
        assert env.steps_to_divergence().tolist() == list(ages)
    assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason
