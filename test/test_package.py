"""What the package promises to its users."""

import argparse
import inspect
import re
import sys
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from support.launch import finish, start

from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.cli import COMMANDS
from torchrl_ext.config.loading import load_config, preset_names
from torchrl_ext.config.run import ALGORITHM_CONFIGS
from torchrl_ext.config.schema import leaves
from torchrl_ext.config.sweep import SECTIONS, Options

PUBLIC_MODULES = ["torchrl_ext", "torchrl_ext.distributed", "torchrl_ext.envs.mujoco"]
PUBLIC_MODULES += ["torchrl_ext.envs.newton"]
PRIVATE_CONSTRUCTORS = {"Device", "Ranks", "Plan", "FusedFunction"}
PRIVATE_CONSTRUCTORS |= {
    "Actor",
    "Algorithm",
    "Iteration",
    "ReplayBuffer",
    "TrainedPolicy",
    "TrainedTeam",
}


@pytest.fixture
def modules(monkeypatch):
    """Those with public names. Newton is a heavy extra, and no signature depends on it."""
    for name in ("newton", "warp"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    yield list(map(import_module, PUBLIC_MODULES))
    del sys.modules[PUBLIC_MODULES[-1]]


def test_public_names_exist_and_are_documented(modules):
    assert all(getattr(module, name).__doc__ for module in modules for name in module.__all__)


def test_every_algorithm_has_a_config():
    assert ALGORITHMS.keys() == ALGORITHM_CONFIGS.keys()


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    return f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"


def describe(name, value):
    """Of a class, the methods and attributes that its docstring names are public."""
    if isinstance(value, type) and issubclass(value, Exception):
        yield f"class {name}({value.__base__.__name__})"
    elif name not in PRIVATE_CONSTRUCTORS:
        # The metaclasses of TorchRL hide the arguments of a class.
        yield signature(name, value.__init__.__get__(value) if isinstance(value, type) else value)
    if isinstance(value, type):
        for member, method in vars(value).items():
            if inspect.isfunction(method) and f"`{member}`" in value.__doc__:
                yield signature(f"{name}.{member}", method)
        attributes = value.__doc__.partition("Attributes:")[2].partition("Examples:")[0]
        yield from (f"{name}.{each}" for each in re.findall(r"(?m)^ +(\w+):", attributes))


def interface(modules):
    """A line for each public callable, attribute, command, preset and config key."""
    for module in modules:
        for name in module.__all__:
            yield from describe(name, getattr(module, name))
    for name, command in COMMANDS.items():
        command.configure(parser := argparse.ArgumentParser(add_help=False))
        flags = (flag for action in parser._actions for flag in action.option_strings)
        yield " ".join(["torchrl-ext", name, *flags])
    yield from (f"preset {name}" for name in preset_names())
    keys = {name: [key for key, *_ in leaves(load_config(name))] for name in ALGORITHMS}
    yield from (f"key {key}" for key in keys["ppo"] if not key.startswith("algo."))
    for name in ALGORITHMS:
        yield from (f"key {key} ({name})" for key in keys[name] if key.startswith("algo."))
    yield from (f"sweep key {key}" for key in (*(f.name for f in fields(Options)), *SECTIONS))


def test_the_public_interface_is_the_listed_one(modules):
    listed = Path(__file__).with_name("public.txt").read_text().splitlines()
    assert list(interface(modules)) == listed


@pytest.mark.slow
def test_importing_changes_no_global_state(tmp_path):
    script = """
import logging, os, signal, sys, warnings, gymnasium, torch, torchrl.collectors, tqdm
def state():
    return (
        dict(os.environ), list(sys.path), list(warnings.filters), list(logging.root.handlers),
        signal.getsignal(signal.SIGINT), torch.get_num_threads(), torch.get_rng_state().tolist(),
        torch.distributions.Distribution._validate_args,
    )
before = state()
from torchrl_ext import *
import torchrl_ext.training.loop
print(state() == before)
"""
    assert finish(start(tmp_path, "-c", script)).endswith("True\n")
