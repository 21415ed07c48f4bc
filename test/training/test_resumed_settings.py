"""On resuming, a key that the user does not give takes the saved value."""

import shutil
from pathlib import Path

import pytest
import torch
from support.runs import ON_POLICY, TINY, Toy, frames

from torchrl_ext import UsageError, train
from torchrl_ext.cli import main
from torchrl_ext.config import loading
from torchrl_ext.config.saved import values_of
from torchrl_ext.runs import config_file

FIRST = {**TINY, **ON_POLICY, "env.name": "Pendulum-v1", "run_dir": "run"}
FIRST |= {"env.kwargs": {"g": 3.0, "max_episode_steps": 7}, "algo.rnd.weight": 0.5}
AGAIN = {"run_dir": "run", "device": "cpu"}


def settings():
    return values_of(config_file.read(Path("run")))


@pytest.mark.parametrize(
    "given",
    [{}, {"env.kwargs.g": 3.0}, {"algo": {"rnd": {"weight": 0.5}}}, {"model.hidden": [8]}],
)
def test_the_folder_is_enough(given):
    train("ppo", FIRST)
    before = settings()
    assert train("ppo", AGAIN | given)["frames"] == 48
    assert train("ppo", AGAIN | given | {"total_frames": 64})["frames"] == 64
    assert settings() == before | {"total_frames": 64}


@pytest.mark.parametrize(
    ("preset", "given", "key"),
    [
        ("ppo", {"algo.lr": 0.1}, "algo.lr"),
        ("ppo", {"env.kwargs.g": 4.0}, "env.kwargs"),
        ("ppo", {"env.kwargs": {"g": 3.0}}, "env.kwargs"),
        ("ppo", {"algo": {"rnd": {"weight": 0.25}}}, "algo.rnd.weight"),
        ("ppo/cartpole", {}, "env.name"),
        ("sac", {}, "algo.name"),
    ],
)
def test_what_is_given_or_named_by_the_preset_is_never_overruled(preset, given, key):
    train("ppo", FIRST)
    with pytest.raises(UsageError, match=f"holds a run with {key}="):
        train(preset, AGAIN | given)
    assert frames()[-1] == 48


def test_a_run_keeps_the_values_that_its_preset_had(monkeypatch):
    monkeypatch.setattr(loading, "PRESETS", Path(shutil.copytree(loading.PRESETS, "presets")))
    small = {**TINY, **ON_POLICY, "run_dir": "run"}
    train("ppo/cartpole", small)
    before = settings()
    Path("presets/ppo/cartpole.yaml").write_text(
        f"env: {{name: '{before['env.name']}'}}\nalgo: {{lr: 0.5}}\nmodel: {{activation: silu}}\n"
    )
    train("ppo/cartpole", small | {"total_frames": 64})
    assert settings() == before | {"total_frames": 64}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("env.name", "py:support.runs:Toy"),
        ("env.kwargs.wrappers", ["gymnasium.wrappers:ClipAction"]),
        ("algo.symmetry.mirror", "support.methods:mirror_pendulum"),
    ],
)
def test_code_that_a_run_names_is_taken_only_from_ones_own(key, value, monkeypatch):
    first = {**TINY, **ON_POLICY, "env.name": "Pendulum-v1", "run_dir": "run"}
    train("ppo", first | {key: value})
    assert train("ppo", AGAIN)["frames"] == 48
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another home").absolute()))
    with pytest.raises(UsageError, match=f"would import code: {key} is"):
        train("ppo", AGAIN)
    assert train("ppo", AGAIN | {key: value, "total_frames": 64})["frames"] == 64


def test_each_of_several_seeds_keeps_its_own():
    Path("mine.yaml").write_text("seed: 7\nrollout_steps: 4\ntotal_frames: 64\nfuse: false\n")
    command = ["train", "mine.yaml", "--seeds", "1,2", "run_dir=run", "device=cpu"]
    assert main([*command, "eval.episodes=1"]) == main([*command, "total_frames=128"]) == 0
    kept = config_file.read(Path("run/seed_2"))
    assert (kept.seed, kept.eval.episodes, kept.total_frames) == (2, 1, 128)


def test_a_further_seed_is_trained_like_the_others():
    command = ["train", "run_dir=run", "device=cpu"]
    first = ["rollout_steps=4", "total_frames=64", "fuse=false", "eval.episodes=1"]
    assert main([*command, *first, "--seeds", "1,2"]) == main([*command, "--seeds", "1,3"]) == 0
    kept = config_file.read(Path("run/seed_3"))
    assert (kept.seed, kept.rollout_steps, kept.total_frames) == (3, 4, 64)


def test_keys_are_checked_together_with_the_saved_ones():
    train("ppo", FIRST | {"eval.every_frames": 16})
    assert train("ppo", AGAIN | {"eval.stop_return": 1e9, "total_frames": 64})["frames"] == 64
    with pytest.raises(UsageError, match="need eval.every_frames"):
        train("ppo", AGAIN | {"eval.every_frames": 0})


def test_one_entry_of_nested_arguments_may_be_given():
    def make(nest):
        assert nest == {"x": 1, "y": 2}
        return Toy()

    train("ppo", FIRST | {"env.name": make, "env.kwargs": {"nest": {"x": 1, "y": 2}}})
    again = {"env.name": make, "env.kwargs.nest.x": 1, "total_frames": 64}
    assert train("ppo", AGAIN | again)["frames"] == 64


def test_no_value_is_taken_on_a_checkpoints_word_alone():
    train("ppo", FIRST)
    state = torch.load(path := max(Path("run/checkpoints").iterdir()))
    torch.save(state | {"config": state["config"].replace("g: 3.0", "g: 9.0")}, path)
    with pytest.raises(UsageError, match="holds a run with env.kwargs="):
        train("ppo", AGAIN)
