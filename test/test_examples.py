"""The scripts in sota-implementations learn, fused from end to end."""

import pytest
import torch
from support.scripts import returns_of

from torchrl_ext.fusion import FusedLoop

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:torchrl_ext")]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("ppo --iterations=12", 100),  # A random policy gets 22 on CartPole.
        ("dqn 8000", 60),
        ("ppo --env=torch:Pendulum --iterations=150 --gamma=0.95", -800),  # And -1,200 here.
        ("sac 7000", -800),  # Most seeds are near -150 by then, and a slow one at -650.
        ("td3 12000", -800),  # Likewise, with a slow one at -480.
        ("mappo --iterations=4", 0),  # A random policy gets -1.
    ],
)
def test_a_script_learns(command, least):
    assert returns_of(command, "--device=cpu")[-1] > least


def test_the_stock_flag_uses_no_fusion_and_its_checkpoint_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(FusedLoop, "__init__")
        assert len(returns_of("ppo --iterations=1 --device=cpu --stock")) == 2
    returns_of("ppo --iterations=2 --resume --device=cpu")
    saved = torch.load(tmp_path / "ppo.pt", weights_only=True)
    assert saved["iterations"] == 2 and saved["optimizer"]["state"][0]["step"] == 32
