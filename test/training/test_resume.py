"""Nothing is lost: signals, crashes, damage and a full disk."""

import csv
import errno
import json
import os
import shutil
import signal
import warnings
from pathlib import Path

import filelock
import pytest
import torch
from support.launch import finish, start, wait_for, words
from support.runs import saved_buffers
from support.troubles import SMALL, TROUBLED

from torchrl_ext import train
from torchrl_ext.cli import main
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.saved import FORMER_PRESETS, values_of
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.training.evaluation.evaluator import evaluate_run

pytestmark = pytest.mark.slow

AWKWARD = {**SMALL, "env.name": "py:support.troubles:awkward", "total_frames": 4000, "fuse": True}
QUICK = {**SMALL, "env.name": "torch:CartPole", "total_frames": 200, "fuse": False}
TIMES = {"frames_per_second", "collect_seconds", "learn_seconds", "seconds"}


def metrics(folder="run"):
    rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    return [{name: value for name, value in row.items() if name not in TIMES} for row in rows]


def saved():
    return sorted(Path("run/checkpoints").glob("*.pt"))


def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    unbroken = train("ppo", {**AWKWARD, "run_dir": "unbroken"})
    assert unbroken["collector_path"] == "fused"
    for frames in (40, 1000):
        process = start(tmp_path, "-m", "torchrl_ext", "train", *words(AWKWARD))
        wait_for(lambda frames=frames: any(int(p.stem) >= frames for p in saved()), process)
        process.kill()
        finish(process, -signal.SIGKILL)
        with open("run/metrics.csv", "a") as file:
            file.write("99999,12")
    resumed = train("ppo", AWKWARD)
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert metrics() == metrics("unbroken")
    assert len(saved()) == 3


@pytest.mark.parametrize("more", [{"model.recurrent": "lstm"}, {"algo.lr_schedule": "adaptive"}])
def test_a_longer_total_goes_on_as_if_never_stopped(more):
    settings = {
        **QUICK,
        "algo.lr_schedule": "constant",
        "fuse": "auto",
        "total_frames": 400,
        **more,
    }
    train("ppo", {**settings, "total_frames": 200})
    resumed, unbroken = train("ppo", settings), train("ppo", {**settings, "run_dir": "unbroken"})
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert train("ppo", settings)["eval_return"] == resumed["eval_return"]
    assert metrics() == metrics("unbroken")


@pytest.mark.parametrize("preset", FORMER_PRESETS)
def test_a_run_keeps_the_values_that_its_preset_had(preset):
    env = "torch:CartPole" if preset.startswith("dqn") else "torch:Pendulum"
    small = {"env.name": env, "rollout_steps": 8, "eval.max_steps": 5, "fuse": False}
    small |= {"device": "cpu", "run_dir": "run"}
    train(preset, {**small, **FORMER_PRESETS[preset], "total_frames": 64})
    assert train(preset, {**small, "total_frames": 128})["frames"] == 128
    kept, new = values_of(load_config("run/config.yaml")), values_of(load_config(preset))
    assert all(new[key] != kept[key] == value for key, value in FORMER_PRESETS[preset].items())


def test_other_envs_reset_and_log_only_whole_episodes():
    settings = {**QUICK, "env.name": "Pendulum-v1", "env.kwargs": {"max_episode_steps": 30}}
    train("ppo", settings)
    train("ppo", {**settings, "total_frames": 400})
    ends = [(row["frames"], row["episode_length"]) for row in metrics() if row["episode_length"]]
    assert ends == [("160", "30.0"), ("360", "30.0")]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_and_exits(name, capsys):
    arguments = [
        "train",
        *words({**TROUBLED, "checkpoint.every_frames": 0}),
        f"env.kwargs.trouble={name}",
    ]
    before = signal.getsignal(getattr(signal, name))
    assert main(arguments) == 128 + getattr(signal, name)
    assert [path.stem for path in saved()] == ["000000000200"]
    assert "run_dir=run" in capsys.readouterr().err
    assert signal.getsignal(getattr(signal, name)) == before
    assert main(arguments) == 0


def test_nan_stops_the_run_and_leaves_the_last_checkpoint(capsys):
    assert main(["train", *words(TROUBLED), "env.kwargs.trouble=nan"]) == 1
    assert "('next', 'reward') is nan at env 0, step 7" in capsys.readouterr().err
    assert torch.load(saved()[-1])["frames"] == 160


