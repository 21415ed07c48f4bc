"""benchmarks/compiled_envs.py, on few envs."""

import re

import pytest

from torchrl_ext import make_env

pytest.importorskip("pandas")
pytest.importorskip("scipy")

import compiled_envs


def test_only_picks_parts_and_envs():
    assert list(compiled_envs.chosen([])) == list(compiled_envs.PARTS)
    assert compiled_envs.chosen(["ppo"]) == {"ppo": ["Pendulum-v1", "Drone"]}
    assert compiled_envs.chosen(["Reach"]) == {
        part: ["Reach"] for part in ("collection", "audits", "startup")
    }
    assert compiled_envs.chosen(["torch", "Reach"]) == {}


@pytest.mark.parametrize("name", compiled_envs.ENVS)
def test_the_policy_fits_the_env(name):
    env = make_env(compiled_envs.ENVS[name], 2, seed=0)
    frames = env.rollout(2, compiled_envs.policy_for(env), break_when_any_done=False)
    assert env.action_spec.is_in(frames["action"][:, 0])


@pytest.mark.slow
def test_collection_reports_each_ratio_and_their_median(monkeypatch, capsys):
    monkeypatch.setattr(compiled_envs, "NUM_ENVS", 8)
    monkeypatch.setattr(compiled_envs, "ROUNDS", 2)
    compiled_envs.collection(["Reach"])
    output = capsys.readouterr().out
    assert len(re.findall(r"Reach, .* [\d.]+x\n", output)) == 2
    assert len(re.findall(r"minimum [\d.]+x, median [\d.]+x", output)) == 2
