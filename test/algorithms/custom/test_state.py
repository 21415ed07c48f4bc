"""What a resumed run and `init_from` take of a user's algorithm."""

import copy
import enum
import random
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
from support.own import PPO, PQN, SAC, Idle, Predicting, Recurrent, column, numbers_in, train_own
from support.runs import learnt
from tensordict import TensorDict
from torch import nn

from torchrl_ext import Actor, UsageError, load_policy

Pair = namedtuple("Pair", "network optimizer")


class Mean:
    def __init__(self):
        self.total = np.zeros(1)


class Hoarding(Idle):
    """Each thing that it keeps grows by 1 in an update."""

    def setup(self):
        network = nn.Linear(1, 1)
        network.bias.data.zero_()
        self.parts = {"pairs": [Pair(network, torch.optim.Adam([network.weight]))]}
        self.alpha, self.count, self.text = nn.Parameter(torch.zeros(())), np.float32(0), ""
        self.recent, self.seen, self.mean = deque(maxlen=9), set(), Mean()
        self.frames = TensorDict({"a": torch.zeros(0)}, [0])
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator()
        self.ours = [self, self.agent.actor, print, *self.agent.parameters()]

    def update(self, batch):
        network, optimizer = self.parts["pairs"][0]
        self.step(optimizer, network.weight.sum())
        network.bias.data += 1
        self.alpha.data += 1
        self.count += np.float32(1)
        self.text += "a"
        self.mean.total += 1
        self.recent.append(torch.ones(1))
        self.seen.add(len(self.seen))
        self.frames = torch.cat([self.frames, TensorDict({"a": torch.ones(1)}, [1])])
        first, second, third = self.generators
        assert self.recent.maxlen == 9 and self.ours[:3] == [self, self.agent.actor, print]
        return {
            "drawn": first.random() + second.random() + torch.rand(1, generator=third),
            "bias": network.bias,
            "alpha": self.alpha,
            "steps": optimizer.state[network.weight]["step"],
            "count": self.count,
            "total": self.mean.total[0],
            **{name: len(getattr(self, name)) for name in ("text", "recent", "seen", "frames")},
        } | {"kept": len(self.frames)}


class Careful(Hoarding):
    def state_dict(self):
        return {"all": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["all"])


WEIGHTS, OTHERS = ("bias", "alpha"), ("steps", "count", "total", "text", "recent", "seen", "kept")


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("kind", [Hoarding, Careful])
def test_all_is_resumed_and_init_from_takes_the_weights(kind):
    train_own(kind, {"total_frames": 32}), train_own(kind, {"total_frames": 64})
    for name in (*WEIGHTS, *OTHERS):
        assert column(name) == [1, 2, 3, 4], name
    assert len(set(column("drawn"))) == 4
    train_own(kind, {"init_from": "run", "run_dir": "next"})
    for name in (*WEIGHTS, *OTHERS):
        assert column(name, "next") == ([5, 6, 7] if name in WEIGHTS else [1, 2, 3]), name


class Phase(enum.Enum):
    FIRST, LAST = 1, 2


STAGES = [{"goal": torch.zeros(1)}, {"goal": torch.ones(1)}]


def test_constants_that_it_points_to_stay_as_they_are():
    class Staged(Idle):
        class Config:
            heat: float = 8.0

        def setup(self):
            self.phase, self.stage, self.pairs = Phase.FIRST, STAGES[0], []

        def update(self, batch):
            seen = {"last": self.phase is Phase.LAST, "goal": self.stage["goal"]}
            self.phase, self.stage = Phase.LAST, STAGES[1]
            self.pairs.append(Pair(1, 2))
            self.config.heat /= 2
            return {**seen, "heat": self.config.heat, "first": self.pairs[0].network}

    train_own(Staged), train_own(Staged, {"total_frames": 64})
    assert column("last") == column("goal") == [0, 1, 1, 1]
    assert (column("heat"), column("first")) == ([4, 2, 1, 0.5], [1] * 4)
    assert (STAGES[0]["goal"], Phase.FIRST.name) == (0, "FIRST")


@pytest.mark.filterwarnings("ignore:torchrl_ext. noise of Noisy has changed its shape")
def test_an_actor_shares_its_config_and_keeps_its_data():
    class Noisy(Actor):
        def setup(self):
            self.layer, self.noise = nn.Linear(3, 1), torch.zeros(1, 1)
            self.shift, self.counts = torch.zeros(()), [np.float32(0)]

        def forward(self, observation):
            return 0 * self.layer(observation) + self.shift + self.counts[0] + self.config.heat

        def act(self, outputs, explore):
            if explore:
                self.noise = self.noise + torch.randn_like(outputs)
            return outputs / 100

    class Heating(Idle):
        Actor = Noisy

        class Config:
            heat: float = 0.0

        def update(self, batch):
            self.config.heat += 1
            self.actor.shift = self.actor.shift + 1
            self.actor.counts[0] += 1
            return {"action": 100 * batch["action"].mean()}

    train_own(Heating), train_own(Heating, {"total_frames": 64})
    assert column("action") == pytest.approx([0, 3, 6, 9])
    assert load_policy("run")([0.0] * 3, sample=True) == pytest.approx(0.12)
    train_own(Heating, {"init_from": "run", "run_dir": "next", "algo.heat": 1})
    assert column("action", "next")[0] == pytest.approx(9)


def test_an_object_that_setup_has_not_made_is_named():
    class Late(Idle):
        def setup(self):
            self.league = []

        def update(self, batch):
            self.league.append(copy.deepcopy(self.agent.actor))
            return {"size": len(self.league)}

    train_own(Late)
    with pytest.warns(UserWarning, match="self.league starts anew"):
        train_own(Late, {"total_frames": 64})
    assert column("size") == [1, 2, 3, 1]


def test_a_network_of_another_size_is_named():
    class Sized(Idle):
        class Config:
            width: int = 1

        def setup(self):
            self.critics = [nn.Linear(1, self.config.width)]

    train_own(Sized)
    with pytest.raises(UsageError, match=r"self.critics\[0\] does not fit"):
        train_own(Sized, {"init_from": "run", "run_dir": "next", "algo.width": 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (PPO, {"model.recurrent": "lstm"}),
        (PQN, {}),
        (SAC, {"algo.n_step": 3}),
        (Recurrent, {"env.name": "torch:CartPole"}),
        (Predicting, {"env.name": "torch:Pendulum"}),
    ],
    ids=["ppo", "pqn", "sac", "recurrent", "extension"],
)
def test_a_resumed_run_is_as_one_that_never_stopped(kind, more):
    def until(*stops):
        for stop in stops:
            settings = {**more, "run_dir": str(stops), "fuse": "exact", "total_frames": 64}
            stopping = [lambda each, stop=stop: each.frames == stop and each.stop()]
            train_own(kind, settings, "ppo" if kind is Predicting else "own", callbacks=stopping)
        return numbers_in(learnt(str(stops)))

    torch.testing.assert_close(until(32, 64), until(64), rtol=0, atol=0)
