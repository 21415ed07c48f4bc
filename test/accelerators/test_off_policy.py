"""CrossQ and discrete SAC on an accelerator."""

import pytest
from support import npu
from support.runs import learnt, run

from torchrl_ext.algorithms.updates import Updates

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]


@pytest.fixture
def fused_run(card, tmp_path, monkeypatch, counts):
    def fused_run(env, settings, algo):
        monkeypatch.chdir(tmp_path)
        used, plain = set(), Updates.run
        monkeypatch.setattr(Updates, "run", lambda self, n: used.add(self) or plain(self, n))
        settings |= {"device": str(card), "fuse": True, "algo.updates_per_frame": 0.75}
        summary = run(env, settings, algo)
        assert used and all(each.fused for each in used)
        assert counts is None or counts["replays"] >= 12
        assert not npu.counts["cpu fallbacks"]
        return summary, learnt(summary["run_dir"])[1]["weights"]

    return fused_run


@pytest.mark.also_simulated
def test_crossq_stays_fused_and_counts_each_batch_once(fused_run):
    settings = {"model.critic_hidden": [8], "algo.renorm_warm_up": 5}
    summary, weights = fused_run("torch:Pendulum", settings, "crossq")
    assert summary["collector_path"] == "fused"
    assert weights["critic.0.batches"].tolist() == [[36], [36]]
    assert weights["actor.0.batches"].item() == 12 and weights["actor.0.running_mean"].all()


@pytest.mark.also_simulated
def test_discrete_sac_stays_fused(fused_run):
    summary, _ = fused_run("torch:CartPole", {"algo.n_step": 2}, "sac")
    assert summary["collector_path"] == "fused"


@pytest.mark.also_simulated
def test_so_does_its_update_under_action_masks(fused_run):
    _, weights = fused_run("gym:Taxi-v4", {"env.kwargs.info_keys": {"action_mask": [6]}}, "sac")
    assert weights["all"].isfinite().all()
