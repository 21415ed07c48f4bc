"""Learners and helpers on a local cluster of several nodes."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import witness
from support.extended import go
from support.launch import finish, start, torchrun, wait_for, words
from support.runs import run, saved_buffers, toy
from support.troubles import SMALL

from torchrl_ext import train
from torchrl_ext.functions import name_function
from torchrl_ext.runs.tables import read_rows

pytestmark = pytest.mark.extra("ray")
TRAIN = ["-m", "torchrl_ext", "train"]
TWO = {"ray.learners": 2, "ray.resources.gpu": 1}


def assert_nothing_is_reserved():
    import ray

    groups = ray.util.placement_group_table
    wait_for(lambda: all(group["state"] == "REMOVED" for group in groups().values()))
    wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [("ppo", {"fuse": True}), ("sac", {"algo.random_frames": 80, "algo.batch_size": 16})],
)
def test_ray_with_helpers_gives_the_weights_that_torchrun_does(cluster, tmp_path, algorithm, more):
    settings = {k: v for k, v in SMALL.items() if algorithm == "ppo" or not k.startswith("algo.")}
    settings |= {"env.name": "Pendulum-v1", "total_frames": 240, **more}
    finish(torchrun(tmp_path, *TRAIN, algorithm, *words(settings)))
    expected = json.loads((tmp_path / "run" / "summary.json").read_text())
    helpers = {"ray.helpers": int(algorithm == "ppo"), "run_dir": tmp_path / "ray"}
    summary = train(algorithm, {**settings, **TWO, **helpers})
    for name in ("weights_sha256", "eval_return", "world_size", "frames"):
        assert summary[name] == expected[name]
    assert_nothing_is_reserved()


def test_helpers_stay_beside_their_learner_and_the_run_survives_losses(cluster, tmp_path):
    import ray

    cluster.add(num_gpus=1)  # To take over from the node that will be lost.
    (slow := tmp_path / "slow").touch()
    more = {"ray.helpers": 1, "checkpoint.every_frames": 64, "total_frames": 64 * 40}
    settings = witness.settings(tmp_path, **TWO, **more, run_dir=tmp_path / "run")

    def saved():
        return max((int(p.stem) for p in tmp_path.glob("run/checkpoints/*.pt")), default=0)

    def disturb():
        try:
            wait_for(saved)
            held = ray.available_resources()
            assert (held["CPU"], held["GPU"]) == (12 - 2 * 2, 1)
            os.kill(witness.notes(tmp_path)[0]["pid"], signal.SIGKILL)
            wait_for(lambda: len(witness.notes(tmp_path)) == 4)
            frames = saved()
            wait_for(lambda: saved() > frames)
            lost = witness.notes(tmp_path)[-1]["node"]
            cluster.remove_node(next(n for n in cluster.worker_nodes if n.node_id == lost), False)
        finally:
            slow.unlink()

    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="Restart") as warned:
        trouble = pool.submit(disturb)
        try:
            summary = train("ppo", settings)
        finally:
            trouble.result()
    assert len([w for w in warned if "Restart" in str(w.message)]) == 2
    frames = [int(row["frames"]) for row in read_rows(tmp_path / "run" / "metrics.csv")]
    assert frames == list(range(64, summary["frames"] + 1, 64)) and len(frames) == 40
    *_, first, second, one, other = witness.notes(tmp_path)  # Learners step envs to evaluate.
    assert [note["cards"] for note in (first, second)] == [["", ""]] * 2
    assert [note["cards"][0] for note in (one, other)] == ["0", "0"]
    assert {first["node"], second["node"]} == {one["node"], other["node"]}
    assert one["node"] != other["node"]
    assert_nothing_is_reserved()


def test_an_npu_share_is_held_and_the_users_error_is_not_retried(cluster, tmp_path):
    more = {"ray.learners": 1, "ray.resources.npu": 0.5, "env.kwargs.broken": True}
    with pytest.raises(ArithmeticError, match="exploded"):
        train("ppo", witness.settings(tmp_path, **more, run_dir=tmp_path / "run"))
    (note,) = witness.notes(tmp_path)
    assert note["held"]["NPU"] == 0.5 and note["cards"][1] == "0"
    assert_nothing_is_reserved()


def test_callbacks_an_own_algorithm_and_evaluation_work_as_in_one_process(cluster, tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(RuntimeError, match="(?s)failed on rank 1.*ArithmeticError: too hard"):
        go({**TWO, "run_dir": folder}, fail=2)
    assert go({**TWO, "run_dir": folder}, stop=4)["best_eval_return"] == 20
    assert [row["paid"] for row in read_rows(folder / "metrics.csv")] == [
        "0.0",
        "1.0",
        "2.0",
        "3.0",
    ]


def test_a_buffer_is_resumed_from_before_a_damaged_checkpoint_after_a_loss(cluster, tmp_path):
    def die_once(env, action):
        if not (died := tmp_path / "died").exists() and "RANK" in os.environ:
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0

    env, settings = toy(pay=die_once), {"run_dir": tmp_path / "run", "checkpoint.every_frames": 16}
    run(env, settings, "sac")
    (tmp_path / "run/checkpoints/000000000048.pt").write_bytes(b"damaged")
    with pytest.warns(UserWarning) as warned:
        run(env, {**settings, **TWO, "total_frames": 96}, "sac")
    assert "Restart 1" in " ".join(str(each.message) for each in warned)
    assert [len(each["reward"]) for each in saved_buffers(tmp_path / "run")] == [48, 48]


def test_restarts_are_bounded(cluster, tmp_path):
    name_function(threading.Lock().acquire)  # As for an earlier run. It cannot be pickled.
    settings = {**SMALL, "env.name": "gym:support.tasks:Fatal-v0", "run_dir": tmp_path}
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="died.*after 1 restarts"):
        train("ppo", {**settings, "ray.learners": 1, "ray.max_restarts": 1})


def test_too_large_a_request_names_need_and_supply(cluster, tmp_path):
    message = r"waited 1 s.*3 x \{CPU: 1, GPU: 1\}.*2 x \{CPU: 3, GPU: 1\}.*ray.timeout=null"
    with pytest.raises(RuntimeError, match=message):
        train("ppo", {**TWO, "ray.learners": 3, "ray.timeout": 1, "run_dir": tmp_path / "run"})
    assert not (tmp_path / "run").exists()
    assert_nothing_is_reserved()


def test_ctrl_c_saves_and_leaves_nothing_reserved(cluster, tmp_path):
    settings = {**SMALL, **TWO, "ray.address": cluster.address, "checkpoint.every_frames": 0}
    process = start(tmp_path, *TRAIN, *words({**settings, "fuse": False}))
    wait_for(lambda: read_rows(tmp_path / "run" / "metrics.csv"), process)
    process.send_signal(signal.SIGINT)
    assert "Saved at" in finish(process, status=130)
    assert len(torch.load(next((tmp_path / "run" / "checkpoints").iterdir()))["ranks"]) == 2
    assert_nothing_is_reserved()
