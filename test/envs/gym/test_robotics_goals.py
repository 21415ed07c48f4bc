"""Hindsight on the envs of Gymnasium-Robotics."""

import pytest
from support.reaching import filled

from torchrl_ext import make_env

pytestmark = [pytest.mark.extra("third-party"), pytest.mark.filterwarnings("error:torchrl_ext")]


def test_fetch_is_relabelled():
    env = make_env("gym:gymnasium_robotics:FetchReach-v4", seed=0)
    frames = filled(env, 50, hindsight=True).frames()
    distances = (frames["next.achieved_goal"] - frames["now.desired_goal"]).norm(dim=1)
    assert frames["reward"].flatten().tolist() == (-(distances > 0.05).float()).tolist()
    assert len(distances) == 250 and (distances == 0).any() and not frames["terminated"].any()


def test_a_maze_that_ends_on_success_is_relabelled():
    """Its `compute_terminated` gives one flag for a whole batch."""
    env = make_env("gym:gymnasium_robotics:PointMaze_UMaze-v3", seed=0, continuing_task=False)
    frames = filled(env, 300, hindsight=True, buffer_frames=2000).frames()
    distances = (frames["next.achieved_goal"] - frames["now.desired_goal"]).norm(dim=1)
    assert frames["terminated"].flatten().tolist() == (distances <= 0.45).tolist()
    assert frames["reward"].flatten().tolist() == (distances <= 0.45).tolist()
    assert 0 < frames["terminated"][300:].float().mean() < 1
