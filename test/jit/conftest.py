from dataclasses import replace

import pytest

from torchrl_ext.fusion import CallGraph
from torchrl_ext.jit import calls
from torchrl_ext.jit.variants import Variants


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests of what is traced. Compiling would take most of their time."""
    monkeypatch.setattr(calls, "OPTIONS", replace(calls.OPTIONS, compiles=False))


@pytest.fixture
def ample_allowance(monkeypatch):
    """For tests that set up more than their few calls would ever repay."""
    monkeypatch.setattr("torchrl_ext.fusion.ledger.ALLOWANCE", 1e9)


@pytest.fixture
def looks(monkeypatch):
    """Gains an item for each trace, and for each walk through the objects between calls."""
    seen = []

    def count(owner, name):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen.append(name) or plain(*args))

    count(CallGraph, "trace")
    count(Variants, "_look")
    return seen
