"""A run under a seeded mix of faults always finishes. `--soak N` sets their number."""

import random
import re
from pathlib import Path

import pytest
from support.launch import ROOT, finish, free_port, start
from support.runs import frames, rows, saved_buffers

pytestmark = pytest.mark.slow

RANK = ROOT / "test/support/soaked.py"
KINDS = ["SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "ENOSPC"]


def launch(folder, ranks, total, kind="none", victim=0, writes=0):
    """Without torchrun, which would take longer to start than the run does."""
    world = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [
        start(
            folder, RANK, total, kind if rank == victim else "none", writes, RANK=str(rank), **world
        )
        for rank in range(ranks)
    ]
    return "".join(process.communicate(timeout=200)[0] for process in processes)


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
    finish(start(tmp_path, RANK, total, "none", 0))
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
