"""The optional methods, and MuJoCo on the host, with the networks on a card."""

import pytest
from support.methods import EVERYTHING
from support.runs import run

from torchrl_ext.algorithms.updates import Updates

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]


@pytest.mark.also_simulated
@pytest.mark.parametrize("algo", ["ppo", "sac", "td3", "distill"])
def test_they_stay_fused(card, algo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    used, plain = set(), Updates.run
    monkeypatch.setattr(Updates, "run", lambda self, count: used.add(self) or plain(self, count))
    settings = {**EVERYTHING[algo], "device": str(card), "fuse": True}
    if algo == "distill":
        settings["algo.teacher"] = run("torch:Pendulum")["run_dir"]
        used.clear()
    assert run("torch:Pendulum", settings, algo)["collector_path"] == "fused"
    assert used and all(each.fused for each in used)


@pytest.mark.parametrize("name", ["mujoco:Hopper", "py:torchrl_ext.envs.mujoco.tasks:Ant"])
def test_mujoco_steps_on_the_host(card, name, tmp_path):
    settings = {"device": str(card), "fuse": True, "env.kwargs.max_episode_steps": 5}
    summary = run(name, {**settings, "run_dir": tmp_path})
    assert summary["collector_path"] != "stock" and summary["eval_length"] == 5
