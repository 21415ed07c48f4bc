import gymnasium
import numpy as np
import pytest
import torch
from support.launch import finish, start
from torchrl.envs.utils import check_env_specs

from torchrl_ext import make_env

NAMES = [
    *("CartPole-v1", "gym:Pendulum-v1", "gym:HalfCheetah-v5", "gym:FrozenLake-v1"),
    *("gym:support.tasks:Picture-v0", "gym:support.tasks:Groups-v0"),
    *("torch:CartPole", "torch:Pendulum", "py:workloads:cartpole"),
]


@pytest.mark.parametrize("name", NAMES)
def test_specs_hold_and_a_seed_reproduces(name):
    def rollout(seed):
        env = make_env(name, 3, seed=seed)
        torch.manual_seed(seed)
        return env.rollout(30, break_when_any_done=False)

    check_env_specs(make_env(name, 3), break_when_any_done=False)
    first = rollout(0)
    assert first.shape == (3, 30) and (first == rollout(0)).all() and (first != rollout(1)).any()
    assert torch.float64 not in {value.dtype for value in first.values(True, True)}


@pytest.mark.parametrize("name", ["CartPole", "Pendulum"])
def test_torch_tasks_follow_gymnasium_step_by_step(name):
    env, reference = make_env(f"torch:{name}", 1, seed=0), gymnasium.make(f"{name}-v1")
    data, ends = env.reset(), 0
    reference.reset(seed=0)
    for _ in range(450):
        reference.unwrapped.state = env.state[0].double().numpy()
        action = env.rand_action(data)["action"][0].numpy()
        observation, reward, terminated, truncated, _ = reference.step(action[()])
        stepped, data = env.step_and_maybe_reset(data)
        result = stepped["next"][0]
        np.testing.assert_allclose(result["observation"], observation, atol=1e-5)
        np.testing.assert_allclose(result["reward"], reward, atol=1e-4)
        assert (result["terminated"], result["truncated"]) == (terminated, truncated)
        if terminated or truncated:
            reference.reset()
            ends += 1
    assert ends >= 2


def test_the_final_observation_is_kept_and_the_next_step_starts_from_a_reset():
    data = make_env("CartPole-v1", 2, seed=0).rollout(100, break_when_any_done=False)
    ended = data["next", "terminated"][:, :-1, 0]
    assert ended.sum() > 2
    assert (data["next", "observation"][:, :-1][ended][:, 2].abs() > 0.2).all()
    assert (data["observation"][:, 1:][ended].abs() <= 0.05).all()


def test_neighbouring_seeds_share_no_env():
    starts = torch.cat(
        [make_env("Pendulum-v1", 8, seed=seed).reset()["observation"] for seed in (0, 1)]
    )
    assert len(starts.unique(dim=0)) == 16


def test_a_factory_in_a_file_gets_its_arguments(tmp_path):
    (path := tmp_path / "my env.py").write_text(
        "import workloads\n"
        "def make(num_envs, device, extra=0): return workloads.Pendulum(num_envs + extra, device)"
    )
    assert make_env(f"py:{path}:make", 2).batch_size == (2,)
    with pytest.raises(ValueError, match=r"batch size \[3\]"):
        make_env(f"py:{path}:make", 2, extra=1)
    with pytest.raises(ValueError, match="extr"):
        make_env(f"py:{path}:make", 2, extr=1)


def test_building_a_mujoco_task_prints_and_writes_nothing(tmp_path):
    script = "import torchrl_ext; torchrl_ext.make_env('HalfCheetah-v5', 2)"
    assert "WARNING" not in finish(start(tmp_path, "-c", script))
    assert not list(tmp_path.iterdir())
