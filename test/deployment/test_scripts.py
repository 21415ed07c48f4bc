"""Code that a training script gave as an object is found again, and the script does not run."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.launch import ROOT, words
from support.runs import settings_for

from torchrl_ext import UsageError, functions, load_policy, train
from torchrl_ext.cli import main

HEAD = f"""
import argparse, dataclasses, functools, os, sys
from torch import nn
from support.runs import Toy
from torchrl_ext import train
KEYS = {settings_for()} | {{"run_dir": "run", "env.name": "py:support.runs:Toy"}}
"""
NOTE = "open('ran', 'a').write('x')\n"
NETWORKS = """
def networks(role, shapes, outputs):
    return nn.Sequential(nn.Linear(3, {width}), nn.Linear({width}, outputs))
"""
TRAIN = "train('ppo', KEYS | {'model.factory': networks})"
SCRIPTS = {
    "plain": NOTE + NETWORKS.format(width=5) + TRAIN,
    "arguments": f"""
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, required=True)
args = parser.parse_args()
{NOTE}{NETWORKS.format(width="args.width")}{TRAIN}
""",
    "in a loop": f"{NOTE}{NETWORKS.format(width='width')}for width in [5]:\n    {TRAIN}",
    "in main": f"{NOTE}{NETWORKS.format(width=5)}def main():\n    {TRAIN}\nmain()",
    "renamed": f"""
from torchrl_ext import train as go
{NOTE}{NETWORKS.format(width=5)}{TRAIN.replace("train", "go")}
""",
    "built up": f"""
WIDTHS = [2]
WIDTHS.append(3)
os.makedirs("made")
{NOTE}{NETWORKS.format(width="sum(WIDTHS)")}{TRAIN}
""",
    "set under the guard": f"""
@dataclasses.dataclass
class Arguments:
    width: int = 2
{NETWORKS.format(width="args.width")}
if __name__ == "__main__":
    args = Arguments(int(sys.argv[2]))
    {NOTE}    {TRAIN}
""",
    "arguments that it does not read": f"""
args = argparse.ArgumentParser().parse_known_args()
{NOTE}{NETWORKS.format(width=5)}
if __name__ == "__main__":
    {TRAIN}
""",
    "attribute of a class": f"""
class Sizes:
    width = 2
{NETWORKS.format(width="Sizes.width")}
if __name__ == "__main__":
    Sizes.width = int(sys.argv[2])
    {NOTE}    {TRAIN}
""",
    "attribute in an open script": f"""
class Sizes:
    width = 2
Sizes.width = int(sys.argv[2])
{NOTE}{NETWORKS.format(width="Sizes.width")}{TRAIN}
""",
    "array and object": f"""
import numpy
class Sizes:
    def __init__(self, widths):
        self.widths = widths
    def total(self):
        return int(self.widths.sum())
SIZES = Sizes(numpy.ones(2))
{NETWORKS.format(width="SIZES.total()")}
def main():
    global SIZES
    SIZES = Sizes(numpy.ones(int(sys.argv[2])))
    {NOTE}    {TRAIN}
if __name__ == "__main__":
    main()
""",
    "large value": f"DATA = list(range(50_000))\n{NOTE}{NETWORKS.format(width='DATA[5]')}{TRAIN}",
    "nested and set in a loop": f"""
class Config:
    class net:
        width = 2
        def size(width):
            return 1
def exact(width):
    return width
{NETWORKS.format(width="Config.net.size(Config.net.width)")}
if __name__ == "__main__":
    for name, value in dict(width=5, size=staticmethod(exact)).items():
        setattr(Config.net, name, value)
    {NOTE}    {TRAIN}
""",
    "registry and log": f"""
WIDTHS, log = {{}}, open("ran", "w")
def known(function):
    WIDTHS[function.__name__] = function
    return function
@known
def five():
    return 5 + log.write("")
log.write("x")
log.flush()
{NETWORKS.format(width="WIDTHS['five']()")}{TRAIN}
""",
    "defined under the guard": f"""
