"""Format 3 as docs/runs.md describes it. A name that changes here needs a migration."""

from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from support.runs import Toy, box, run, toy

from torchrl_ext import wrap_env
from torchrl_ext.modules.inputs import observed_by
from torchrl_ext.runs.env_description import DescribedEnv, describe

ADAM = {"lr", "steps", "mean", "square"}
NORMALIZER = ("mean", "scale", "_extra_state")


def saved(*arguments):
    return torch.load(max(Path(run(*arguments)["run_dir"], "checkpoints").glob("0*.pt")))


def test_the_parts_of_a_checkpoint():
    env = toy(obs=spaces.Dict(speed=box(2), gear=spaces.Discrete(3)))
    state = saved(env, {"model.actor_keys": ["speed"], "model.recurrent": "gru"})
    counters = {"format", "frames", "iteration", "batch_frames", "eval_return"}
    parts = {"config", "origin", "signature", "policies", "env", "algorithm", "sources", "ranks"}
    assert state.keys() == counters | parts
    assert state["origin"].keys() == {"run_dir", "code", "paths", "names", "chosen"}
    assert state["env"]["state"]["scaling"] == {"entries": {}, "obstacle": None}
    assert state["algorithm"].keys() == {"optimizer", "return_scale", "gamma"}
    assert state["algorithm"]["optimizer"].keys() == ADAM
    (rank,) = state["ranks"]
    parts = {"env", "callbacks", "replay", "episodes", "algorithm", "collector", "generators"}
    assert rank.keys() == parts and rank["algorithm"].keys() == {"return", "actor", "critic"}

    policy = state["policies"]["main"]
    flat = {"layout": None, "divisor": 1, "options": 0, "normalized": False}
    encodings = {"speed": flat | {"normalized": True}, "gear": flat | {"options": 3}}
    names = {"actor": ["speed"], "critic": ["speed", "gear"], "mask": []}
    assert policy["inputs"] == names | {"encodings": encodings}
    network = [f"cell.{kind}_{side}" for kind in ("weight", "bias") for side in ("ih", "hh")]
    network += [f"layers.{place}.{kind}" for place in (0, 2) for kind in ("weight", "bias")]
    assert policy["weights"].keys() == {
        *(f"actions.{name}" for name in ("low", "high", "log_std")),
        *(f"observations.speed.{name}" for name in NORMALIZER),
        *(f"{role}.{name}" for role in ("actor", "critic") for name in network),
    }


def test_the_parts_of_an_off_policy_algorithm():
    state = saved("torch:Pendulum", {"fuse": "auto"}, "td3")
    parts = {"weights", "optimizers", "frames", "owed", "head_start", "warms_up", "value_range"}
    assert state["algorithm"].keys() == parts
    flat = {"actor", "critic", "actor.target", "critic.target"}
    assert state["algorithm"]["weights"].keys() == flat
    assert state["algorithm"]["optimizers"]["critic"].keys() == ADAM
    assert state["ranks"][0]["replay"] == {"main": {"count": 48, "cursor": 48}}


@pytest.mark.parametrize(
    ("env", "paths", "physics"),
    [
        ("torch:Pendulum", {"env.state", "env.steps"}, set()),
        (
            "mujoco:InvertedPendulum",
            {"env.steps"},
            {"initial", "before", "now", "clock", "diverged_at"},
        ),
    ],
)
def test_no_private_attribute_is_saved_by_its_path(env, paths, physics):
    collector = saved(env, {"fuse": "auto"}, "sac")["ranks"][0]["collector"]
    assert collector["found"]["tensors"].keys() == paths
    assert collector["physics"].keys() == physics


def test_a_described_env_can_be_described_again():
    """A policy of format 1 is, and the bounds of its images decide whether it keeps its inputs."""
    env = wrap_env(Toy(obs=spaces.Box(0, 1, (4, 4, 3), "uint8")))
    again = DescribedEnv(describe(DescribedEnv(describe(env))))
    assert observed_by(again)["observation"].peak == 1
