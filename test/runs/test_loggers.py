"""What the real W&B client writes while it is offline."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.runs import rows, run, settings_for

from torchrl_ext.cli import main
from torchrl_ext.training.signals import Interrupted

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
BLOCK, HEADER = 32_768, 7  # Of the LevelDB log that a .wandb file is.


@pytest.fixture(autouse=True, scope="module")
def wandb(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(home))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_CONSOLE", "off")
        patch.setenv("WANDB_X_DISABLE_STATS", "true")  # These two would probe the machine.
        patch.setenv("WANDB_X_DISABLE_META", "true")
        import wandb

        yield wandb
        wandb.teardown()


def records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, joined = path.read_bytes(), HEADER, b""
    while place + HEADER <= len(content):
        if BLOCK - place % BLOCK < HEADER:
            place += BLOCK - place % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", content, place)
        joined += content[place + HEADER : place + HEADER + size]
        place += HEADER + size
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(joined)
            joined = b""


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def launches(folder):
    """What each launch in a folder has written, in order."""
    found = []
    for path in sorted(Path(folder).glob("wandb/offline-*/*.wandb"), key=os.path.getmtime):
        written = list(records(path))
        begun = next((each.run for each in written if each.HasField("run")), None)
        if begun is None:  # It was killed before anything reached the disk.
            continue
        history = [as_dict(each.history.item) for each in written if each.HasField("history")]
        found.append(SimpleNamespace(run=begun, config=as_dict(begun.config.update), rows=history))
    return found


def steps(launch):
    return [row["_step"] for row in launch.rows]


def logged(more=(), algo="ppo", **options):
    return run(
        "torch:Pendulum", {"logger": "wandb", "run_dir": "run", **dict(more)}, algo, **options
    )


def test_it_gets_the_config_and_one_row_for_each_iteration_with_its_evaluation():
    logged({"eval.every_frames": 32, "algo.lr": 0.002, "algo.random_frames": 32}, "td3")
    (launch,) = launches("run")
    assert (launch.config["algo"]["lr"], launch.config["model"]["hidden"]) == (0.002, [8])
    assert launch.run.display_name == "run" and steps(launch) == [16, 32, 48]
    evaluations = {row["frames"]: row for row in rows("run", "evaluations.csv")}
    for sent, row in zip(launch.rows, rows("run"), strict=True):
        row |= evaluations.get(row["frames"], {})
        sent = {name: value for name, value in sent.items() if not name.startswith("_")}
        assert sent == pytest.approx({name: float(cell) for name, cell in row.items() if cell})


def test_a_moved_run_goes_on_in_the_same_run_and_a_copy_does_not():
    logged()
    shutil.copytree("run", "copy", symlinks=True)
    logged({"run_dir": "copy", "total_frames": 64})
    shutil.move("run", "moved")
    logged({"run_dir": "moved", "total_frames": 80})
    first, second = launches("moved")
    assert (first.run.run_id, first.run.project) == (second.run.run_id, second.run.project)
    assert steps(second) == [64, 80] and second.config["total_frames"] == 80
    copied = launches("copy")[-1]
    assert copied.run.run_id != first.run.run_id and steps(copied) == [16, 32, 48, 64]


def test_iterations_that_are_run_again_are_sent_once():
    logged({"total_frames": 64, "checkpoint.every_frames": 32})
    max(Path("run/checkpoints").glob("0*.pt")).unlink()
    logged({"total_frames": 96})
    assert [steps(each) for each in launches("run")] == [[16, 32, 48, 64], [80, 96]]


def test_an_evaluation_that_a_resume_makes_up_for_is_sent_once():
    def interrupt(iteration):
        if iteration.frames == 32:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        logged({"eval.every_frames": 32}, callbacks=[interrupt])
    for frames in (64, 80):
        logged({"total_frames": frames}, callbacks=[interrupt])
    sent = [row for launch in launches("run") for row in launch.rows]
    assert [row["frames"] for row in sent if "eval_return" in row] == [32, 64, 80]
    assert [row["_step"] for row in sent] == [16, 32, 33, 48, 64, 80]


@pytest.mark.slow
def test_a_run_that_is_killed_loses_no_row(monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # It is to start a process of its own.
    settings = {"logger": "wandb", "run_dir": "run", "checkpoint.every_frames": 32}
    script = (
        f"import os, sys\nsys.path.append({str(Path(__file__).parents[1])!r})\n"
        "from support.runs import run\n"
        "def kill(iteration):\n"
        "    if iteration.frames == 64:\n"
        "        os.kill(os.getpid(), 9)\n"
        f"run('torch:Pendulum', {settings | {'total_frames': 96}}, callbacks=[kill])\n"
    )
    killed = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    logged({"total_frames": 96}, callbacks=[lambda iteration: None])
    assert steps(launches("run")[-1]) == [16, 32, 48, 64, 80, 96]


def test_rows_from_while_it_was_disabled_are_sent_later(wandb, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        wandb.teardown()  # It reads its variables once.
        logged()
    wandb.teardown()
    logged({"total_frames": 64})
    assert [steps(each) for each in launches("run")] == [[16, 32, 48, 64]]


def test_seeds_are_runs_of_one_group():
    settings = settings_for("ppo", {"logger": "wandb", "run_dir": "all", "total_frames": 16})
    assert main(["train", "ppo", "--seeds", "3,4", *(f"{k}={v}" for k, v in settings.items())]) == 0
    (first,), (second,) = launches("all/seed_3"), launches("all/seed_4")
    assert first.run.run_id != second.run.run_id
    assert first.run.run_group == second.run.run_group == "all"
    assert (second.run.display_name, second.config["seed"]) == ("all/seed_4", 4)


def test_the_users_own_run_stays_as_it_is(wandb):
    with wandb.init(project="theirs", dir=Path.cwd()) as own:
        logged()
        assert wandb.run is own
        wandb.log({"mine": 1})
    (theirs,), (ours,) = launches("."), launches("run")
    assert [row["mine"] for row in theirs.rows] == [1] and "algo" not in theirs.config
    assert steps(ours) == [16, 32, 48] and ours.run.project == "theirs"


def test_a_callback_can_add_to_a_row(wandb):
    logged(callbacks=[lambda iteration: wandb.log({"mine": 1}, step=iteration.frames)])
    assert [(row["frames"], row["mine"]) for row in launches("run")[0].rows] == [
        (frames, 1) for frames in (16, 32, 48)
    ]
    assert wandb.run is None
