"""A user's update gives the same weights, fused or not."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from support.extended import A2C
from support.own import PPO, PQN, SAC, Idle, Predicting, Recurrent, column, train_own
from support.runs import learnt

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
    "closure": (Closing, PENDULUM),
}


def without_groups(state):
    return [x for x in torch.utils._pytree.tree_leaves(state) if isinstance(x, torch.Tensor | int)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_exact_update_is_bit_equal(name):
    fused, plain, path = both(*CASES[name], "exact")
    assert path == "fused"
    torch.testing.assert_close(without_groups(fused), without_groups(plain), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "path"), [(PPO, "fused"), (SAC, "fused"), (Awkward, "split"), (Late, "fused")]
)
@pytest.mark.filterwarnings("ignore:torchrl_ext. update runs unfused")
def test_a_compiled_update_is_close(kind, path):
    fused, plain, found = both(kind, PENDULUM, True)
    assert found == path
    torch.testing.assert_close(without_groups(fused), without_groups(plain), rtol=1e-2, atol=1e-3)


def test_a_short_run_is_not_fused_unasked():
    assert train_own(PPO, {"fuse": "auto"})["update_path"] == "stock"
