"""Runs that have to reach a return, and what can be done with them afterwards."""

import csv
import json

import imageio.v2 as imageio
import onnxruntime
import pytest
import torch
from support.launch import finish, start
from torch import nn

from torchrl_ext import make_env, train
from torchrl_ext.cli import main
from torchrl_ext.deployment.export import export_policy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import CPU
from torchrl_ext.modules.agent import Policy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:torchrl_ext")]


def toy(task, folder, **settings):
    quick = {"rollout_steps": 16, "total_frames": 6000, "algo.epochs": 4, "algo.minibatches": 2}
    named = {"env.name": f"gym:support.tasks:{task}-v0", "algo.lr": 5e-3, "model.hidden": [32]}
    return train("ppo", {**quick, **named, "run_dir": folder, "device": "cpu", **settings})


@pytest.mark.curves
def test_cartpole_is_solved_and_the_run_directory_is_whole(tmp_path, capsys):
    folder = tmp_path / "café run"
    assert (
        main(["train", "ppo/cartpole", f"run_dir={folder}", "device=cpu", "logger=tensorboard"])
        == 0
    )
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["eval_return"] >= 475 and summary["frames_per_second"] > 0
    assert (summary["frames"], summary["world_size"]) == (100_352, 1)
    assert (summary["device"], summary["collector_path"]) == ("cpu", "split")
    assert imageio.imread(folder / "curves.png").std() > 0
    assert list(folder.rglob("events.out.tfevents.*"))
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [int(row["frames"]) for row in rows] == list(range(512, 100_353, 512))
    assert all(row["episode_return"] == row["episode_length"] for row in rows)
    assert "100,352/100,352 frames" in (printed := capsys.readouterr().out) and "\r" not in printed

    video = tmp_path / "pole.gif"
    assert (
        main(["eval", str(folder), "--video", str(video), "eval.episodes=3", "eval.max_steps=9"])
        == 0
    )
    assert "Evaluation return 9.0 +/- 0.0" in capsys.readouterr().out
    assert len(imageio.mimread(video)) > 1


@pytest.mark.curves
@pytest.mark.parametrize(
    ("name", "task"), [("sac", "DeferredAim"), ("td3", "DeferredAim"), ("dqn", "Deferred")]
)
def test_off_policy_algorithms_learn_what_pays_only_a_step_later(name, task, tmp_path):
    algo = {"lr": 3e-3, "tau": 0.05, "random_frames": 256, "batch_size": 64, "updates_per_frame": 1}
    settings = {"env.name": f"gym:support.tasks:{task}-v0", "model.hidden": [32, 32], "algo": algo}
    summary = train(name, {**settings, "total_frames": 3000, "run_dir": tmp_path, "device": "cpu"})
    assert summary["eval_return_min"] > 0.93


LOAD = """
import sys, torch
policy = torch.export.load("policy.pt2").module()
torch.save([policy(batch) for batch in torch.load("inputs.pt")], "outputs.pt")
assert not {"torchrl", "torchrl_ext", "tensordict"} & sys.modules.keys()
"""


def test_pendulum_is_solved_and_its_export_gives_the_trainers_actions(tmp_path):
    summary = train(
        "ppo/pendulum", {"env.name": "torch:Pendulum", "run_dir": tmp_path, "device": "cpu"}
    )
    assert summary["eval_return"] > -220 and summary["collector_path"] == "fused"
    assert main(["export", str(tmp_path), "--onnx"]) == 0
    env = make_env("torch:Pendulum", 50, seed=1)
    data = Policy(TrainedRun(tmp_path).agent(env, CPU), 50, deterministic=True)(env.reset())
    seen, expected = data["observation"], data["action"].detach()
    assert expected.abs().max() == 2
    torch.save([seen, seen[:1]], tmp_path / "inputs.pt")
    finish(start(tmp_path, "-c", LOAD))
    torch.testing.assert_close(torch.load(tmp_path / "outputs.pt"), [expected, expected[:1]])
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(["action"], {"observation": seen.numpy()})
    torch.testing.assert_close(torch.from_numpy(actions), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cell", ["gru", "lstm", None])
def test_only_a_recurrent_policy_recalls(cell, tmp_path):
    settings = {"model.recurrent": cell, "model.recurrent_size": 16, "eval.episodes": 100}
    result = toy("Recall", tmp_path, **settings)["eval_return"]
    assert result == 1 if cell else result < 0.7
    if cell:
        policy = torch.export.load(export_policy(TrainedRun(tmp_path), onnx=False)[0]).module()
        memory = torch.zeros(2, 32 if cell == "lstm" else 16)
        for seen in ([[-1, 0], [1, 0]], [[0, 0]] * 2, [[0, 0]] * 2, [[0, 1]] * 2):
            action, memory = policy(torch.tensor(seen).float(), memory)
        assert action.tolist() == [0, 1]


@pytest.mark.parametrize("shared", [False, True])
def test_images(shared, tmp_path):
    settings = {"total_frames": 2000, "model.shared_cnn": shared}
    assert toy("Picture", tmp_path, **settings)["eval_return"] == 1
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    weights = torch.load(checkpoint)["policies"]["main"]["weights"].values()
    assert sum(tensor.ndim == 4 for tensor in weights) == (2 if shared else 4)
    pictures = torch.zeros(2, 12, 12, 3, dtype=torch.uint8)
    pictures[0, :6] = pictures[1, 6:] = 255
    policy = torch.export.load(export_policy(TrainedRun(tmp_path), onnx=False)[0]).module()
    assert policy(pictures).tolist() == [0, 1]


def test_groups_of_observations_and_multi_discrete_actions(tmp_path):
    groups = {"model.actor_keys": ["policy"], "model.critic_keys": ["privileged"]}
    assert toy("Groups", tmp_path, **groups)["eval_return"] == 1
    policy = torch.export.load(export_policy(TrainedRun(tmp_path), onnx=False)[0]).module()
    actions = policy({"policy.cue": torch.tensor([0, 1, 1]), "policy.noise": torch.rand(3, 3)})
    assert actions.tolist() == [[5, 1], [6, 0], [6, 0]]


def test_the_users_own_networks(tmp_path):
    built = {}

    def networks(role, shapes, outputs):
        built[role] = nn.Sequential(
            nn.Linear(*shapes["observation"], 8), nn.GELU(), nn.Linear(8, outputs)
        )
        return built[role]

    assert toy("Cue", tmp_path, fuse=True, **{"model.factory": networks})["eval_return"] == 1
    assert built["actor"](torch.tensor([[-1.0, 0], [1, 0]])).argmax(-1).tolist() == [0, 1]
