"""Algorithms as users write them, and small runs of those."""

from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from support.runs import Toy, rows, settings_for
from torchrl_ext import Actor, Algorithm, train

EXAMPLES = Path(__file__).parents[2] / "sota-implementations/own"
PPO, PQN, SAC, AMP = (f"py:{EXAMPLES}/{x.lower()}.py:{x}" for x in ("PPO", "PQN", "SAC", "AMP"))
SMALL = {
    PPO: {"env.name": "torch:Pendulum", "algo.epochs": 2, "algo.minibatches": 2},
    PQN: {"env.name": "torch:CartPole", "algo.epochs": 2, "algo.minibatches": 2},
    SAC: {"env.name": "torch:Pendulum", "algo.first_frames": 0, "algo.batch_size": 8},
}


def train_own(kind, more=None, built_in="own", **options):
    settings = {"algo.name": kind, "env.name": Toy, "run_dir": "run"}
    settings |= SMALL.get(kind, {}) | (more or {})
    return train("ppo", settings_for(built_in, settings), **options)


def column(name, folder="run"):
    return [float(row[name]) if row.get(name) else None for row in rows(folder)]


def numbers_in(state):
    return [x for x in tree_leaves(state) if isinstance(x, torch.Tensor | int | float)]


class Idle(Algorithm):
    def update(self, batch):
        return {}


class Remembering(Actor):
    """It is recurrent, and takes any actions."""

    hidden_state_size, noise = 4, 1.0

    def setup(self):
        sizes = self.sizes
        self.cell = nn.GRUCell(sizes.actor_inputs, 4)
        self.last = nn.Linear(4, sizes.continuous + sum(sizes.discrete))

    def forward(self, observation, state):
        state = self.cell(observation, state)
        return self.last(state), state

    def act(self, outputs, explore, allowed=None):
        if explore:
            outputs = outputs + self.noise * torch.randn_like(outputs)
        continuous, values = (
            outputs[:, : self.sizes.continuous],
            outputs[:, self.sizes.continuous :],
        )
        if allowed is not None:
            values = values.masked_fill(~allowed, -1e30)
        parts = values.split(self.sizes.discrete, -1) if self.sizes.discrete else ()
        chosen = [part.argmax(-1, keepdim=True) for part in parts]
        return torch.cat([continuous.tanh(), *chosen] if self.sizes.continuous else chosen, -1)


class Recurrent(Algorithm):
    Actor = Remembering

    def setup(self):
        self.optimizer = self.adam(self.actor, 1e-2)

    def update(self, batch):
        self.actor.noise = 1 - self.progress
        return self.fit(self.learn, batch, epochs=2, minibatches=2)

    def learn(self, frames):
        loss = (self.outputs(frames) - frames["next", "reward"]).square().mean()
        self.step(self.optimizer, loss)
        return {"loss": loss}


class Uneven(Algorithm):
    """Each rank logs other names, and its BatchNorm sees other frames."""

    def setup(self):
        self.critic = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.critic.parameters(), 0.1)
        self.buffer = self.replay_buffer(buffer_frames=100, batch_size=8)

    def update(self, batch):
        self.buffer.add(batch)
        self.buffer.fit(self.learn, 4)
        torch.save(self.critic.state_dict(), f"critic{self.ranks.rank}.pt")
        own = {"wins": 1.0, "odd": torch.nan} if self.ranks.rank else {"losses": 5.0, "odd": 2.0}
        return {"rank": self.ranks.rank, **own}

    def learn(self, frames):
        self.step(self.optimizer, self.critic(self.observe(frames)).square().mean())


class Predicting(Algorithm):
    """It adds a reward, a loss with a network of its own, and an update."""

    extends = "ppo"

    class Config:
        weight: float = 1.0

    def setup(self):
        self.model, self.calls = nn.Linear(self.sizes.critic_inputs, 1), 0

    def reward(self, batch):
        return batch["next", "reward"] + self.config.weight

    def loss(self, frames):
        self.calls += 1
        missed = self.model(self.observe(frames)) - self.outputs(frames)[..., :1] - 1
        return self.config.weight * missed.square().mean()

    def update(self, batch):
        return {"calls": self.calls, "bias": self.model.bias}
