"""A run from elsewhere imports no code until the user says so."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from support.runs import Toy, run, settings_for

from torchrl_ext import UsageError, load_policy, train
from torchrl_ext.cli import main

CODE = """
open("imported", "w").close()
from support.kept import Reinforce
from support.runs import Toy
from support.world import networks, stacked
"""
KEYS = {
    "env": {"env.name": "py:theirs/code.py:Toy"},
    "wrapper": {"env.kwargs.wrappers": ["theirs/code.py:stacked"]},
    "networks": {"model.factory": "theirs/code.py:networks"},
}
NEW = {name: value for name, value in settings_for().items() if name != "model.hidden"}
USES = {
    "eval": lambda trust: main(["eval", "theirs", *["--trust"] * trust]),
    "best": lambda trust: main(["eval", "theirs/checkpoints/best.pt", *["--trust"] * trust]),
    "resume": lambda trust: main(["train", "run_dir=theirs", *["--trust"] * trust]),
    "its file": lambda trust: train("theirs/config.yaml", {"run_dir": "new"}, trust=trust) and 0,
    "init_from": lambda trust: train("ppo", NEW | {"init_from": "theirs"}, trust=trust) and 0,
    "teacher": lambda trust: train("distill", NEW | {"algo.teacher": "theirs"}, trust=trust) and 0,
}


@pytest.fixture
def download(monkeypatch, tmp_path):
    """A run that was made in another folder, by another user unless it is `own`."""

    def make(keys, own=False, algo="ppo"):
        os.makedirs("far/theirs")
        Path("far/theirs/code.py").write_text(CODE)
        with monkeypatch.context() as patch:
            patch.chdir("far")
            if not own:
                patch.setenv("XDG_STATE_HOME", str(tmp_path / "their home"))
            more = {"env.name": "Pendulum-v1", "run_dir": "theirs", "eval.every_frames": 48}
            train("ppo", settings_for(algo, more | keys))
        shutil.copytree("far/theirs", "theirs")
        shutil.rmtree("far")

    return make


def is_refused(use):
    try:
        return use() == 2
    except UsageError as error:
        return "trust=True" in str(error)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", KEYS)
def test_code_is_imported_only_with_trust(kind, use, download):
    download(KEYS[kind])
    assert is_refused(lambda: USES[use](False)) and not Path("imported").exists()
    assert USES[use](True) == 0 and Path("imported").exists()


def test_an_algorithm_is_not_imported_to_read_its_keys(download):
    download({"algo.name": "py:theirs/code.py:Reinforce"}, algo="own")
    assert is_refused(lambda: train("theirs/config.yaml"))
    assert main(["eval", "theirs"]) == 0 and not Path("imported").exists()
    assert train("theirs/config.yaml", {"total_frames": 64}, trust=True)["frames"] == 64


def test_a_policy_needs_no_trust_for_an_env_that_is_not_built(download):
    download(KEYS["env"])
    assert load_policy("theirs")([0, 0, 0]).shape == (1,)
    assert main(["export", "theirs"]) == 0 and not Path("imported").exists()


def test_a_run_that_was_trusted_and_trained_on_is_ones_own(download):
    download(KEYS["networks"])
    train("theirs/config.yaml", {"total_frames": 64}, trust=True)
    assert load_policy("theirs")([0, 0, 0]).shape == (1,)


def test_ones_own_run_is_not_trusted_if_it_comes_back_with_other_code(download):
    download(KEYS["networks"], own=True)
    Path("theirs/code.py").write_text(CODE + "# Changed.")
    assert is_refused(lambda: load_policy("theirs")) and not Path("imported").exists()
    Path("theirs/code.py").write_text(CODE)
    assert load_policy("theirs")([0, 0, 0]).shape == (1,)


def test_ones_own_signature_does_not_hold_for_another_config():
    run(Toy, {"run_dir": "run"})
    Path("code.py").write_text(CODE)
    for file in (Path("run/config.yaml"), max(Path("run/checkpoints").iterdir())):
        if file.suffix == ".pt":
            state = torch.load(file)
            torch.save(state | {"config": Path("run/config.yaml").read_text()}, file)
            assert is_refused(lambda: load_policy("run"))
        else:
            file.write_text(file.read_text().replace("factory: null", "factory: code.py:networks"))
        assert is_refused(lambda: train("run/config.yaml", {"run_dir": "new"}))
        with pytest.raises(UsageError):
            train("ppo", {"run_dir": "run"})
    assert not Path("imported").exists()


def test_a_run_is_saved_also_without_a_home(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("file"))
    run("py:support.runs:Toy", {"run_dir": "run"})
    assert main(["eval", "run"]) == 2 and main(["eval", "run", "--trust"]) == 0
