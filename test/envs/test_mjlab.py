import math

import pytest
import torch
from support.contract import Case, Contract

from torchrl_ext import train, wrap_env
from torchrl_ext.training.run_dir import read_rows

pytestmark = [pytest.mark.extra("mjlab"), pytest.mark.filterwarnings("error:torchrl_ext")]
TASK, LIMIT = "Mjlab-Cartpole-Balance", 6


def make(count, seed):
    """The task never terminates, so this one gets a rule for it, and observes its raw state."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.managers import ObservationGroupCfg, ObservationTermCfg, TerminationTermCfg
    from mjlab.tasks.registry import load_env_cfg

    def state(env):
        data = env.scene["cartpole"].data
        return torch.cat([data.joint_pos, data.joint_vel], 1)

    config = load_env_cfg(TASK)
    config.scene.num_envs = count
    config.episode_length_s = (LIMIT - 0.5) * config.decimation * config.sim.mujoco.timestep
    config.observations = {"actor": ObservationGroupCfg({"state": ObservationTermCfg(state)})}
    config.terminations["fast"] = TerminationTermCfg(lambda env: state(env)[:, 2] > 1.5)
    return wrap_env(ManagerBasedRlEnv(config, "cpu"), seed=seed)


class TestMjlab(Contract):
    @pytest.fixture
    def case(self):
        return Case(
            make,
            LIMIT,
            fallen=lambda seen: seen[..., 2] > 1.5,
            fresh=lambda seen: (seen[..., 2:].abs() <= 0.05).all(-1),
            moved=lambda now, then: ((then - now)[..., 2].abs() - 0.5).abs() < 0.1,
        )


def test_ppo_learns_a_task_and_logs_its_episodes(tmp_path):
    env = {"name": f"mjlab:{TASK}", "num_envs": 32, "kwargs": {"episode_length_s": 5}}
    settings = {"env": env, "rollout_steps": 25, "total_frames": 24_000, "algo.lr": 1e-3}
    summary = train("ppo", {**settings, "run_dir": tmp_path, "device": "cpu"})
    ended = [row for row in read_rows(tmp_path / "metrics.csv") if row["episode_return"]]
    assert summary["eval_return"] > 1.5 * float(ended[0]["episode_return"])
    for row in ended:  # mjlab logs the reward per second.
        logged = 5 * float(row["info/log.Episode_Reward/smooth_reward"])
        assert math.isclose(logged, float(row["episode_return"]), rel_tol=1e-3)
