"""The runs that earlier releases wrote. `recorded.json` has what 84d7d3d made of each."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import kept
from support.runs import exported, frames, run, weights

from torchrl_ext import UsageError, load_policy, train
from torchrl_ext.cli import main
from torchrl_ext.config.saved import read_saved, refuse_differences
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import CPU
from torchrl_ext.training.evaluation.saved_runs import evaluate_run

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "recorded.json").read_text())
KEPT = sorted(f"{path.parent.name}/{path.name}" for path in HERE.glob("format_*/*"))

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


def copy(name):
    shutil.copytree(HERE / name, "old")
    return json.loads(Path("old/summary.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", KEPT)
def test_a_kept_run_exports_evaluates_and_resumes_as_it_did(name):
    before, recorded = copy(name), RECORDED[name]
    assert kept.exported_actions("old") == pytest.approx(recorded["actions"], abs=1e-4)
    # Format 1 took all episodes at once, however few envs had trained.
    at_once = {"env.num_envs": before["eval_episodes"]} if "format_1" in name else {}
    returned = evaluate_run(TrainedRun(Path("old"), at_once.items(), trust=True))["eval_return"]
    assert returned == pytest.approx(before["eval_return"], rel=1e-3)
    assert (
        train("old/config.yaml", {"run_dir": "old"}, trust=True)["weights_sha256"]
        == before["weights_sha256"]
    )
    if "mujoco" in name and not has_the_size_of_state_that_was_saved():
        return
    losses, replayed = kept.resumed("old", recorded["frames"])
    assert losses == pytest.approx(recorded["losses"], rel=1e-2)
    assert replayed == pytest.approx(recorded["replayed"], abs=1e-2)
    assert frames("old")[-1] == recorded["frames"]
    assert torch.load(max(Path("old/checkpoints").glob("0*.pt")))["format"] == 3
    assert len(kept.exported_actions("old")) == len(recorded["actions"])


def has_the_size_of_state_that_was_saved():
    """Another release of MuJoCo may have another, and then the envs reset with a warning."""
    trained = TrainedRun(Path("old"), trust=True)
    saved = trained.state["ranks"][0]["collector"]["physics"]["now"]
    return trained.env(len(saved), CPU, 0).physics_state()["now"].shape == saved.shape


@pytest.mark.parametrize("name", ["ppo", "ppo_gru", "sac", "dqn"])
def test_a_policy_of_format_1_loads(name):
    copy(f"format_1/{name}")
    policy = load_policy("old", trust=True)
    seen = policy._policy.example()
    memory = policy._agent.initial_hidden_states(2).values()
    expected = exported({"run_dir": "old"})(seen, *list(memory)[:1])
    assert torch.equal(policy(seen), expected[0] if memory else expected)


@pytest.mark.parametrize("name", ["ppo", "td3", "distill", "mujoco"])
def test_the_best_checkpoint_of_format_2_acts_alone(name):
    shutil.copy(HERE / "format_2" / name / "checkpoints/best.pt", "best.pt")
    assert main(["export", "best.pt"]) == 0


@pytest.mark.parametrize("name", ["format_1/ppo_rules", "format_2/begun_in_1"])
def test_old_weights_keep_their_inputs_in_a_run_that_starts_from_them(name):
    copy(name)
    settings = {"init_from": "old", "algo.lr": 1e-12, "model.hidden": [4], "run_dir": "tuned"}
    tuned = run("gym:support.kept:Noise-v0", settings, trust=True)
    inputs = TrainedRun(Path("tuned")).state["policies"]["main"]["inputs"]
    assert inputs["actor"] == ["a", "b", "picture"]
    assert inputs["encodings"]["picture"]["layout"] is None
    assert "actions.centre" not in weights(tuned), "its actions were never stretched"


def test_a_config_file_of_any_release_starts_a_new_run_and_a_later_one_is_named():
    copy("format_2/begun_in_1")
    train("old/config.yaml", {"run_dir": "new"}, trust=True)
    text = Path("new/config.yaml").read_text()
    assert "version: 3" in text
    Path("later.yaml").write_text(text.replace("version: 3", "version: 4"))
    with pytest.raises(UsageError, match="version 4, from a newer"):
        train("later.yaml")


@pytest.mark.parametrize(
    ("saved", "given"),
    [("functools:partial", "nets:build(width=3)"), ("nets:Maker", "nets:<Maker>")],
)
def test_a_factory_that_format_1_named_otherwise_is_the_same(saved, given):
    old, new, other = (
        read_saved(f"model: {{factory: '{name}'}}", "it") for name in (saved, given, "nets:other")
    )
    refuse_differences(new, old, "old")
    with pytest.raises(UsageError, match="model.factory"):
        refuse_differences(other, old, "old")
