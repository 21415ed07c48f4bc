"""What goes wrong around a run costs no work, and is named."""

import errno
import io
import os
import shlex
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.launch import finish, start, torchrun, wait_for, words
from support.runs import (
    Toy,
    box,
    files_in,
    frames,
    rows,
    run,
    saved_buffers,
    settings_for,
    toy,
)

from torchrl_ext import RunError, UsageError, train
from torchrl_ext.cli import main

HERE = {"run_dir": "run", "checkpoint.every_frames": 16}
LONGER = {**HERE, "total_frames": 80}
ALL_FRAMES = [16, 32, 48, 64, 80]
NAMED = "py:support.runs:Toy"


def once(step, trouble):
    """An env whose reward, the first time that one of them reaches this step, is trouble()."""
    waiting = [trouble]
    return toy(pay=lambda env, _: waiting.pop()() or 0 if waiting and env.total == step else 1.0)


def command(algo="ppo", **more):
    return ["train", algo, *words(settings_for(algo, {"env.name": NAMED, **HERE, **more}))]


class Broken(io.StringIO):
    def write(self, text):
        raise OSError(errno.EPIPE, "closed")

    flush = lambda self: self.write("")  # noqa: E731


def test_output_that_fails_costs_no_training(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(sys, "stdout", Broken())
    monkeypatch.setattr("torchrl_ext.training.writer.draw_curves", fail)
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", fail)
    with pytest.warns(UserWarning) as warned:
        run(toy(info=lambda env: print("step") or {}), {**LONGER, "logger": "tensorboard"})
    assert [str(w.message).split()[1] for w in warned][-2:] == ["tensorboard", "curves.png"]
    assert frames() == ALL_FRAMES and Path("run/summary.json").exists()


def test_sighup_saves_and_its_advice_can_be_pasted():
    env, folder = once(10, lambda: os.kill(os.getpid(), signal.SIGHUP)), "my run; (2)"
    with pytest.raises(KeyboardInterrupt, match="Saved at 32 frames") as stop:
        run(env, {"run_dir": folder})
    assert shlex.split(str(stop.value))[-1] == f"run_dir={folder}"


def test_an_env_that_changes_directory_does_not_move_the_run(tmp_path):
    os.mkdir("assets")
    run(once(10, lambda: os.chdir("assets")), LONGER)
    assert Path.cwd() == tmp_path and frames() == ALL_FRAMES and not os.listdir("assets")


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize("what", ["observation", "reward"])
def test_a_huge_value_stops_the_run_and_leaves_it_resumable(algo, what):
    huge = [1e25]

    def value(env, *_):
        return huge.pop() if huge and env.total == 19 else 0.1 * env.t

    env = toy(pay=value) if what == "reward" else toy(see=lambda e: np.full(3, value(e), "f"))
    with pytest.raises(RunError, match="beyond|diverged"):
        run(env, LONGER, algo)
    assert run(env, LONGER, algo)["frames"] == 80 and frames() == ALL_FRAMES


def test_exiting_and_a_vanished_folder_are_failures():
    with pytest.raises(RunError, match=r"sys.exit\(0\) on rank 0"):
        run(once(10, lambda: sys.exit(0)))
    with pytest.raises(RunError, match="moved or deleted"):
        run(once(10, lambda: shutil.rmtree("run")), HERE)
    with pytest.raises(UsageError, match="~nobody_at_all"):
        run(toy(), {"run_dir": "~nobody_at_all/run"})


def test_a_hung_env_is_reported_with_its_rank(capsys):
    printed = []

    def reported():
        printed.append(capsys.readouterr().err)
        return "rank 0 has made no progress" in "".join(printed)

    run(once(10, lambda: wait_for(reported)), {"distributed.timeout": 1})
    assert reported()


def test_a_killed_save_leaves_no_litter_for_good():
    run(Toy, HERE)
    Path("run/checkpoints/.000000000056.pt.partial").write_bytes(b"half")
    run(Toy, LONGER)
    assert {path.suffix for path in Path("run/checkpoints").iterdir()} == {".pt"}


def test_results_without_their_checkpoints_are_not_overwritten():
    run(Toy, HERE)
    shutil.rmtree("run/checkpoints")
    before = files_in("run")
    with pytest.raises(UsageError, match="checkpoints are gone"):
        run(Toy, HERE)
    assert files_in("run") == before


def test_the_users_own_config_is_kept():
    os.mkdir("run")
    Path("run/config.yaml").write_text(mine := "# My notes.\nrun_dir: run\n")
    with pytest.warns(UserWarning, match="kept as config.kept1.yaml"):
        train("run/config.yaml", settings_for(more={"env.name": Toy}))
    assert Path("run/config.kept1.yaml").read_text() == mine


def with_an_index(text):
    lines = text.splitlines()
    return "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(lines))


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.rstrip("\n"),
        lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
        lambda text: text.replace("\n16,", "\n16.0,"),
        with_an_index,
    ],
)
def test_metrics_that_were_saved_again_are_read_as_they_were_meant(resave):
    run(Toy, HERE)
    before, path = rows("run"), Path("run/metrics.csv")
    path.write_bytes(resave(path.read_text()).encode())
    run(Toy, LONGER)
    assert frames() == ALL_FRAMES and rows("run")[:3] == before


