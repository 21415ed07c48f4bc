"""The off-policy scripts in sota-implementations run. That for PPO runs under torchrun."""

import json
import runpy
import sys

import pytest
from support.launch import ROOT

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


def run(name, frames, monkeypatch, folder):
    monkeypatch.chdir(folder)
    script = str(ROOT / "sota-implementations" / name / f"{name}.py")
    monkeypatch.setattr(sys, "argv", [script, str(frames)])
    runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_a_script_writes_a_run(name, tmp_path, monkeypatch):
    run(name, 2048, monkeypatch, tmp_path)
    (summary,) = tmp_path.glob("runs/*/summary.json")
    assert json.loads(summary.read_text())["frames"] == 2048


def test_the_dqn_script_finishes_episodes(tmp_path, monkeypatch, capsys):
    run("dqn", 2200, monkeypatch, tmp_path)
    assert float(capsys.readouterr().out.split("episode return")[-1]) > 8
