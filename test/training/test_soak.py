"""A run under a seeded mix of faults always finishes. `--soak N` sets their number."""

import multiprocessing
import random
import re
from pathlib import Path

import pytest
from support import soaked
from support.launch import free_port
from support.runs import frames, rows, saved_buffers

pytestmark = pytest.mark.slow

KINDS = ["SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "ENOSPC"]


def launch(folder, ranks, total, kind=None, victim=0, count=0):
    """Forks the ranks from a server that has imported torch, which takes longer than a run."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchrl_ext.training.loop", "torch._dynamo"])
    world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    Path("log").write_text("")
    processes = []
    for index in range(ranks):
        own = folder, {**world, "RANK": str(index)}, total, kind if index == victim else None, count
        processes.append(context.Process(target=soaked.rank, args=own))
        processes[-1].start()
    for process in processes:
        process.join(200)
        process.kill()
    return Path("log").read_text()


def test_it_finishes_with_each_frame_count_once(tmp_path, pytestconfig):
    draw, faults = random.Random(0), pytestconfig.getoption("--soak")
    total = 10**6  # Never reached, so that every fault strikes.
    for _ in range(faults):
        ranks, kind = draw.randint(1, 3), draw.choice(KINDS)
        victim = 0 if kind == "ENOSPC" else draw.randrange(ranks)
        output = launch(tmp_path, ranks, total, kind, victim, draw.randint(1, 30))
        assert f"strikes: {kind}" in output and "Traceback" not in output, output
        assert not re.search("damaged|kept as", output), output
    total = frames()[-1] + 100
    assert "Evaluation return" in launch(tmp_path, 1, total).splitlines()[-1]
    counts = frames()
    assert [int(row["iteration"]) for row in rows("run")] == list(range(1, len(counts) + 1))
    assert {after - before for before, after in zip([0, *counts], counts, strict=False)} <= {
        16,
        32,
        48,
    }
    assert len(Path("run/metrics.csv").read_text().splitlines()) == 1 + len(counts)
    assert counts[-1] >= total and len(saved_buffers("run")[0]["reward"]) == min(500, counts[-1])
    assert not list(Path("run").rglob("*.partial"))
