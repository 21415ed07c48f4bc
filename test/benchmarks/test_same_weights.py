"""benchmarks/same_weights.py, in a repository whose package only writes a summary."""

import os
import shutil
import subprocess
import sys

import pytest
import same_weights

from torchrl_ext.cli import main

CLI = """
import json, os, pathlib
def main(arguments):
    if os.environ.get("RANK", "0") != "0":
        return
    folder = pathlib.Path(arguments[-1].removeprefix("run_dir="))
    folder.mkdir()
    digest = "TD3" if folder.name == "td3" else "ranks=" + os.environ.get("WORLD_SIZE", "1")
    (folder / "summary.json").write_text(json.dumps({"weights_sha256": digest}))
"""


@pytest.fixture
def repository(tmp_path):
    for folder in ("benchmarks", "torchrl_ext"):
        (tmp_path / folder).mkdir()
    shutil.copy(same_weights.__file__, tmp_path / "benchmarks")
    (tmp_path / "torchrl_ext/__init__.py").touch()
    (tmp_path / "torchrl_ext/cli.py").write_text(CLI)
    git(tmp_path, "init")
    commit(tmp_path)
    return tmp_path


def git(folder, *arguments):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    variables = {"PATH": os.environ["PATH"]}  # So neither the user's config nor a hook's GIT_DIR.
    subprocess.run(["git", *author, *arguments], cwd=folder, env=variables, check=True)


def commit(folder):
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Change")


def compare(folder, *commits):
    command = [sys.executable, "benchmarks/same_weights.py", *commits]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
def test_each_side_runs_its_own_code_and_a_difference_is_named(repository):
    status, output = compare(repository, "HEAD")
    assert (status, output.count("same")) == (0, len(same_weights.RUNS))
    on_two_ranks = [line.split() for line in output.splitlines() if "ranks=2" in line]
    assert on_two_ranks == [["two_ranks", "ranks=2", "ranks=2", "same"]]

    (repository / "torchrl_ext/cli.py").write_text(CLI.replace("TD3", "changed"))
    status, output = compare(repository, "HEAD")
    different = [line.split() for line in output.splitlines() if "DIFFERENT" in line]
    assert (status, different) == (1, [["td3", "TD3", "changed", "DIFFERENT"]])
    assert compare(repository, "HEAD", "HEAD")[0] == 0

    commit(repository)
    assert compare(repository, "HEAD~", "HEAD")[0] == 1


def test_a_module_from_an_installed_copy_is_refused(repository):
    installed = same_weights.ROOT / "torchrl_ext"
    (repository / "torchrl_ext/cli.py").write_text(
        f"import torchrl_ext\ntorchrl_ext.__path__.append({str(installed)!r})\n"
        f"import torchrl_ext.errors\ntorchrl_ext.__path__.pop()\n{CLI}"
    )
    status, output = compare(repository, "HEAD")
    assert status == 2 and f"torchrl_ext.errors was imported from {installed}" in output


def test_a_side_that_cannot_run_is_no_verdict(repository):
    status, output = compare(repository, "nowhere")
    assert status == 2 and "nowhere" in output
    (repository / "torchrl_ext/cli.py").write_text("def main(arguments): return 1")
    status, output = compare(repository, "HEAD")
    assert status == 2 and "This failed: torchrl-ext train ppo" in output


@pytest.mark.slow
def test_a_second_rank_that_fails_is_no_verdict(repository):
    (repository / "torchrl_ext/cli.py").write_text(CLI.replace("return\n", "return 1\n"))
    commit(repository)
    status, output = compare(repository, "HEAD")
    assert status == 2 and "This failed: torchrl-ext train ppo" in output
    assert "run_dir=two_ranks" in output


@pytest.mark.parametrize("name", same_weights.RUNS)
def test_the_real_command_takes_the_settings(name):
    assert main([*same_weights.arguments_of(name), "--print-config"]) == 0
