"""Nothing is lost: signals, crashes, damage and a full disk."""

import csv
import errno
import os
import signal
from functools import partial
from pathlib import Path

import filelock
import pytest
import torch
from support.launch import finish, start, wait_for, words
from support.troubles import SMALL, TROUBLED
from torchrl.envs import CatFrames, VecNorm

from torchrl_ext import make_env, train
from torchrl_ext.cli import main
from torchrl_ext.config.loading import load_config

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


@pytest.mark.filterwarnings("ignore::FutureWarning", "error:torchrl_ext")
@pytest.mark.parametrize("make", [VecNorm, partial(CatFrames, 3, -1)])
def test_a_fused_env_under_a_transform_goes_on_as_if_never_stopped(make):
    def transformed(num_envs, device):
        return make_env("torch:Pendulum", num_envs, device).append_transform(make(["observation"]))

    settings = {**QUICK, "env.name": transformed, "algo.lr_schedule": "constant", "fuse": "auto"}
    train("ppo", settings)
    resumed, unbroken = (
        train("ppo", {**settings, "total_frames": 400, "run_dir": name})
        for name in ("run", "whole")
    )
    assert resumed["collector_path"] == "fused"
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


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
    torch.save({"format": 4}, saved()[-1])
    with pytest.raises(ValueError, match="format 4"):
        train("ppo", QUICK)


@pytest.mark.parametrize(
    ("every", "batch", "interval"),
    [(None, 2048, 250_000), (None, 32_768, 50 * 32_768), (1000, 32_768, 1000), (0, 64, 0)],
)
def test_checkpoints_are_at_least_fifty_iterations_apart_by_default(every, batch, interval):
    config = load_config("ppo", [("checkpoint.every_frames", every)])
    assert config.checkpoint.interval(batch) == interval
