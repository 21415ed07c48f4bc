import pytest

from torchrl_ext.fusion import CallLoop
from torchrl_ext.jit import function


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests of what is traced. Compiling would take most of their time."""
    monkeypatch.setattr(function, "_compile", lambda loop: None)


@pytest.fixture
def looks(monkeypatch):
    """Gains an item for each trace, and for each walk through the objects between calls."""
    seen = []

    def count(name):
        plain = getattr(CallLoop, name)
        monkeypatch.setattr(CallLoop, name, lambda *args: seen.append(name) or plain(*args))

    count("_trace")
    count("look")
    return seen
