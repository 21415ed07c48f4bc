"""A script that has called `torch.set_default_device`. The host's memory has to stay there."""

import pytest
import torch
from support.twins import Learner, batches, compare
from tensordict.nn import TensorDictModule
from torchrl.modules import MLP

from torchrl_ext import SyncDataCollector, load_policy, make_env, train
from torchrl_ext.fusion import CallGraph

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]


@pytest.mark.parametrize("on_card", [True, False])
def test_an_update_is_replayed(card, on_card, monkeypatch):
    traces, trace = [], CallGraph.trace
    monkeypatch.setattr(CallGraph, "trace", lambda *args: traces.append(1) or trace(*args))
    device = card.torch if on_card else "cpu"

    def script(wrap):
        learner = Learner(device=device)
        update = wrap(learner.update)
        for x in batches(12):
            update(x.to(device))
            learner.optimizer.param_groups[0]["lr"] *= 0.9
        return learner.state()

    with card.activate(), torch.device(card.torch):
        compare(script)
    assert len(traces) <= 3


@pytest.mark.parametrize("name", ["gym:Pendulum-v1", "torch:Pendulum", "mujoco:HalfCheetah"])
@pytest.mark.parametrize("on_card", [True, False])
def test_a_collector_gives_the_same_batches(card, name, on_card):
    def collect(default):
        with card.activate(), torch.device(default):
            torch.manual_seed(0)
            env = make_env(name, 3, device="cpu", seed=0)
            sizes = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
            network = MLP(*sizes, num_cells=[8], device="cpu")
            collector = SyncDataCollector(
                env,
                TensorDictModule(network, ["observation"], ["action"]),
                frames_per_batch=24,
                policy_device=card.torch if on_card else "cpu",
                env_device="cpu",
                storing_device="cpu",
                fuse=True,
            )
            batches = [collector.rollout().clone() for _ in range(3)]
            assert collector.plan.path != "stock", collector.plan.reason
        return batches[-1]["next"].to_dict()

    torch.testing.assert_close(collect(card.torch), collect("cpu"))


@pytest.mark.parametrize("preset", ["ppo/pendulum", "dqn/cartpole"])
def test_a_run_gives_the_same_policy(card, preset, tmp_path):
    settings = {"total_frames": 64, "env.num_envs": 4, "rollout_steps": 8, "device": str(card)}
    settings |= {"eval": {"episodes": 1, "max_steps": 2}, "model.hidden": [8], "fuse": False}
    if preset == "dqn/cartpole":
        settings["algo"] = {"random_frames": 0, "batch_size": 8, "updates_per_frame": 0.125}
    else:
        settings["algo"] = {"epochs": 1, "minibatches": 2}

    def outcome(default, name):
        with torch.device(default):
            summary = train(preset, {**settings, "run_dir": tmp_path / name})
            action = load_policy(tmp_path / name)([0.5] * (4 if "cartpole" in preset else 3))
        return summary["weights_sha256"], action.tolist()

    assert outcome(card.torch, "there") == outcome("cpu", "here")
