"""The scripts in sota-implementations learn, fused from end to end."""

import ast
import json
from pathlib import Path

import pytest
import torch
from support.launch import words
from support.own import EXAMPLES
from support.runs import until_return
from support.scripts import returns_of

from torchrl_ext.cli import main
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


def command_of(name):
    """What an algorithm's docstring says to run, as arguments."""
    text = ast.get_docstring(ast.parse((EXAMPLES / name).read_text()))
    lines = [line for line in text.splitlines() if line.startswith("torchrl-ext")]
    return [line.replace("=py:", f"=py:{EXAMPLES}/").split()[1:] for line in lines]


@pytest.mark.parametrize(("name", "mark"), [("ppo.py", 400), ("pqn.py", 400), ("sac.py", -400)])
def test_an_algorithm_learns(name, mark):
    (command,) = command_of(name)
    assert main([*command, "run_dir=run", *words(until_return(mark, 4096))]) == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["eval_return"] >= mark and summary["update_path"] == "fused"
    assert len((EXAMPLES / name).read_text().splitlines()) < 100


def test_a_discriminator_teaches_what_an_expert_did():
    """With none of the env's own reward. A random policy gets -1,200."""
    expert, recording, imitation = command_of("amp.py")
    assert main([*expert, *words(until_return(-250, 2048)), "eval.episodes=20"]) == 0
    assert main(recording) == 0
    assert main([*imitation, "run_dir=run", *words(until_return(-500, 20_480))]) == 0
    assert json.loads(Path("run/summary.json").read_text())["eval_return"] >= -500
