"""A user's own network and way of acting."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.deployment import assert_deployed_as_trained
from support.own import PQN, Idle, Recurrent, Remembering, train_own
from support.runs import box, toy
from torch import nn

from torchrl_ext import Actor, UsageError, load_policy
from torchrl_ext.deployment.export import export_policy
from torchrl_ext.deployment.trained_run import TrainedRun

MASKED = {
    "obs": spaces.Dict(seen=box(2), action_mask=spaces.MultiBinary(3)),
    "act": spaces.Discrete(3),
    "see": lambda env: {"seen": np.zeros(2, "f4"), "action_mask": np.eye(3, dtype="i1")[env.t % 3]},
    "pay": lambda env, action: float(env.last["action_mask"][action]),
}


class Forgetting(Remembering):
    hidden_state_size = 0

    def forward(self, observation):
        return self.last(self.cell(observation))


@pytest.mark.parametrize(
    "env",
    [
        {"act": spaces.Box(2, 5, (2,))},
        {"act": spaces.MultiDiscrete([2, 3]), "obs": spaces.Dict(a=box(2), b=spaces.Discrete(4))},
        {"act": spaces.Dict(a=box(1), b=spaces.Discrete(3, start=1))},
        {"obs": spaces.Box(0, 255, (6, 6, 3), np.uint8)},
    ],
    ids=["box", "several", "mixed", "image"],
)
def test_it_is_deployed_as_it_was_trained(env):
    kind = type("Mine", (Recurrent,), {"Actor": Forgetting})
    assert_deployed_as_trained(train_own(kind, {"env.name": toy(**env)}))


def test_it_keeps_to_a_mask_or_is_refused():
    assert train_own(Recurrent, {"env.name": toy(**MASKED)})["eval_return"] == 5
    with pytest.raises(UsageError, match="explore, allowed"):
        train_own(PQN, {"env.name": toy(**MASKED), "run_dir": "other"})


def test_a_loaded_policy_explores_as_training_last_did():
    train_own(Recurrent)
    assert load_policy("run")._agent.actor.body.noise == pytest.approx(1 / 3)


def test_its_code_needs_trust(monkeypatch, tmp_path):
    train_own(PQN)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    with pytest.raises(UsageError, match="would import code: algo.name"):
        load_policy("run")
    assert load_policy("run", trust=True)([0.0] * 4) in (0, 1)


@pytest.mark.slow
def test_it_exports_to_onnx_with_its_state():
    import onnx

    train_own(Recurrent)
    graph = onnx.load(export_policy(TrainedRun(Path("run")), onnx=True)[1]).graph
    assert [each.name for each in graph.output] == ["action", "next_memory"]


class Linear(Actor):
    def setup(self):
        self.layer = nn.Linear(self.sizes.actor_inputs, 3)

    def forward(self, observation):
        return self.layer(observation)


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (Actor, {}, "has no weights"),
        (Linear, {}, "needs a method act"),
        (Linear, {"act": lambda s, x, explore: x}, r"\[frames, 1\]"),
        (Linear, {"act": lambda s, x, explore: x[:, 0]}, "actions are discrete"),
        (Linear, {"forward": lambda s, x: (x, x)}, "one tensor"),
        (Remembering, {"forward": lambda s, x, state: x}, "next hidden state"),
    ],
)
def test_a_mistake_is_named_at_the_start(base, members, message):
    kind = type("Mine", (Idle,), {"Actor": type("Wrong", (base,), members)})
    with pytest.raises(UsageError, match=message):
        train_own(kind, {"env.name": toy(act=spaces.Discrete(3))})


def test_keys_for_the_built_in_networks_are_refused():
    with pytest.raises(UsageError, match="builds its own network"):
        train_own(PQN, {"model.recurrent": "gru"})
    with pytest.raises(UsageError, match="as the algorithm's class says"):
        train_own(PQN, {"algo.own_actor": False})


def test_it_collects_in_eval_mode():
    modes = []

    class Noting(Linear):
        def act(self, outputs, explore):
            modes.append(self.training)
            return torch.zeros_like(outputs[:, 0])

    train_own(
        type("Mine", (Idle,), {"Actor": Noting, "update": lambda s, _: s.actor.train() and {}})
    )
    assert modes and not any(modes)
