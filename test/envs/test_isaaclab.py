"""On a stand-in, because Isaac Sim needs an NVIDIA card."""

import sys

import gymnasium
import pytest
import torch
from support.contract import Contract, classic, collect
from support.launch import ROOT
from torchrl.envs import StepCounter

from torchrl_ext import make_env, train, wrap_env
from torchrl_ext.training.run_dir import read_rows

NAME = "isaaclab:Isaac-Manager-v0"


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "test" / "support" / "isaac")


def cart(make):
    return classic(make)._replace(key="policy")


@pytest.mark.filterwarnings("error:torchrl_ext")
class TestIsaacLab(Contract):
    @pytest.fixture
    def case(self):
        return cart(lambda n, seed: make_env(NAME, n, seed=seed))


def test_the_app_starts_once_on_our_device_and_leaves_the_arguments_alone():
    arguments = list(sys.argv)
    for _ in range(2):
        make_env(NAME, 2).close()
    (launch,) = sys.modules["isaaclab.app"].launches
    assert (launch["device"], launch["headless"], launch["argv"]) == ("cpu", True, [])
    assert sys.argv == arguments


def test_logs_are_stored_only_for_the_episodes_that_they_describe():
    data = collect(cart(lambda n, seed: make_env(NAME, n, seed=seed)), fuse=True)["next"]
    assert torch.equal(data["has_info", "log.Episode/length"], data["done"])
    assert data["info", "log.Episode/length"].sum() == pytest.approx(
        data["critic"][data["done"]].sum()
    )


def test_without_a_final_observation_it_is_nan_and_training_copes(tmp_path):
    with pytest.warns(UserWarning, match="no final observation"):
        env = make_env(NAME, 2, compute_final_obs=False, limit=3)
        data = env.rollout(7, break_when_any_done=False)
        settings = {"env": {"name": NAME, "num_envs": 2, "kwargs": {"compute_final_obs": False}}}
        train("ppo", {**settings, "rollout_steps": 30, "total_frames": 60, "run_dir": tmp_path})
    assert torch.equal(data["next", "policy"].isnan().all(-1), data["next", "done"][..., 0])
    assert data["policy"].isfinite().all()
    (row,) = read_rows(tmp_path / "metrics.csv")
    assert float(row["info/log.Episode/length"]) == pytest.approx(float(row["episode_length"]))
    agent = torch.load(next((tmp_path / "checkpoints").iterdir()))["algorithm"]["agent"]
    widths = [agent[f"{role}.body.0.weight"].shape[1] for role in ("actor", "critic")]
    assert widths == [4, 5], "only the critic sees the critic's group"


def test_a_direct_env_is_wrapped_but_cannot_be_reset_in_part():
    config = make_env(NAME, 3).env.unwrapped.cfg
    case = cart(lambda n, seed: wrap_env(gymnasium.make("Isaac-Direct-v0", cfg=config), seed=seed))
    assert collect(case, fuse=True)["next", "done"].any()
    with pytest.raises(ValueError, match="Direct cannot reset some envs alone"):
        collect(case, transform=StepCounter(11), fuse=True)
    with pytest.raises(ValueError, match="no 'sim.devise'. Did you mean 'device'"):
        make_env(NAME, sim={"devise": "cpu"})