if __name__ == "__main__":
    import math
    width = float(sys.argv[2])
    def networks(role, shapes, outputs):
        return nn.Sequential(nn.Linear(3, math.floor(width)), nn.Linear(5, outputs))
    {NOTE}    {TRAIN}
""",
    "partial": f"""
def build(role, shapes, outputs, layer):
    return nn.Sequential(layer(), nn.Linear(WIDTH, outputs))
def first():
    return nn.Linear(3, WIDTH)
WIDTH = int(sys.argv[2])
networks = functools.partial(build, layer=first)
{NOTE}{TRAIN}
""",
}
SEEN = np.linspace(-1, 1, 3)


@pytest.fixture
def script(monkeypatch):
    """Runs one, and then forgets its objects, as a new process would not have them."""

    def run(text=None):
        if text is not None:
            Path("mine.py").write_text(HEAD + text)
        with monkeypatch.context() as patch:
            patch.setattr("sys.argv", ["mine.py", "--width", "5"])
            runpy.run_path(os.path.abspath("mine.py"), run_name="__main__")
        for name in [name for name in functions.GIVEN if "mine.py" in name]:
            del functions.GIVEN[name]

    return run


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_policy_loads_and_resumes_without_its_script_being_run(name, script):
    script(SCRIPTS[name])
    assert load_policy("run")._agent.actor.body[0].out_features == 5
    assert train("run/config.yaml", {"total_frames": 64})["frames"] == 64
    assert main(["eval", "run"]) == 0
    assert Path("ran").read_text() == "x"


def test_a_constant_keeps_the_value_that_it_was_trained_with(script):
    script(f"WIDTH = 5{NETWORKS.format(width='WIDTH')}{TRAIN}")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("WIDTH = 5", "WIDTH = 9"))
    assert load_policy("run")._agent.actor.body[0].out_features == 5


def test_a_definition_that_changes_between_trainings_is_refused(script):
    script(f"{NETWORKS.format(width=5)}{TRAIN}{NETWORKS.format(width=6)}")
    with pytest.raises(UsageError, match="networks cannot be taken from .* line 11"):
        load_policy("run")


@pytest.mark.parametrize(
    ("top", "guarded"),
    [
        ("DATA = [2] * 9", "DATA = list(range(50_000))"),
        ("DATA = list(range(50_000))", "DATA.reverse(); DATA.insert(5, 5)"),
        ("DATA = None", "os.environ['DATA'] = '5'"),
    ],
)
def test_what_only_the_script_sets_and_cannot_be_kept_is_refused(top, guarded, script, monkeypatch):
    monkeypatch.setenv("DATA", "2")
    width = "DATA[5] if DATA else int(os.environ['DATA'])"
    main = f"if __name__ == '__main__':\n    {guarded}\n    {TRAIN}"
    script(f"{top}{NETWORKS.format(width=width)}{main}")
    with pytest.raises(UsageError, match="DATA cannot be taken from"):
        load_policy("run")


@pytest.mark.slow
def test_a_package_of_the_same_name_in_the_working_directory_is_not_taken():
    for folder, wage in (("first", 1), ("second", 2)):
        os.makedirs(f"{folder}/tasks")
        Path(folder, "tasks/__init__.py").touch()
        Path(folder, "tasks/wages.py").write_text(f"WAGE = {wage}")
        imports = "from support.runs import toy\nfrom tasks.wages import WAGE\n"
        Path(folder, "tasks/paid.py").write_text(f"{imports}make = toy(pay=lambda *_: WAGE)")
    keys = words(settings_for(more={"env.name": "py:tasks.paid:make", "run_dir": "run"}))
    for folder, command in (("first", ["train", *keys]), ("second", ["eval", "../first/run"])):
        variables = os.environ | {"PYTHONPATH": str(ROOT / "test")}
        command = [sys.executable, "-m", "torchrl_ext", *command]
        assert "return 5.0 +" in subprocess.check_output(
            command, cwd=folder, env=variables, text=True
        )


@pytest.mark.filterwarnings("error:torchrl_ext")
def test_a_resume_names_the_arguments_that_change_its_env(script):
    text = """