def test_metrics_that_cannot_be_read_are_kept_aside():
    run(Toy, HERE)
    path = Path("run/metrics.csv")
    path.write_text(text := path.read_text().replace(",", ";").replace(".", ","))
    with pytest.warns(UserWarning, match="kept as metrics.kept1.csv"):
        run(Toy, LONGER)
    assert Path("run/metrics.kept1.csv").read_text() == text


def test_tensorboard_shows_each_step_once():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    env = once(27, lambda: 1 / 0)
    settings = {**LONGER, "logger": "tensorboard", "checkpoint.every_frames": 32}
    with pytest.raises(ZeroDivisionError):
        run(env, settings)
    time.sleep(1)  # Its files are ordered by the second in their names.
    run(env, settings)
    shown = EventAccumulator("run/tensorboard").Reload().Scalars("kl")
    assert [point.step for point in shown] == ALL_FRAMES


def edit(old, new, path="run/config.yaml"):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_an_edited_config_is_obeyed_or_refused():
    run(NAMED, HERE)
    edit("total_frames: 48", "total_frames: 80")
    with pytest.raises(UsageError, match="edited to total_frames=80"):
        run(NAMED, HERE)
    with pytest.warns(UserWarning, match="kept as"):
        assert train("run/config.yaml")["frames"] == 80
    edit("lr: 0.0003", "lr: 0.01")
    with pytest.raises(UsageError, match="algo.lr=0.0003, not 0.01"):
        train("run/config.yaml")


def test_a_moved_run_resumes_where_it_now_is():
    run(NAMED, HERE)
    os.rename("run", "moved")
    train("moved/config.yaml", {"total_frames": 80})
    assert frames("moved") == ALL_FRAMES and not Path("run").exists()


def test_a_changed_env_is_named():

    sizes = [3]
    env = lambda: Toy(obs=box(sizes[-1]))  # noqa: E731
    run(env, HERE)
    sizes.append(4)
    with pytest.raises(UsageError, match=r"env has changed.*\[3\] and is now float32 \[4\]"):
        run(env, LONGER)


def test_launches_in_the_same_second_get_separate_folders():
    assert len({run(Toy, {"run_dir": None})["run_dir"] for _ in range(3)}) == 3


def test_the_adaptive_schedule_respects_a_small_rate_and_a_kl_of_zero():
    one_update = {"algo.epochs": 1, "algo.minibatches": 1, "algo.lr_schedule": "adaptive"}
    summary = run(Toy, {**one_update, "algo.lr": 1e-7})
    assert [float(row["lr"]) for row in rows(summary)] == pytest.approx([1e-7] * 3)


def test_a_run_that_will_make_no_update_says_so():
    with pytest.warns(UserWarning, match="no update, with algo.random_frames=5000"):
        run(Toy, {"algo.random_frames": 5000}, "sac")


@pytest.mark.slow
def test_a_hung_worker_does_not_outlive_its_run(tmp_path):
    Path("hung.py").write_text(
        "import os, pathlib, time\nfrom support.runs import toy\n"
        "note = lambda: pathlib.Path(f'{os.getpid()}.pid').touch()\n"
        "make = toy(pay=lambda *_: note() or time.sleep(200))\n"
    )
    more = {"env.name": "py:hung.py:make", "env.num_workers": 1}
    process = start(tmp_path, "-m", "torchrl_ext", *command(**more))
    wait_for(lambda: list(tmp_path.glob("*.pid")), process)
    try:
        process.kill()
        process.communicate(timeout=30)  # The worker holds the pipe open for as long as it lives.
    finally:
        with suppress(ProcessLookupError):
            os.kill(int(next(tmp_path.glob("*.pid")).stem), signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL


@pytest.mark.slow
def test_a_buffer_survives_any_sequence_of_rank_counts(tmp_path):

    odd = {"env.num_envs": 1, "rollout_steps": 5}
    assert main(command("sac", **odd, total_frames=25)) == 0
    finish(torchrun(tmp_path, "-m", "torchrl_ext", *command("sac", **odd, total_frames=35)))
    assert [len(each["reward"]) for each in saved_buffers("run")] == [18, 17]
    assert main(command("sac", **odd, total_frames=45)) == 0
    assert len(saved_buffers("run")[0]["reward"]) == 45
