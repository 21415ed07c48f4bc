"""The compiler's absence, its cache, and native code that is wrong."""

import os
import subprocess
import sys

import pytest
import torch
from support.graphs import fused_rows

from torchrl_ext.fusion.backends.cpp import pointwise
from torchrl_ext.fusion.backends.cpp.backend import RULES

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch
from torchrl_ext import SyncDataCollector, make_env
for _ in range(2):
    collector = SyncDataCollector(make_env("torch:Pendulum", 4), frames_per_batch=64, fuse=True)
    collector.set_seed(int(sys.argv[1]))
    total = next(iter(collector))["next", "reward"].sum()
print(collector.plan.path, collector.plan.compiled, round(float(total), 1))
"""


def start(cache, seed=0, **variables):
    environment = {**os.environ, "TORCHRL_EXT_CACHE": str(cache), **variables}
    command = [sys.executable, "-W", "always::UserWarning", "-c", SCRIPT, str(seed)]
    return subprocess.Popen(command, env=environment, stdout=-1, stderr=-1, text=True)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out.split(), err


def test_the_cache_is_shared_reused_and_mended(tmp_path):
    cache = tmp_path / "a cache"
    (first, _), (second, _) = map(finish, [start(cache), start(cache)])
    assert first == second and first[:2] == ["fused", "True"]
    assert "compiling" not in finish(start(cache, seed=1))[1]
    for library in cache.glob("*.so"):
        library.write_bytes(library.read_bytes()[:3000])
    again, notice = finish(start(cache))
    assert again == first and notice.count("compiling") == 1


def test_without_a_compiler_the_graph_runs_uncompiled_and_says_so_once(tmp_path):
    result, notice = finish(start(tmp_path, CXX=str(tmp_path / "none")))
    assert result[:2] == ["fused", "False"]
    assert notice.count("no C++ compiler") == 1


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHRL_EXT_CACHE", str(tmp_path / "file" / "cache"))
    loop, rows = fused_rows(lambda x: [x * 987654], [torch.ones(13)])
    assert loop.builder.compiled and rows[-1][0].tolist() == [987654] * 13


def test_wrong_native_code_is_caught_before_it_gives_any_data(monkeypatch):
    monkeypatch.setitem(RULES, "mul", lambda call: pointwise._apply("{0} + {1}", False, call))
    with pytest.warns(UserWarning, match="disagrees with torch"):
        loop, rows = fused_rows(lambda x: [x * x], [torch.full((3,), 3.0)], steps=12)
    assert not loop.builder.compiled
    assert all(row[0].tolist() == [9, 9, 9] for row in rows)
