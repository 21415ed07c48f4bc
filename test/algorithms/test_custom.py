"""The user's algorithm beside the base class that it shares with ours."""

import math
from typing import Any, Literal

import pytest
import torch
from support.runs import Toy, settings_for

from torchrl_ext import Algorithm, UsageError, load_policy, train


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Idle(Algorithm):
    def update(self, batch):
        return {}


def train_own(kind, **more):
    settings = {"algo.name": kind, "env.name": Toy, "run_dir": "run", **more}
    return train("ppo", settings_for("own", settings))


def test_defaults_of_any_type_stay_as_they_are_also_on_resuming():
    seen = []

    class Odd(Idle):
        class Config:
            betas: tuple[float, float] = (0.9, 0.999)
            limit: float = math.inf
            optimizer: Literal["Adam", "SGD"] = "Adam"
            anything: Any = None

        def setup(self):
            seen.append((self.config.betas, self.config.limit, self.config.optimizer))

    train_own(Odd)
    assert train_own(Odd, total_frames=64)["frames"] == 64
    assert seen == [((0.9, 0.999), math.inf, "Adam")] * 2


@pytest.mark.parametrize(
    ("members", "name"),
    [
        ({"learn_from": lambda self, frames, weight: {}}, "learn_from"),
        ({"setup": lambda self: setattr(self, "replay_buffers", [])}, "replay_buffers"),
        ({"update": lambda self, _: setattr(self, "update_plan", 1)}, "update_plan"),
        ({"setup": lambda self: setattr(self, "agent", torch.nn.Identity())}, "self.agent"),
    ],
)
def test_a_name_that_the_trainer_uses_is_refused(members, name):
    with pytest.raises(UsageError, match=name):
        train_own(type("Mine", (Idle,), members))


def test_what_it_adds_to_the_agent_is_resumed():
    seen = []

    class Adding(Idle):
        def setup(self):
            self.agent.counter = torch.nn.Parameter(torch.zeros(()))

        def update(self, batch):
            seen.append(self.agent.counter.detach().add_(1).item())

    train_own(Adding), train_own(Adding, total_frames=64)
    assert seen == [1, 2, 3, 4]


def test_an_agent_that_it_compiles_still_loads():
    class Compiling(Idle):
        def setup(self):
            self.agent = torch.compile(self.agent)

    assert load_policy(train_own(Compiling)["run_dir"])([0.0] * 3).shape == (1,)