def test_a_full_disk_leaves_the_last_checkpoint(monkeypatch):
    train("ppo", QUICK)
    before = {path: path.read_bytes() for path in saved()}

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 15_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(RuntimeError, match="No space left"):
        train("ppo", {**QUICK, "total_frames": 400})
    assert {path: path.read_bytes() for path in Path("run/checkpoints").iterdir()} == before


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[
        content.index(torch.load(path)["algorithm"]["optimizer"]["mean"].numpy().tobytes())
    ] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:999]),
    "one bit": flip_a_bit,
    "code": lambda path: torch.save({**torch.load(path), "frames": Trap()}, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, capsys):
    whole = train("ppo", QUICK)
    DAMAGE[damage](saved()[-1])
    with pytest.warns(UserWarning, match="000000000200.pt is damaged"):
        assert train("ppo", QUICK)["frames"] == whole["frames"]
    assert "Resuming at 160 frames" in capsys.readouterr().out
    assert not Path("sprung").exists()


def test_what_cannot_be_resumed_is_refused_and_left_alone():
    train("ppo", QUICK)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != ".lock"}
    with pytest.raises(ValueError, match="algo.lr=0.0003, not 0.1"):
        train("ppo", {**QUICK, "algo.lr": 0.1})
    with pytest.raises(ValueError, match="raised, not lowered"):
        train("ppo", {**QUICK, "total_frames": 100})
    with filelock.FileLock("run/.lock"), pytest.raises(ValueError, match="Another run"):
        train("ppo", QUICK)
    assert all(path.read_bytes() == content for path, content in before.items())
    torch.save({"format": 3}, saved()[-1])
    with pytest.raises(ValueError, match="format 3"):
        train("ppo", QUICK)


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("name", ["ppo", "ppo_gru", "ppo_lstm_shared", "sac", "td3", "dqn"])
def test_a_run_directory_of_format_1_still_opens(name):
    shutil.copytree(Path(__file__).parents[1] / "runs/format_1" / name, "old")
    before = json.loads(Path("old/summary.json").read_text())
    assert main(["export", "old"]) == 0
    assert evaluate_run(TrainedRun(Path("old")))["eval_return"] == pytest.approx(
        before["eval_return"], rel=1e-3
    )
    again = train("old/config.yaml", {"run_dir": "old"})
    assert again["weights_sha256"] == before["weights_sha256"]
    assert train("old/config.yaml", {"run_dir": "old", "total_frames": 160})["frames"] == 160
    assert [row["frames"] for row in metrics("old")] == ["40", "80", "120", "160"]
    (own,) = torch.load("old/checkpoints/000000000160.pt")["ranks"]
    (was,) = torch.load("old/checkpoints/000000000080.pt")["ranks"]
    for part in ("tensors", "carrier", "generators", "rebound") if was["envs"] else ():
        assert sorted(own["envs"][part]) == sorted(was["envs"][part]), "see STORED_NAMES"
    assert "ppo" in name or len(saved_buffers("old")[0]["reward"]) == 160


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("name", ["ppo", "td3", "distill", "mujoco"])
def test_a_run_directory_of_format_2_still_opens(name):
    """They have every optional method on, and a fused env that goes on without a warning."""
    if name == "mujoco":  # Another release of MuJoCo may have another size of state.
        warnings.filterwarnings("ignore", "torchrl_ext: the envs' saved state")
    shutil.copytree(Path(__file__).parents[1] / "runs/format_2" / name, "old")
    before = json.loads(Path("old/summary.json").read_text())
    assert main(["export", "old/checkpoints/best.pt"]) == 0
    again = train("old/config.yaml", {"run_dir": "old"})
    assert again["weights_sha256"] == before["weights_sha256"]
    assert again["eval_return"] == pytest.approx(before["eval_return"], rel=1e-3)
    assert train("old/config.yaml", {"run_dir": "old", "total_frames": 64})["frames"] == 64
    (was,), (own,) = (torch.load(f"old/checkpoints/{n:012d}.pt")["ranks"] for n in (32, 64))
    assert own["envs"]["tensors"].keys() == was["envs"]["tensors"].keys(), "see STORED_NAMES"
    assert name != "td3" or len(saved_buffers("old")[0]["reward"]) == 64 - 2 * 2


@pytest.mark.parametrize(
    ("every", "batch", "interval"),
    [(None, 2048, 250_000), (None, 32_768, 50 * 32_768), (1000, 32_768, 1000), (0, 64, 0)],
)
def test_checkpoints_are_at_least_fifty_iterations_apart_by_default(every, batch, interval):
    config = load_config("ppo", [("checkpoint.every_frames", every)])
    assert config.checkpoint.interval(batch) == interval
