import pytest

from torchrl_ext.training.env_check import random_play, speed


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(random_play, "STEPS", 100)
    monkeypatch.setattr(speed, "SECONDS", 0)
    monkeypatch.setattr(speed, "WARM_UP_SECONDS", 0)
