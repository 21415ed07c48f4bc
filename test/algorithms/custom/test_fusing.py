"""A user's update gives the same weights, fused or not."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from support.extended import A2C
from support.own import PPO, PQN, SAC, Idle, Predicting, Recurrent, column, numbers_in, train_own
from support.runs import learnt

from torchrl_ext.errors import SlowPathWarning

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
PENDULUM = {"env.name": "torch:Pendulum"}


class Fitting(Idle):
    def setup(self):
        self.optimizer, self.count = torch.optim.Adam(self.agent.parameters()), 0

    def update(self, batch):
        return self.fit(self.learn, batch, 2, 2)

    def learn(self, frames, weight=1.0):
        self.count += 1
        loss = weight * self.value(frames).square().mean()
        if self.count % 2:
            self.step(self.optimizer, loss)
            return {"loss": loss.item()}


class Closing(Fitting):
    def update(self, batch):
        weight, share = batch["next", "reward"].mean(), self.progress
        return self.fit(lambda frames: self.learn(frames, weight + share), batch, 2, 2)


class Partial(Fitting):
    def update(self, batch):
        return self.fit(partial(self.learn, weight=batch["next", "reward"].mean()), batch, 2, 2)


class Twins(Idle):
    def setup(self):
        self.networks = [torch.nn.Linear(3, 1) for _ in range(2)]
        self.optimizers = [self.adam(each, 0.1) for each in self.networks]

    def update(self, batch):
        for pair in zip(self.networks, self.optimizers, strict=True):
            self.fit(partial(self.learn, *pair), batch, 2, 2)

    def learn(self, network, optimizer, frames):
        self.step(optimizer, network(self.observe(frames)).square().mean())


class Awkward(Fitting):
    def learn(self, frames):
        weight = math.exp(np.random.rand())
        _, entropy, value = self.predict(frames)
        self.step(self.optimizer, weight * value.square().mean() - entropy)
        return {"entropy": entropy}


class Late(Fitting):
    """It calls `fit` only once it has been fused as a whole."""

    def update(self, batch):
        return super().update(batch) if self.progress > 0.6 else self.learn(batch)


def both(kind, more, fuse):
    """What is learnt with and without fusing, and the path of the first."""
    built_in = "ppo" if kind is Predicting else "own"
    for each in (False, fuse):
        settings = {**more, "total_frames": 160, "fuse": each, "run_dir": str(each)}
        summary = train_own(kind, settings, built_in)
    assert column("updates", str(fuse)) == column("updates", "False")
    return learnt(str(fuse)), learnt("False"), summary["update_path"]


CASES = {
    "a2c": (A2C, PENDULUM),
    "ppo": (PPO, {}),
    "recurrent_ppo": (PPO, {"model.recurrent": "gru"}),
    "pqn": (PQN, {}),
    "sac": (SAC, {"algo.n_step": 2}),
    "recurrent": (Recurrent, PENDULUM),
    "extension": (Predicting, PENDULUM),
    "branches": (Fitting, PENDULUM),
    "partial": (Partial, PENDULUM),
    "twins": (Twins, PENDULUM),
    "closure": (Closing, PENDULUM),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_exact_update_is_bit_equal(name):
    fused, plain, path = both(*CASES[name], "exact")
    assert path == "fused"
    torch.testing.assert_close(numbers_in(fused), numbers_in(plain), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "path"), [(PPO, "fused"), (SAC, "fused"), (Awkward, "split"), (Late, "fused")]
)
def test_a_compiled_update_is_close(kind, path):
    fused, plain, found = both(kind, PENDULUM, True)
    assert found == path
    torch.testing.assert_close(numbers_in(fused), numbers_in(plain), rtol=1e-2, atol=1e-3)


def test_frames_of_ever_new_shapes_are_named():
    class Growing(Idle):
        def update(self, batch):
            for count in range(1, 10):
                self.fit(lambda frames: {"n": len(frames)}, batch.view(-1)[:count])

    with pytest.warns(SlowPathWarning, match="more than 8 shapes"):
        assert train_own(Growing, {"fuse": "exact", "total_frames": 16})["update_path"] == "stock"


def test_a_short_run_is_not_fused_unasked():
    assert train_own(PPO, {"fuse": "auto"})["update_path"] == "stock"