class Paid(Toy):
    def __init__(self):
        super().__init__(pay=lambda env, action: args.wage)
args = argparse.Namespace(wage={}, frames={})
train("ppo", KEYS | dict(env=dict(name=Paid), total_frames=args.frames))
""".replace("KEYS |", "{{k: v for k, v in KEYS.items() if k != 'env.name'}} |")
    script(text.format(1, 48)), script(text.format(1, 64))
    with pytest.warns(UserWarning, match=r"goes on with args = Namespace\(wage=2\)"):
        script(text.format(2, 80))


def test_a_script_in_a_package_finds_its_neighbours(monkeypatch):
    os.mkdir("lab_package")
    Path("lab_package/sizes.py").write_text("WIDTH = 5")
    text = f"{HEAD}from .sizes import WIDTH{NETWORKS.format(width='WIDTH')}{TRAIN}"
    Path("lab_package/go.py").write_text(text)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(".")
        patch.setattr(functions, "GIVEN", {})
        runpy.run_module("lab_package.go", run_name="__main__", alter_sys=True)
    assert load_policy("run")._agent.actor.body[0].out_features == 5


def test_a_variable_that_cannot_be_noted_costs_no_training(script):
    odd = "class Odd:\n    def __getattr__(self, name):\n        raise KeyError(name)\nodd = Odd()"
    with pytest.warns(UserWarning, match="cannot be noted"):
        script(f"{odd}{NETWORKS.format(width='5 if odd else 0')}{TRAIN}")
    assert load_policy("run")._agent.actor.body[0].out_features == 5


def test_a_module_that_trains_on_import_is_stopped_there():
    Path("eager_module.py").write_text(HEAD + NETWORKS.format(width=5) + TRAIN)
    with pytest.raises(UsageError, match="eager_module starts training when it is imported"):
        train("ppo", {"model.factory": "eager_module:networks", "run_dir": "other"})
    assert not Path("run").exists()


def test_networks_that_have_been_edited_are_noticed(script):
    script(NETWORKS.format(width=5).replace("), nn.Lin", "), nn.Tanh(), nn.Lin") + TRAIN)
    Path("mine.py").write_text(Path("mine.py").read_text().replace("Tanh", "ReLU"))
    with pytest.raises(UsageError, match="other outputs than when it was saved"):
        load_policy("run")
    with pytest.warns(UserWarning, match="other outputs"):
        load_policy("run", overrides={"model.factory": "mine.py:networks"})


@pytest.mark.parametrize("move", [os.rename, shutil.copytree])
def test_a_project_that_has_moved_loads_and_resumes_with_its_own_files(move, script):
    os.mkdir("here"), os.chdir("here")
    Path("wage").write_text("2")
    script("""
class Paid(Toy):
    def __init__(self, file):
        super().__init__(pay=lambda env, action: float(open(file).read()))
more = {"env.name": Paid, "env.kwargs.file": os.path.abspath("wage")}
train("ppo", KEYS | more | {"total_frames": 64 if "there" in __file__ else 48})
""")
    os.chdir(".."), move("here", "there")
    Path("there/wage").write_text("3")
    assert train("there/run/config.yaml")["eval_return"] == 15
    os.chdir("there")
    script()
    assert train("ppo", {"run_dir": "run", "device": "cpu"})["frames"] == 64


def test_a_file_of_the_same_name_in_the_working_directory_is_not_taken(capsys):
    for folder, wage in (("first", 1), ("second", 2)):
        os.mkdir(folder)
        text = f"from support.runs import toy\nmake = toy(pay=lambda env, action: {wage})"
        Path(folder, "task.py").write_text(text)
    os.chdir("first")
    train("ppo", settings_for(more={"env.name": "py:task.py:make", "run_dir": "run"}))
    os.chdir("../second")
    assert main(["eval", "../first/run"]) == 0
    assert "return 5.0" in capsys.readouterr().out.splitlines()[-1]
    with pytest.raises(UsageError, match="holds a run with env.name"):
        train("ppo", {"env.name": "py:task.py:make", "run_dir": "../first/run"})
