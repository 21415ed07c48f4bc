import math
from contextlib import closing

import pytest
import torch
from support.contract import Case, Contract
from support.npu import HOST_READS
from torch.utils._python_dispatch import TorchDispatchMode

from torchrl_ext import make_env, train, wrap_env
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.envs.lab import resets as lab_resets
from torchrl_ext.runs.tables import read_rows

pytestmark = [pytest.mark.extra("mjlab"), pytest.mark.filterwarnings("error:torchrl_ext")]
TASK, LIMIT = "Mjlab-Cartpole-Balance", 6


def make(count, seed):
    return wrap_env(simulator(count), seed=seed)


def simulator(count, **fields):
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
    vars(config).update(fields)
    return ManagerBasedRlEnv(config, "cpu")


def logging(count, device="cpu"):
    """With 20 more terms in mjlab's own log: tensors, floats, a vector, and one that comes late."""
    from mjlab.managers import CurriculumTermCfg, RewardTermCfg

    def reward(env):
        if env.common_step_counter == 15:  # No episode ends in this step.
            env.extras["log"]["Late"] = 7.0
        env.extras["log"]["Vector"] = torch.tensor([1.0, 2.0, 6.0])
        return torch.ones(env.num_envs)

    rewards = {f"r{k}": RewardTermCfg(func=reward, weight=k + 1) for k in range(9)}
    levels = {f"c{k}": CurriculumTermCfg(func=lambda env, ids, k=k: k / 2) for k in range(9)}
    env = simulator(count, rewards=rewards, curriculum=levels)
    env.termination_manager.get_term_cfg("fast").func = lambda env: env.episode_length_buf < 0
    return env


class HostReads(TorchDispatchMode):
    """Counts the ops for which a GPU would make the host wait."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        self.count += name in HOST_READS or any(
            getattr(i, "dtype", 0) is torch.bool for i in indices
        )
        return op(*args, **(kwargs or {}))

    def leave_out(self, method):
        def call(*args, **kwargs):
            before, result = self.count, method(*args, **kwargs)
            self.count = before
            return result

        return call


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


def test_a_step_adds_no_read_however_many_terms_are_logged():
    reads, inner = HostReads(), logging(3)
    inner.step, inner.reset = reads.leave_out(inner.step), reads.leave_out(inner.reset)
    with closing(wrap_env(inner)) as env:
        data = env.reset()
        with reads:
            for _ in range(LIMIT):
                stepped, data = env.step_and_maybe_reset(data.update(env.full_action_spec.zero()))
    assert reads.count == 0
    assert sum(given.all() for given in stepped["next", "has_info"].values()) >= 20
    assert (stepped["next", "info", "log.Curriculum/c3"] == 1.5).all()


def test_a_step_reads_as_often_as_one_of_mjlab_alone():
    alone, env = simulator(3), wrap_env(simulator(3))
    alone.reset()
    data = env.reset().update(env.full_action_spec.zero())
    with closing(alone), HostReads() as theirs:
        alone.step(torch.zeros(3, 1))
    with closing(env), HostReads() as ours:
        env.step_and_maybe_reset(data)
    assert ours.count == theirs.count > 0


def test_another_version_keeps_its_mask_and_gives_the_same_data(monkeypatch):
    def rollout():
        with closing(make(4, seed=0)) as env:
            data = env.rollout(3 * LIMIT, break_when_any_done=False)
            return data, type(env.env._manual_reset_pending)

    actual, kind = rollout()
    monkeypatch.setattr(lab_resets, "KNOWN_VERSION", "0.")
    expected, plain_kind = rollout()
    assert (kind, plain_kind) == (lab_resets.PendingResets, torch.Tensor)
    assert actual["next", "done"].sum() >= 12 and (actual == expected).all()


def test_mjlab_still_refuses_a_step_before_a_reset_that_is_due():
    with closing(make(2, seed=0)) as env, pytest.raises(RuntimeError, match=r"\[0, 1\] must be"):
        for _ in range(LIMIT + 1):
            env.env.step(torch.zeros(2, 1))


def test_late_terms_and_vectors_reach_the_metrics(tmp_path):
    env = {"name": f"py:{__file__}:logging", "num_envs": 2}
    settings = {"env": env, "rollout_steps": LIMIT, "total_frames": 8 * LIMIT, "eval.episodes": 1}
    train("ppo", {**settings, "run_dir": tmp_path, "device": "cpu"})
    rows = read_rows(tmp_path / "metrics.csv")
    assert [row["info/log.Late"] for row in rows] == ["", "", "7.0", ""]
    assert [row["info/log.Vector"] for row in rows] == ["3.0"] * 4


def test_with_a_finite_horizon_a_time_out_is_terminal():
    name = f"mjlab:{TASK}"
    with closing(make_env(name, 2, episode_length_s=0.12, is_finite_horizon=True)) as env:
        data = env.rollout(6, break_when_any_done=False)["next"]
    assert data["terminated"].sum() == 4 and not data["truncated"].any()


def test_ppo_learns_a_task_and_logs_its_episodes(tmp_path):
    env = {"name": f"mjlab:{TASK}", "num_envs": 32, "kwargs": {"episode_length_s": 5}}
    settings = {"env": env, "rollout_steps": 25, "total_frames": 24_000, "algo.lr": 1e-3}
    summary = train("ppo", {**settings, "run_dir": tmp_path, "device": "cpu"})
    ended = [row for row in read_rows(tmp_path / "metrics.csv") if row["episode_return"]]
    assert summary["eval_return"] > 1.5 * float(ended[0]["episode_return"])
    for row in ended:  # mjlab logs the reward per second.
        logged = 5 * float(row["info/log.Episode_Reward/smooth_reward"])
        assert math.isclose(logged, float(row["episode_return"]), rel_tol=1e-3)


def test_a_run_takes_its_settings_from_the_tasks_rsl_rl_config(tmp_path):
    settings = {"env.name": f"mjlab:{TASK}", "settings_from": "rsl_rl", "env.num_envs": 4}
    settings |= {"total_frames": 128, "eval.episodes": 1, "eval.max_steps": 2, "run_dir": tmp_path}
    train("ppo", settings)
    config = TrainedRun(tmp_path).config
    assert (config.rollout_steps, config.model.hidden) == (32, [64, 64])
    assert (config.model.std_type, config.model.init) == ("scalar", "uniform")
    assert config.model.critic_keys == ["critic"] and config.env.random_first_lengths
