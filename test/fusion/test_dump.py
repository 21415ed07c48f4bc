"""TORCHRL_EXT_DUMP."""

import re
import runpy
import shutil

import pytest
from support.compare import check_against_stock
from support.envs import Drift, linear_policy
from support.launch import ROOT
from support.troubles import SMALL

from torchrl_ext import SyncDataCollector, UsageError, train


@pytest.fixture
def dump(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHRL_EXT_DUMP", "a dump")
    return tmp_path / "a dump"


def last_program(folder):
    return max(folder.glob("program-*"), key=lambda path: int(path.name.partition("-")[2]))


def test_a_collector_writes_every_stage_and_gives_the_same_data(dump):
    check_against_stock(lambda: (Drift(), linear_policy()), "fused")
    trace = (dump / "collector-1/trace-1.txt").read_text()
    assert "self.state = 0.9 * self.state + 0.1 * action\n" in trace
    assert re.search(r"aten.mul.Tensor\(env.state:float32\[5,3\], 0.9\)", trace)
    assert re.search(r"\n  guard .* == False\n", trace)
    assert "\n  env.limit:int64[5]\n" in trace and "\n  policy.training = True\n" in trace
    program = last_program(dump / "collector-1")
    stages = ["1-merged-traces", "2-simplification", "3-dead-code", "4-kernels", "4-scheduling"]
    assert sorted(path.stem for path in program.iterdir()) == [*stages, "5-memory-planning"]
    launched = re.findall(r"as (kernel\d+)\(", (program / "4-scheduling.txt").read_text())
    defined = re.findall(r'"C" int (\w+)\(', (program / "4-kernels.cpp").read_text())
    assert launched and sorted(launched) == sorted(defined)


def test_training_writes_the_update_and_a_simulators_callback(dump):
    train("ppo", {**SMALL, "env.name": "CartPole-v1", "total_frames": 40, "fuse": True})
    update = (dump / "update-1/trace-1.txt").read_text()
    assert re.search(r"# algorithm.py:\d+: .*log_ratio.exp", update)
    assert "rx::" in (last_program(dump / "update-1") / "4-kernels.cpp").read_text()
    assert re.search(r"guard \w+._step\(", (dump / "collector-1/trace-1.txt").read_text())


def test_a_refusal_is_written_and_each_loop_has_its_own_folder(dump):
    class Counting(Drift):
        steps = 0

        def reward(self):
            self.steps += 1
            return super().reward()

    check_against_stock(lambda: (Counting(), linear_policy()), "split")
    assert "env.steps" in (dump / "collector-1/refusal.txt").read_text()
    assert (dump / "collector-2/trace-1.txt").exists()


def test_a_file_in_place_of_the_folder_is_refused_at_once(dump):
    dump.touch()
    with pytest.raises(UsageError, match="TORCHRL_EXT_DUMP=a dump cannot be used"):
        SyncDataCollector(Drift(), frames_per_batch=5, fuse=True)


def test_a_folder_that_fails_later_costs_only_the_dump(dump):
    collector = SyncDataCollector(Drift(), frames_per_batch=50, fuse=True)
    shutil.rmtree(dump)
    with pytest.warns(UserWarning, match="TORCHRL_EXT_DUMP stops here") as caught:
        assert collector.rollout().shape == (5, 10)
    assert len(caught) == 1 and collector.plan.path == "fused"


def test_the_excerpts_in_the_docs_are_those_of_the_example(dump):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/fusion.md").read_text(), re.DOTALL)
    dump.with_name("walk.py").write_text(example[1])
    runpy.run_path("walk.py")
    written = [path.read_text().splitlines() for path in dump.rglob("*.*")]
    lines = {line.strip() for text in written for line in text}
    page = (ROOT / "docs/architecture.md").read_text()
    shown = "".join(re.findall(r"```(?:text|cpp)\n(.*?)```", page, re.DOTALL)).splitlines()
    assert shown and [line for line in shown if line.strip() not in {*lines, "..."}] == []
