"""Real envs of other projects train, and are deployed as they were trained."""

import pytest
from support.deployment import assert_deployed_as_trained
from support.runs import run

others = pytest.mark.extra("third-party")


@pytest.mark.parametrize(
    ("algo", "name", "more"),
    [
        ("ppo", "Blackjack-v1", {}),
        ("dqn", "Blackjack-v1", {}),
        ("dqn", "FrozenLake-v1", {}),
        ("ppo", "Taxi-v4", {}),
        ("ppo", "Humanoid-v5", {}),
        *(
            pytest.param(*case, marks=others)
            for case in [
                ("ppo", "minigrid:MiniGrid-Empty-5x5-v0", {"env.leave_out": ["mission"]}),
                ("dqn", "minigrid:MiniGrid-DoorKey-5x5-v0", {"env.leave_out": ["mission"]}),
                ("sac", "gymnasium_robotics:FetchReach-v4", {}),
                ("ppo", "gymnasium_robotics:PointMaze_UMaze-v3", {}),
                ("td3", "highway_env:parking-v0", {}),
                ("dqn", "highway_env:highway-fast-v0", {}),
            ]
        ),
    ],
)
def test_it_trains_and_is_deployed(algo, name, more, tmp_path):
    assert_deployed_as_trained(run(f"gym:{name}", {**more, "run_dir": tmp_path}, algo))
