"""Config as people type it."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.launch import finish, start

from torchrl_ext.cli import main
from torchrl_ext.config import yaml_text
from torchrl_ext.config.loading import load_config, parse_override, preset_names
from torchrl_ext.config.schema import leaves


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows(tmp_path, encoding):
    lines = ["# réglages", "base: ppo/pendulum", "total_frames: 1e6", "seed: 010", "algo:"]
    lines += ["  lr: 3e-4", "checkpoint.every_frames: 1_000_000", "run_dir: mes essais/été ${x}"]
    text = "\r\n".join([*lines, "env: {kwargs: {g: 1e1}}"])
    (path := tmp_path / "mon essai.yaml").write_bytes(text.encode(encoding))
    config = load_config(path)
    assert (config.total_frames, config.checkpoint.every_frames, config.seed) == (10**6, 10**6, 10)
    assert (config.algo.lr, config.run_dir) == (3e-4, "mes essais/été ${x}")
    assert (config.env.name, config.env.kwargs) == ("gym:Pendulum-v1", {"g": 10.0})


def test_a_file_in_another_encoding_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "old.yaml").write_bytes("run_dir: été".encode("cp1252"))
    with pytest.raises(ValueError, match="position 9.*Save it as UTF-8"):
        load_config("old.yaml")


def test_overrides():
    typed = [
        "model.hidden=[32, 1_6]",
        "fuse=False",
        "run_dir=2026",
        "algo.stop_kl=null",
        "env.kwargs.a.b=x: y",
    ]
    config = load_config("PPO", map(parse_override, typed))
    assert (config.model.hidden, config.fuse, config.run_dir) == ([32, 16], False, "2026")
    assert (config.algo.stop_kl, config.env.kwargs) == (None, {"a": {"b": "x: y"}})


@pytest.mark.parametrize(
    ("word", "meant"),
    [("no", False), ("On", True), ("None", None), ("1e3", 1000), ("1e-3", 0.001), ("'no'", "no")],
)
def test_a_word_under_kwargs_means_what_it_does_under_any_key(word, meant, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"env:\n  kwargs:\n    x: {word}\n")
    for config in (
        load_config("mine.yaml"),
        load_config("ppo", [parse_override(f"env.kwargs.x={word}")]),
    ):
        assert repr(config.env.kwargs["x"]) == repr(meant)


def test_empty_sections_merges_and_another_algorithm(tmp_path):
    text = "algo:\n  # lr: 1\nenv.kwargs:\n  a: &a {x: 1, y: 1}\n  b: {<<: *a, y: 2}\n"
    (tmp_path / "mine.yaml").write_text(text)
    config = load_config("mine.yaml", [("algo.name", "sac")])
    assert config.env.kwargs["b"] == {"x": 1, "y": 2} and config.algo == load_config("sac").algo


VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(
    st.text(),
    st.dictionaries(st.text(max_size=20), VALUES | st.lists(VALUES)),
    st.floats(1e-30, 1e9),
)
def test_a_saved_config_reads_back_the_same(tmp_path, run_dir, kwargs, lr):
    config = load_config("ppo", {"run_dir": run_dir, "env.kwargs": kwargs, "algo.lr": lr}.items())
    (tmp_path / "saved.yaml").write_text(yaml_text.dump(config), "utf-8")
    assert load_config(tmp_path / "saved.yaml") == config


MISTAKES = {
    "ppo/cartpol": "Did you mean 'ppo/cartpole'",
    "algo.lrr=1": "Did you mean 'algo.lr'",
    "num_envs=4": "Did you mean 'env.num_envs'",
    "seed=1 seed=2": "Duplicate key 'seed'",
    "ppo seed": "not key=value",
    "total_frames=many": "must be a whole number",
    "total_frames=1,000": "must be a whole number",
    "env.num_envs=2.5": "must be a whole number",
    "algo.lr=nan": "must be a number",
    "algo.lr=0": "must be above 0",
    "algo.gamma=1.5": "must be at most 1",
    "model.hidden=64": "must be a list",
    "model.activation=rellu": "Did you mean 'relu'",
    "algo=ppo": "is a section",
    "algo.name=dqm": "must be one of ppo",
    "algo.minibatches=1e6": "frames of a batch",
    "device=gpu": "Available:",
    "env.name=CartPol-v1": "CartPole",
    "env.name=torch:Cartpole": "Did you mean 'CartPole'",
    "env.name=bullet:Ant": "Unknown kind of env",
    "env.name=py:none.py:make": "There is no file",
    "env.kwargs.gravty=1": "gravty",
    "env.name=gym:support.tasks:Words-v0": "Text",
    "model.actor_keys=[obs]": "does not observe",
    "env.num_envs=1e10": "GiB",
    "missing.yaml": "Cannot read missing.yaml",
}


@pytest.mark.parametrize("typed", MISTAKES)
def test_a_mistake_exits_with_2_and_leaves_nothing(typed, capsys, tmp_path):
    assert main(["train", *typed.split()]) == 2
    assert MISTAKES[typed] in capsys.readouterr().err
    assert not list(tmp_path.glob("runs/*"))


FILES = {
    "duplicate key 'lr'": "algo:\n  lr: 1\n  lr: 2",
    "Duplicate key 'algo.lr'": "algo:\n  lr: 1\nalgo.lr: 2",
    "line 2, is not valid YAML": "algo:\n\tlr: 1",
    "not tabs or no-break spaces": "algo:\n  name:\u00a0ppo\n  lr: 1",
    "nested deeper": "seed: " + "[" * 5000 + "]" * 5000,
    "over 10,000 values": "seed: &a [*a]",
    "larger than": "#" * 2_000_000,
    "tags are not supported": "seed: !!python/object/apply:os.getpid []",
    "should hold lines": "",
}


@pytest.mark.parametrize("message", FILES)
def test_a_bad_file_exits_with_2(message, capsys, tmp_path):
    (tmp_path / "bad.yaml").write_text(FILES[message])
    assert main(["train", "bad.yaml"]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_extra_comes_with_its_install_command(monkeypatch, capsys):
    monkeypatch.setattr("torchrl_ext.errors.find_spec", lambda name: None)
    assert main(["train", "logger=wandb"]) == 2
    assert "pip install 'torchrl-ext[wandb]'" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["eval", "export"])
def test_a_folder_that_is_no_run(command, capsys):
    assert main([command, "."]) == 2
    assert "not a run directory" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--help", "--print-config"])
def test_every_key_and_preset_is_shown_without_importing_torch(flag, tmp_path):
    shown = finish(start(tmp_path, "-X", "importtime", "-m", "torchrl_ext", "train", flag))
    assert all(meaning in shown for _, _, meaning in leaves(load_config("ppo")))
    assert all(load_config(name) and name in shown for name in preset_names())
    assert " torch\n" not in shown


def test_the_flag_of_older_launchers_is_taken_and_argv_is_kept(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(
        sys, "argv", argv := ["torchrl-ext", "--local-rank=0", "train", "--print-config"]
    )
    assert main() == 0
    assert sys.argv == argv and len(argv) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch has another OpenMP")
@pytest.mark.slow
@pytest.mark.parametrize(("users", "spins"), [({}, 1000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_threads_spin_briefly_unless_the_user_has_chosen(tmp_path, monkeypatch, users, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    script = "from torchrl_ext.cli import main; main(['train', '--print-config']); import torch"
    output = finish(start(tmp_path, "-c", script, OMP_DISPLAY_ENV="VERBOSE", **users))
    assert f"GOMP_SPINCOUNT = '{spins}'" in output
