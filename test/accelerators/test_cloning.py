"""Cloning on cards, and going on from it."""

import pytest
import torch
from support.demonstrations import clone, log_steering, record, steering
from support.runs import OFF_POLICY, weights

from torchrl_ext import train

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.also_simulated,
    pytest.mark.filterwarnings("error:torchrl_ext"),
]


@pytest.fixture(autouse=True)
def _logged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log_steering()


@pytest.mark.parametrize("more", [{"algo.buffer_on_host": True}, {"model.recurrent": "gru"}])
def test_a_card_learns_what_the_cpu_does(card, more):
    summary = clone(steering, more | {"device": str(card), "fuse": True})
    assert summary["update_path"] == "fused"
    torch.testing.assert_close(weights(summary), weights(clone(steering, more)), atol=1e-3, rtol=0)


def test_sac_goes_on_from_a_clone_and_is_recorded(card):
    source, layer = clone(), "actor.layers.0.weight"
    settings = {**OFF_POLICY, "total_frames": 128, "eval.episodes": 2, "fuse": True}
    settings |= {"init_from": source["run_dir"], "run_dir": "sac", "device": str(card)}
    summary = train("sac", settings)
    assert torch.equal(weights(summary)[layer], weights(source)[layer])
    assert record(summary, "again.npz", f"device={card}") == 0
