"""Runs a script twice from one seed, with `fuse` and without, and compares all that it leaves."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl_ext import fuse
from torchrl_ext.jit.split import splitter


class Learner:
    """A small regression, with the usual parts of an update."""

    def __init__(self, optimizer=torch.optim.Adam, device="cpu", **options):
        self.model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        self.optimizer = optimizer(self.model.parameters(), **options)

    def loss(self, x):
        return (self.model(x) - x.sum(-1, True)).square().mean()

    def update(self, x):
        loss = self.loss(x)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        return [self.model.state_dict(), gradients, self.optimizer.state_dict()]


def batches(count, size=5):
    return [torch.randn(size, 3) for _ in range(count)]


def assert_same(actual, expected, path="result"):
    assert type(actual) is type(expected), path
    if isinstance(expected, dict | TensorDictBase):
        assert list(actual.keys()) == list(expected.keys()), path
        assert getattr(actual, "shape", None) == getattr(expected, "shape", None), path
        for key, value in expected.items():
            assert_same(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{i}]")
    elif isinstance(expected, torch.Tensor):
        options = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(actual, expected, **options, msg=lambda m: f"{path}: {m}")
    else:
        close = pytest.approx(expected, rel=1e-4, abs=1e-6) if type(expected) is float else expected
        assert actual == close, path


class Plain:
    """What the methods of a fused function mean."""

    def __init__(self, function):
        self._function = function

    def __call__(self, *args, **kwargs):
        return self._function(*args, **kwargs)

    def repeat(self, count, *args, **kwargs):
        return [self(*args, **kwargs) for _ in range(count)]

    def map(self, rows, *args, **kwargs):
        return [self(rows[i], *args, **kwargs) for i in range(len(rows))]


@contextlib.contextmanager
def without_source():
    """As at a prompt, where no function can be split."""
    with mock.patch.object(splitter, "source_of", lambda code: None):
        yield


def run_fused(script):
    """Gives what the script leaves, the functions that it has fused, and our warnings."""
    fused = []

    def recording(function):
        fused.append(fuse(function))
        return fused[-1]

    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", append=True)  # After the test's own filters.
        warnings.filterwarnings("always", "torchrl_ext")
        actual = script(recording), torch.rand(1)
    return actual, fused, [str(w.message) for w in caught if "torchrl_ext" in str(w.message)]


def compare(script, refusal=None, paths=("fused",), and_split=True):
    """`script(wrap)` returns what is to be equal. Returns the functions that it fused.

    They have to end on one of `paths` with no warning. With a `refusal`, they have to give that
    warning where they cannot be split, and the same results where they can. A script that counts
    over all its runs leaves out the latter.
    """
    torch.manual_seed(0)
    expected = script(Plain), torch.rand(1)
    with contextlib.nullcontext() if refusal is None else without_source():
        actual, fused, told = run_fused(script)
    if refusal is None:
        plans = [each.plan for each in fused]
        assert told == [] and plans and all(plan.path in paths for plan in plans), (told, plans)
    else:
        assert len(told) == 1 and refusal in told[0], told
        assert fused[0].plan.path == "stock" and refusal in fused[0].plan.reason
        if and_split:
            assert_same(run_fused(script)[0], expected)
    assert_same(actual, expected)
    return fused
