"""The real Isaac Lab, on its Newton physics, which needs neither Isaac Sim nor a GPU."""

from contextlib import closing
from importlib.util import find_spec

import pytest
from support.contract import Case, Contract, Pusher
from support.launch import ROOT

from torchrl_ext import UsageError, make_env, train
from torchrl_ext.runs.tables import read_rows

pytestmark = [pytest.mark.extra("isaaclab"), pytest.mark.filterwarnings("error:torchrl_ext")]
NAME, LIMIT, STEP_SECONDS = "isaaclab:Isaac-Cartpole", 8, 1 / 60
MODEL = str(ROOT / "test" / "support" / "isaac" / "cartpole.usda")
LOCAL = {"scene.ground": None, "scene.robot.spawn.usd_path": MODEL}  # So nothing is downloaded.


def make(count, seed, **settings):
    """The cart starts near the middle, and may go 5 cm."""
    near = {"position_range": [-0.005, 0.005], "velocity_range": [-0.005, 0.005]}
    settings |= {f"events.reset_{part}_position.params": near for part in ("cart", "pole")}
    settings["terminations.cart_out_of_bounds.params.bounds"] = [-0.05, 0.05]
    settings["episode_length_s"] = (LIMIT - 0.5) * STEP_SECONDS
    return make_env(NAME, count, seed=seed, **LOCAL, **settings)


class TestIsaacLab(Contract):
    @pytest.fixture
    def case(self):
        return Case(
            make,
            LIMIT,
            fallen=lambda seen: seen[..., 0].abs() > 0.05,
            fresh=lambda seen: (seen.abs() <= 0.005).all(-1),
            moved=lambda now, then: ((then - now)[..., 2].abs() - 0.4).abs() < 0.1,
        )


def test_with_a_finite_horizon_a_time_out_is_terminal():
    with closing(make(2, 0, is_finite_horizon=True)) as env:
        data = env.rollout(LIMIT, Pusher(env.action_spec), break_when_any_done=False)["next"]
        with pytest.raises(UsageError, match="one env at a time"):
            make(2, 0)
    assert data["terminated"][1, :, 0].tolist() == [False] * (LIMIT - 1) + [True]
    assert not data["truncated"].any()


@pytest.mark.parametrize("override", ["physics=havok", "nonsense=1"])
def test_a_wrong_override_is_a_usage_error(override):
    with pytest.raises(UsageError, match=f"cannot configure.*{override}"):
        make(2, 0, overrides=[override])


@pytest.mark.skipif(find_spec("isaacsim") is not None, reason="It would start Isaac Sim.")
def test_physics_that_needs_isaac_sim_says_so():
    with pytest.raises(UsageError, match="Isaac Sim did not start"):
        make(2, 0, overrides=["physics=isaacsim_physx"])


def test_ppo_trains_a_direct_task_and_logs_its_terms(tmp_path):
    kwargs = {"scene.ground": None, "scene.cartpole.spawn.usd_path": MODEL, "episode_length_s": 0.1}
    env = {"name": f"{NAME}-Direct", "num_envs": 4, "kwargs": kwargs}
    settings = {"env": env, "rollout_steps": 12, "total_frames": 96, "eval.episodes": 2}
    summary = train("ppo", {**settings, "run_dir": tmp_path, "device": "cpu"})
    assert (summary["collector_path"], summary["eval_length"]) == ("split", 6)
    rows = read_rows(tmp_path / "metrics.csv")
    assert [row["info/log.Metrics/success_rate"] for row in rows] == ["1.0"] * 2
