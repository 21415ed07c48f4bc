"""Assignments through masks, whose traces need not depend on how much is selected."""

import pytest
import torch
from support.compare import check_against_stock
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.fusion.trace.tracer import Tracer

ENVS = 6


class Masked(EnvBase):
    def __init__(self, update):
        super().__init__(batch_size=[ENVS])
        self.observation_spec = Composite(observation=Unbounded((ENVS, 2)), shape=(ENVS,))
        self.action_spec = Bounded(-1.0, 1.0, (ENVS, 2))
        self.reward_spec = Unbounded((ENVS, 1))
        self.update, self.penalty = update, 0.25
        self.x, self.kept = torch.zeros(ENVS, 2), torch.zeros(0, 2)

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict=None):
        return TensorDict(observation=self.x.clone(), batch_size=self.batch_size)

    def _step(self, tensordict):
        action = tensordict["action"]
        self.update(self, self.x, action, action[:, 0] > 0)
        done = torch.zeros(ENVS, 1, dtype=torch.bool)
        result = {"observation": self.x.clone(), "reward": self.x[:, :1] * 1, "done": done}
        return TensorDict(result, self.batch_size)


def adds_an_attribute(env, x, y, mask):
    x[mask] += env.penalty


def copies(env, x, y, mask):
    x[mask] = y[mask]


def computes_with_equal_masks(env, x, y, mask):
    x[~mask] += (1 - y[~mask]) * x[~mask] / 4 - abs(y[~mask])


def selects_elements(env, x, y, mask):
    x[y > 0] -= y[y > 0]


def writes_the_table_meanwhile(env, x, y, mask):
    part = x[mask]
    x += y
    x[mask] = part


def writes_the_mask_meanwhile(env, x, y, mask):
    part = y[mask]
    mask.copy_(mask.roll(1))
    x[mask] = part


def uses_another_mask(env, x, y, mask):
    x[mask.flip(0)] = y[mask]


def reads_the_size(env, x, y, mask):
    part = y[mask] * 2
    x += len(part)


def reduces(env, x, y, mask):
    x += (y[mask] + 1).sum(0)


def writes_through_a_view(env, x, y, mask):
    part = x[mask]
    part[:, 0] += 1
    x[mask] = part


def keeps_the_part(env, x, y, mask):
    x += env.kept.sum(0)
    env.kept = y[mask]


def traces_of(update, monkeypatch):
    concluded, conclude = [], Tracer.conclude

    def noting(*args):
        concluded.append(trace := conclude(*args))
        return trace

    monkeypatch.setattr(Tracer, "conclude", noting)
    check_against_stock(lambda: (Masked(update), None), fuse="exact", tolerance=0, batches=3)
    return list(filter(None, concluded))


def has_a_size_guard(trace):
    return any(getattr(node, "sizes", False) for node in trace.nodes)


@pytest.mark.parametrize(
    "update",
    [
        adds_an_attribute,
        copies,
        computes_with_equal_masks,
        selects_elements,
        writes_the_table_meanwhile,
    ],
)
def test_no_size_is_guarded(update, monkeypatch):
    traces = traces_of(update, monkeypatch)
    assert traces and not any(map(has_a_size_guard, traces))


@pytest.mark.filterwarnings("ignore:torchrl_ext")
@pytest.mark.parametrize(
    "update",
    [
        writes_the_mask_meanwhile,
        uses_another_mask,
        reads_the_size,
        reduces,
        writes_through_a_view,
        keeps_the_part,
    ],
)
def test_any_other_use_guards_the_size(update, monkeypatch):
    assert any(map(has_a_size_guard, traces_of(update, monkeypatch)))
