"""The off-policy scripts in sota-implementations learn. That for PPO runs under torchrun."""

import json
import runpy
import statistics
import sys

import pytest
from support.launch import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:torchrl_ext")]


def run(name, frames, monkeypatch, folder):
    monkeypatch.chdir(folder)
    script = str(ROOT / "sota-implementations" / name / f"{name}.py")
    monkeypatch.setattr(sys, "argv", [script, str(frames)])
    runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_a_script_learns_to_swing_the_pendulum_up(name, tmp_path, monkeypatch):
    run(name, 16_000, monkeypatch, tmp_path)
    (summary,) = tmp_path.glob("runs/*/summary.json")
    assert json.loads(summary.read_text())["eval_return"] > -400  # A random policy gets -1,200.


def test_the_dqn_script_learns_to_balance_the_pole(tmp_path, monkeypatch, capsys):
    run("dqn", 8000, monkeypatch, tmp_path)
    returns = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert statistics.mean(returns[-10:]) > 60  # A random policy gets 22.
