"""Worlds whose physics blows up."""

from pathlib import Path

import pytest
import torch
from support.runs import run
from torchrl.envs import FrameSkipTransform, TransformedEnv

from torchrl_ext import SyncDataCollector

pytest.importorskip("mujoco.batch", exc_type=ImportError)  # mjlab pins an older MuJoCo.
from torchrl_ext.envs.mujoco.tasks import ASSETS, HalfCheetah


class Struck(HalfCheetah):
    """Each env is struck at an age of its own, in every episode."""

    ages, max_episode_steps = (), 6

    def act(self, action):
        due = self.steps + 1 == torch.tensor(self.ages)[:, None]
        self.data.qfrc_applied = 1e15 * due


@pytest.mark.filterwarnings("ignore:.*diverged")
@pytest.mark.parametrize("fuse", [False, "exact", True])
@pytest.mark.parametrize("ages", [(0, 2, 5), (3, 3, 3)])
def test_the_first_divergence_is_kept_until_all_are_reset(fuse, ages):
    env = Struck(3, ages=ages)
    collector = SyncDataCollector(env, frames_per_batch=3 * 20, fuse=fuse)
    for _ in range(2):
        collector.reset()
        assert env.steps_to_divergence().tolist() == [0, 0, 0]
        collector.next()
        assert env.steps_to_divergence().tolist() == list(ages)
    assert collector.plan.path == ("fused" if fuse else "stock"), collector.plan.reason


@pytest.mark.parametrize("fuse", [False, True])
def test_there_is_one_warning_and_no_log(fuse, tmp_path, monkeypatch, capfd):
    import mujoco

    monkeypatch.chdir(tmp_path)
    collector = SyncDataCollector(Struck(3, ages=(1, 2, 0)), frames_per_batch=60, fuse=fuse)
    with pytest.warns(UserWarning) as heard:
        collector.next()
    assert sum("diverged" in str(each.message) for each in heard) == 1
    assert not list(tmp_path.iterdir()) and "WARNING" not in "".join(capfd.readouterr())
    assert mujoco.MjLogConfig.get().logto_file


def test_another_warning_of_mujoco_is_passed_on_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ASSETS / "half_cheetah.xml").read_text()
    Path("free.xml").write_text(text.replace('ctrllimited="true"', 'ctrllimited="false"'))
    env = HalfCheetah(2, xml_file="./free.xml")
    with pytest.warns(UserWarning, match="MuJoCo warns of world.*CTRL") as heard:
        data = env.rollout(3, lambda _: torch.full((2, 6), 1e12))
    assert len(heard) == 1 and not data["next", "done"].any()
    assert not Path("MUJOCO_LOG.TXT").exists()


@pytest.mark.filterwarnings("ignore:.*diverged")
@pytest.mark.parametrize("skip", [1, 2])
@pytest.mark.parametrize(("ages", "whole"), [((0, 4), 1), ((4, 4), 0)])
def test_an_episode_that_diverges_has_no_return(skip, ages, whole, tmp_path):
    def make(num_envs, device):
        return TransformedEnv(Struck(num_envs, ages=ages), FrameSkipTransform(skip))

    summary = run(make, {"run_dir": str(tmp_path), "eval.every_frames": 48})
    assert (summary["eval_episodes"], summary["eval_diverged"]) == (whole, 2 - whole)
    assert summary["eval_length"] == (6 / skip if whole else None)
    assert (tmp_path / "checkpoints/best.pt").exists() == bool(whole)
