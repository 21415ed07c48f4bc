import pytest


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_curves(request, monkeypatch):
    """Drawing them takes longer than a toy run."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("torchrl_ext.training.writer.draw_curves", lambda *_: None)
