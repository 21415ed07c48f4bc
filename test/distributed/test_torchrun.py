"""Real torchrun: agreement, several nodes, and faults."""

import json
import os
import signal
from contextlib import suppress

import pytest
import torch
from support.launch import ROOT, finish, free_port, start, torchrun, words
from support.runs import saved_buffers
from support.troubles import SMALL, TROUBLED

from torchrl_ext import train

pytestmark = pytest.mark.slow

TRAIN = ["-m", "torchrl_ext", "train"]


def summary(folder):
    return json.loads((folder / "run" / "summary.json").read_text())


def two_nodes(folder, settings, *launcher, second=None):
    port, nodes = free_port(), []
    for node in range(2):
        (home := folder / f"node{node}").mkdir(exist_ok=True)
        own = {**settings, **(second or {})} if node else settings
        options = ["--nnodes=2", f"--node-rank={node}", *launcher]
        nodes.append(torchrun(home, *options, *TRAIN, *words(own), ranks=1, port=port))
    return nodes


def test_two_ranks_solve_cartpole_and_only_one_prints(tmp_path):
    output = finish(torchrun(tmp_path, *TRAIN, "ppo/cartpole", "run_dir=run", "device=cpu"))
    assert summary(tmp_path)["eval_return"] >= 475 and summary(tmp_path)["world_size"] == 2
    assert output.count("Evaluation return") == 1


def test_two_ranks_do_what_one_does_on_the_joined_batch(tmp_path):
    finish(torchrun(tmp_path, ROOT / "test" / "distributed" / "joined.py"))
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    torch.testing.assert_close(first["state"], first["alone"], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(first["averaged"], first["ddp"])
    assert not torch.equal(first["observation"], second["observation"])
    assert "ranks [1] have drifted" in first["drift"]


def test_two_nodes_resume_without_shared_files_and_then_at_another_size(tmp_path):
    settings = {**SMALL, "env.name": "torch:Pendulum", "algo.lr_schedule": "adaptive", "fuse": True}
    for frames in (240, 480):
        outputs = list(map(finish, two_nodes(tmp_path, {**settings, "total_frames": frames})))
    for line in ("Resuming at 240 frames", "frames/s", "Evaluation return"):
        assert line in outputs[0] and line not in outputs[1]
    assert not list((tmp_path / "node1").iterdir())
    finish(torchrun(tmp_path, *TRAIN, *words({**settings, "total_frames": 480})))
    assert summary(tmp_path / "node0")["weights_sha256"] == summary(tmp_path)["weights_sha256"]

    alone = train("ppo", {**settings, "total_frames": 560, "run_dir": tmp_path / "run"})
    assert (alone["frames"], alone["world_size"]) == (560, 1)
    agent = torch.load(max((tmp_path / "run" / "checkpoints").iterdir()))["policies"]["main"][
        "weights"
    ]
    assert agent["observations.observation._extra_state"][0].tolist() == [560] * 3


def test_off_policy_ranks_keep_a_buffer_each_and_equal_weights(tmp_path):
    settings = {key: value for key, value in SMALL.items() if not key.startswith("algo.")}
    settings |= {"algo.random_frames": 80, "algo.batch_size": 8, "distributed.check_every": 1}
    settings |= {"env.name": "torch:Pendulum", "total_frames": 240, "fuse": True}
    assert "unfused" not in finish(torchrun(tmp_path, *TRAIN, "td3", *words(settings)))
    first, second = (own["now.observation"] for own in saved_buffers(tmp_path / "run"))
    assert len(first) == len(second) == 120 and not torch.equal(first, second)


def test_ranks_with_different_configs_are_refused(tmp_path):
    for node in two_nodes(tmp_path, SMALL, second={"algo.lr": 0.5}):
        assert "Rank 1 was started with algo.lr=0.5" in finish(node, status=None)


def trouble(kind, **more):
    return {**TROUBLED, "env.kwargs.trouble": kind, "env.kwargs.rank": 1, **more}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("raise", "Rank 1 failed with ArithmeticError: the simulator exploded"),
        ("SIGKILL", "Ranks [1] stopped answering"),
        ("hang", "Ranks [1] stopped answering"),
        ("SIGSTOP", "Ranks [1] stopped answering"),
    ],
)
def test_a_fault_on_one_node_ends_the_other_and_is_named(tmp_path, kind, cause):
    healthy, faulty = two_nodes(tmp_path, trouble(kind, **{"distributed.timeout": 20}))
    try:
        assert cause in finish(healthy, status=None)
    finally:
        pids = [int(path.read_text()) for path in tmp_path.glob("node*/pid*")]
        if kind == "SIGSTOP":  # Its own launcher cannot know that it has frozen.
            with suppress(ProcessLookupError):
                os.kill(int((tmp_path / "node1" / "pid1").read_text()), signal.SIGKILL)
        output = finish(faulty, status=None)
    assert ("it hangs here" in output and "in reward" in output) == (kind == "hang")
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_max_restarts_resumes_and_finishes(tmp_path):
    output = finish(torchrun(tmp_path, "--max-restarts=1", *TRAIN, *words(trouble("SIGKILL"))))
    assert "Resuming at 320 frames" in output and summary(tmp_path)["frames"] == 800


def test_sigterm_to_one_rank_makes_all_save_and_stop(tmp_path):
    settings = trouble("SIGTERM", **{"checkpoint.every_frames": 0})
    assert "Saved at 400 frames" in finish(
        torchrun(tmp_path, *TRAIN, *words(settings)), status=None
    )
    assert len(torch.load(tmp_path / "run" / "checkpoints" / "000000000400.pt")["ranks"]) == 2


def test_a_rank_that_never_starts_is_named(tmp_path):
    world = {
        "WORLD_SIZE": "2",
        "RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    output = finish(
        start(tmp_path, *TRAIN, "distributed.timeout=1", "device=cpu", **world), status=1
    )
    assert "within 1 s" in output and "Traceback" not in output


def test_the_example_script_learns_on_two_ranks(tmp_path):
    script = ROOT / "sota-implementations" / "ppo" / "ppo.py"
    output = finish(torchrun(tmp_path, script, "--iterations=12", "--device=cpu"))
    assert float(output.split("episode return")[-1].split()[0]) > 80 and "unfused" not in output
