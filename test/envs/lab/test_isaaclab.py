"""On a stand-in, because Isaac Lab needs Python 3.12, and Isaac Sim an NVIDIA GPU."""

import json
import sys
from contextlib import closing

import gymnasium
import pytest
import torch
from support.contract import Contract, classic, collect
from support.launch import ROOT, finish, start
from torchrl.envs import StepCounter

from torchrl_ext import UsageError, make_env, train, wrap_env
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.runs.tables import read_rows

NAME, STAND_IN = "isaaclab:Isaac-Manager-v0", ROOT / "test" / "support" / "isaac"


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.syspath_prepend(STAND_IN)


def cart(make):
    return classic(make)._replace(key="policy")


@pytest.mark.filterwarnings("error:torchrl_ext")
class TestIsaacLab(Contract):
    @pytest.fixture
    def case(self):
        return cart(lambda n, seed: make_env(NAME, n, seed=seed))


def test_each_config_goes_through_the_launch_on_our_device():
    for _ in range(2):
        with closing(make_env(NAME, 2, overrides=["physics=physx"], app={"device": "x"})) as env:
            assert env.env.unwrapped.cfg.sim.physics == "ovphysx"
    assert sys.modules["isaaclab.app"].launches[-1]["device"] == "cpu"


def test_a_run_takes_what_is_not_given_from_the_tasks_rsl_rl_config(tmp_path):
    settings = {"env.name": NAME, "settings_from": "rsl_rl", "env.num_envs": 4, "algo.epochs": 1}
    with pytest.warns(UserWarning, match="no equal, and are left out: algorithm.optimizer=sgd.$"):
        summary = train("ppo/locomotion", {**settings, "model.hidden": [7], "run_dir": tmp_path})
    config = TrainedRun(tmp_path).config
    assert (summary["frames"], config.algo.lr, config.algo.epochs) == (3 * 6 * 4, 0.002, 1)
    model = config.model
    assert (model.hidden, model.critic_hidden, model.action_range) == ([7], [5], 2)
    with pytest.raises(UsageError, match="no RSL-RL config"):
        train("ppo", {**settings, "env.name": "isaaclab:Isaac-Direct-v0"})


def test_kit_starts_once_outlives_the_run_and_does_not_hide_a_failure(tmp_path):
    script = f"""
import json, sys
sys.path.insert(0, {str(STAND_IN)!r})
from isaaclab.app import kit, launches
from torchrl_ext.cli import main
before = list(sys.argv)
status = main(sys.argv[1:])
print(json.dumps([status, kit, len(launches), sys.argv == before]))
sys.exit(main([*sys.argv[1:], "seed=1"]))
"""
    words = [f"env.name={NAME}", "env.kwargs.app.headless=false", "env.num_envs=2", "run_dir=run"]
    words += ["rollout_steps=8", "total_frames=16", "fuse=false", "device=cpu", "eval.episodes=2"]
    output = finish(start(tmp_path, "-c", script, "train", *words, STAND_IN_ISAAC_SIM="1"), 1)
    (report,) = (json.loads(line) for line in output.splitlines() if line.startswith("[0"))
    _, (kit,), launches, same_arguments = report
    assert (launches, same_arguments) == (2, True)  # One more is to evaluate.
    assert (kit["visualizer"], kit["multi_gpu"], kit["argv"]) == ("kit", False, [])
    assert "holds a run with seed=0" in output and (tmp_path / "run" / "summary.json").exists()


def test_with_a_finite_horizon_a_time_out_is_terminal():
    usual, finite = (
        collect(
            cart(lambda n, seed, on=on: make_env(NAME, n, seed=seed, is_finite_horizon=on)),
            fuse=True,
        )
        for on in (False, True)
    )
    assert (usual["next", "done"] & ~usual["next", "terminated"]).any()
    assert torch.equal(finite["next", "terminated"], usual["next", "done"])
    assert not finite["next", "truncated"].any()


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
        env.close()
        settings = {"env": {"name": NAME, "num_envs": 2, "kwargs": {"compute_final_obs": False}}}
        train("ppo", {**settings, "rollout_steps": 30, "total_frames": 60, "run_dir": tmp_path})
    assert torch.equal(data["next", "policy"].isnan().all(-1), data["next", "done"][..., 0])
    assert data["policy"].isfinite().all()
    (row,) = read_rows(tmp_path / "metrics.csv")
    assert float(row["info/log.Episode/length"]) == pytest.approx(float(row["episode_length"]))
    agent = torch.load(next((tmp_path / "checkpoints").iterdir()))["policies"]["main"]["weights"]
    widths = [agent[f"{role}.layers.0.weight"].shape[1] for role in ("actor", "critic")]
    assert widths == [4, 5], "only the critic sees the critic's group"


def test_a_direct_env_is_wrapped_but_cannot_be_reset_in_part():
    with closing(make_env(NAME, 3)) as env:
        config = env.env.unwrapped.cfg
    case = cart(lambda n, seed: wrap_env(gymnasium.make("Isaac-Direct-v0", cfg=config), seed=seed))
    assert collect(case, fuse=True)["next", "done"].any()
    with closing(env := case.make(3, 0)), pytest.raises(ValueError, match="Direct cannot reset"):
        collect(case._replace(make=lambda *_: env), transform=StepCounter(11), fuse=True)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"sim": {"devise": "cpu"}}, "no 'sim.devise'. Did you mean 'device'"),
        ({"overrides": "physics=physx"}, "overrides is a list"),
        ({"overrides": ["physics=havok"]}, "Unknown preset: physics=havok"),
        ({"overrides": ["physics=isaacsim_physx"]}, "did not start.*physics=newton_mjwarp"),
        ({"info_keys": "speed"}, "info_keys is a list"),
    ],
)
def test_a_mistake_is_named_and_leaves_room_for_another_env(kwargs, message):
    with pytest.raises(UsageError, match=message):
        make_env(NAME, **kwargs)
    with closing(make_env(NAME)), pytest.raises(UsageError, match="one env at a time"):
        make_env(NAME)


def test_an_env_with_several_agents_is_refused_with_the_remedy():
    with closing(make_env(NAME)) as env:
        env.env.unwrapped.possible_agents = ["cart", "pole"]
        with pytest.raises(UsageError, match="multi_agent_to_single_agent"):
            wrap_env(env.env)
