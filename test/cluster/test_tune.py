"""Sweeps on real Ray Tune."""

import csv
import json
import signal
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from support import witness
from support.launch import finish, start, wait_for

from torchrl_ext import train, tune
from torchrl_ext.cluster.sweep_dir import SweepDir
from torchrl_ext.config.sweep import load_sweep
from torchrl_ext.runs.tables import read_rows

pytestmark = pytest.mark.extra("ray")


@pytest.fixture
def one_gpu():
    import ray

    ray.init("local", num_cpus=6, num_gpus=1, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()


def test_two_trials_of_two_learners_share_a_card_and_learn_apart(one_gpu, tmp_path):
    more = {"total_frames": 64 * 20, "ray.learners": 2, "algo.lr_schedule": "constant"}
    sweep = {
        "overrides": witness.settings(tmp_path, **more, **{"env.kwargs.company": 4}),
        "space": {"algo.lr": {"grid": [0.001, 0.004]}},
        "resources": {"cpu": 1, "gpu": 0.25},
        "run_dir": tmp_path / "sweep",
    }
    ranked = tune(sweep)
    digests = set()
    for trial in ranked:
        folder = tmp_path / "sweep" / trial["trial"]
        rows = read_rows(folder / "metrics.csv")
        assert [float(row["lr"]) for row in rows] == pytest.approx(
            [trial["settings"]["algo.lr"]] * 20
        )
        digests.add(json.loads((folder / "summary.json").read_text())["weights_sha256"])
    assert len(digests) == 2
    notes = witness.notes(tmp_path)
    assert [(note["held"]["GPU"], note["cards"][0]) for note in notes] == [(0.25, "0")] * 4
    assert len({note["port"] for note in notes}) == 2


def test_an_embedded_sweep_outlives_a_failure_and_an_interruption(tmp_path):
    import psutil

    (tmp_path / "sweep.yaml").write_text(
        """
base: ppo/cartpole
overrides:
  {total_frames: 12288, eval.episodes: 5, algo.epochs: 4, fuse: false,
   env.kwargs.wrappers: ["support.witness:Paced"]}
space:
  env.name: {grid: [CartPole-v1, "=Nothing-v0"]}
  algo.lr: {grid: [3e-3, 1e-9]}
resources: {cpu: 1.5}
scheduler: asha
run_dir: my sweep
"""
    )
    folder, command = tmp_path / "my sweep", ["-m", "torchrl_ext", "tune", "sweep.yaml"]
    two_cpus = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}  # One trial at a time, on any machine.
    process = start(tmp_path, *command, **two_cpus)
    wait_for(lambda: len(read_rows(folder / "trial_0000" / "metrics.csv")) > 10, process)
    children, listening = psutil.Process(process.pid).children(recursive=True), set()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            listening |= {c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"}
    process.send_signal(signal.SIGINT)
    assert "The sweep is unfinished" in finish(process, status=130)
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not psutil.wait_procs(children, 20)[1]
    assert list((folder / "trial_0000" / "checkpoints").iterdir())

    output = finish(start(tmp_path, *command, **two_cpus))
    table = list(csv.DictReader((folder / "results.csv").open()))
    assert [row["status"] for row in table] == ["finished", "stopped", "failed", "failed"], output
    assert table[0]["trial"] == "trial_0000" and int(table[1]["frames"]) < 12288
    assert f"trial_0001 stopped at {int(table[1]['frames']):,} frames" in output
    assert table[2]["env.name"] == "'=Nothing-v0" and "cannot make" in table[2]["error"]
    assert (folder / "sweep.png").stat().st_size and "Traceback" not in output
    assert "View detailed results" not in output
    best = {"total_frames": 512, "run_dir": tmp_path / "best"}
    assert train(folder / "best.yaml", best)["world_size"] == 1
    assert "lr: 0.003" in (tmp_path / "best" / "config.yaml").read_text()


@pytest.mark.parametrize("status", ["unfinished", "failed", "stopped"])
def test_asha_judges_by_what_a_trial_reported_before_the_sweep_was_resumed(tmp_path, status):
    from torchrl_ext.cluster.asha import Asha

    space = {"algo.lr": {"grid": [0.1, 0.2, 0.3]}}
    options = {"overrides": {"total_frames": 10000}, "space": space, "run_dir": tmp_path / "sweep"}
    sweep = load_sweep({"base": "ppo/cartpole", **options})
    with closing(SweepDir(sweep)) as folder:
        folder.mark(sweep.trials[0], status)
        rows = "".join(f"{500 * n},1,{10 * n}\n" for n in range(1, 19))  # 40 at the first rung.
        metrics = folder.path / "trial_0000" / "metrics.csv"
        metrics.write_text("frames,episodes,episode_return\n" + rows)
        asha = Asha(sweep.trials, folder, tmp_path)
    trials = [SimpleNamespace(trial_id=t.name, config={"trial": t.name}) for t in sweep.trials]
    for trial in trials[status == "stopped" :]:
        asha.on_trial_add(None, trial)
    for trial, value in zip(trials[1:], (39, 41), strict=True):
        asha.on_trial_result(None, trial, {"percent": 20, "episode_return": value})
    assert [flag.name for flag in tmp_path.glob("trial_*")] == ["trial_0001"]


def test_one_process_starts_an_embedded_cluster_twice(tmp_path):
    script = """
from torchrl_ext.cluster.connection import connected
for _ in range(2):
    with connected(None):
        import ray
        print("answer", ray.get(ray.remote(lambda: 42).remote()))
"""
    assert finish(start(tmp_path, "-c", script)).count("answer 42") == 2
