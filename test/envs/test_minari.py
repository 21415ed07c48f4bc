import json
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from support.demonstrations import Masked, clone, nested, record
from support.runs import joined, run

from torchrl_ext import UsageError, wrap_env
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.replay.demonstrations import episodes
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks

pytestmark = [pytest.mark.extra("minari"), pytest.mark.filterwarnings("error:torchrl_ext")]


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def frames(source, env):
    env = wrap_env(env)
    env.track_masks()
    agent = ALGORITHMS["ppo"].make_agent(env, PPOConfig(), ModelConfig())
    return joined(episodes(source, agent, env, Ranks(CPU)))


def collect(torques):
    """By Minari's own DataCollector, in episodes of four steps. Returns what each step gave."""
    import minari

    env = minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=4))
    steps = []
    for i, torque in enumerate(torques):
        if i % 4 == 0:
            env.reset(seed=i)
        steps.append(env.step(np.float32([torque]))[:2])
    with warnings.catch_warnings(action="ignore"):
        env.create_dataset("pendulum/own-v0")
    env.close()
    return steps


def test_a_dataset_of_minaris_own_collector_is_read():
    torques = np.linspace(-2, 2, 10)
    after, rewards = zip(*collect(torques), strict=True)
    read = frames("minari:pendulum/own-v0", gymnasium.make("Pendulum-v1"))
    np.testing.assert_array_equal(read["next.observation"], after)
    np.testing.assert_allclose(read["reward"][:, 0], rewards, 1e-6)
    np.testing.assert_allclose(read["sample"][:, 0], torques / 2, 1e-6)
    assert read["done"].nonzero()[:, 0].tolist() == [3, 7, 9] and not read["terminated"].any()
    with pytest.raises(UsageError, match=r"'observations' has the shape \(3,\)"):
        frames("minari:pendulum/own-v0", gymnasium.make("MountainCarContinuous-v0"))


@pytest.mark.parametrize("env", [nested, Masked, "gym:CartPole-v1"])
def test_a_recording_is_what_an_npz_would_hold_and_can_be_cloned(env, capsys):
    import minari

    summary = run(env, {"eval.max_steps": 500})
    assert record(summary, "minari:toy/own-v0") == record(summary, "log.npz") == 0
    make = env if callable(env) else lambda: gymnasium.make("CartPole-v1")
    torch.testing.assert_close(frames("minari:toy/own-v0", make()), frames("log.npz", make()))
    assert record(summary, "minari:toy/own-v0") == 2
    assert "exists already" in capsys.readouterr().err
    dataset = minari.load_dataset("toy/own-v0")
    assert dataset.total_episodes == 2 and dataset.action_space == make().action_space
    cloned = [clone(env, {"algo.demonstrations": x}) for x in ("minari:toy/own-v0", "log.npz")]
    assert cloned[0]["weights_sha256"] == cloned[1]["weights_sha256"]


def test_what_is_wrong_is_named_and_no_env_is_imported(tmp_path):
    def refused(name, message):
        with pytest.raises(UsageError, match=message):
            frames(f"minari:{name}", gymnasium.make("Pendulum-v1"))

    refused("pendulum/own-v0", "minari download pendulum/own-v0")
    refused("pendulum", "no id of a Minari dataset")
    collect([0, 0, 0, 0, 0, np.nan])
    refused("pendulum/own-v0", "'next_observations' is nan at episode 1, step 1")
    folder = tmp_path / "datasets/pendulum/own-v0/data"
    (folder / "main_data.hdf5").write_bytes(b"cut short")
    refused("pendulum/own-v0", "Minari cannot read")
    metadata = json.loads((folder / "metadata.json").read_text())
    del metadata["action_space"]
    (folder / "metadata.json").write_text(json.dumps(metadata))
    refused("pendulum/own-v0", "would import the env")
