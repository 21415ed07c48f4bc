"""Audits catch what the guards miss, and change nothing in a sound run."""

import collections
import math
import re

import pytest
import torch
from support.compare import assert_same, collect
from support.envs import (
    Drift,
    Ticking,
    actor,
    after,
    drift,
    gaussian_policy,
    linear_policy,
    total,
)
from torchrl.collectors import Collector

from torchrl_ext import SyncDataCollector
from torchrl_ext.fusion.audit import Audit
from torchrl_ext.fusion.audit_times import AuditTimes
from torchrl_ext.fusion.backends.cpp import backend
from torchrl_ext.fusion.runtime import checking

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


@pytest.fixture
def hidden(monkeypatch):
    """Changes an object that snapshots are made to miss."""
    monkeypatch.setattr("torchrl_ext.fusion.state.scopes.roots_of_libraries", lambda *_: ())
    monkeypatch.setattr(math, "gains", gains := collections.deque(), raising=False)
    return gains.append


def with_hidden_change(cls, hidden, make):
    def build():
        hidden(1.0)
        return make()

    return collect(cls, build, 10, 16, after(3, lambda _: hidden(3.0)))


def test_a_hidden_change_is_found_named_and_mended(hidden):
    def make():
        return drift(reward=lambda env: torch.ones(5, 1) * math.gains[-1]), gaussian_policy()

    _, expected = with_hidden_change(Collector, hidden, make)
    with pytest.warns(UserWarning, match="torchrl_ext") as caught:
        ours, actual = with_hidden_change(SyncDataCollector, hidden, make)
    (message,) = [str(each.message) for each in caught if "torchrl_ext" in str(each.message)]
    pattern = r"In batch (\d), \('next', 'reward'\) differs by 2\. All from batch (\d) on"
    found, first = map(int, re.search(pattern, message).groups())
    assert first <= 4 <= found and ours.plan.path == "stock"
    for index in (*range(4), *range(found, 10)):
        assert_same(actual[index], expected[index])


def test_a_simulator_is_stepped_once_and_its_batch_has_the_action_that_it_got(hidden):
    class Echoes(Ticking):
        def push(self, action):
            self.state = action.clone()

    def make():
        return Echoes(), actor(lambda x: torch.ones_like(x) * math.gains[-1])

    with pytest.warns(UserWarning, match="'action' in call 1 to the env differs by 2"):
        ours, batches = with_hidden_change(SyncDataCollector, hidden, make)
    data = torch.cat(batches, 1)
    assert ours.env.ticks == 10 * 16 and data["action"][:, -1].eq(3).all()
    assert torch.equal(data["next", "observation"], data["action"])


class Noisy(Drift):
    def setup(self):
        self.generator, self.sum = torch.Generator().manual_seed(0), torch.zeros(5, 3)

    def push(self, action):
        self.sum += torch.randn(5, 3, generator=self.generator).exp()
        self.state = action.sin() + 0.01 * self.sum


@pytest.mark.parametrize("cls", [Noisy, Ticking])
def test_audits_change_no_bit_of_a_sound_run(cls, monkeypatch):
    def run(due):
        monkeypatch.setattr(AuditTimes, "is_due", lambda *_: due)
        ours, data = collect(SyncDataCollector, lambda: (cls(), gaussian_policy()), 3, 9, fuse=True)
        return torch.cat(data, 1), ours.env.state, torch.get_rng_state()[:5016]

    audits, conclude = [], Audit.conclude
    monkeypatch.setattr(Audit, "conclude", lambda *a: audits.append(1) or conclude(*a))
    (plain, *plain_state), (audited, *audited_state) = run(False), run(True)
    assert len(audits) > 15
    assert_same(audited, plain, tolerance=0)
    assert all(map(torch.equal, audited_state, plain_state))


def test_generated_code_that_goes_wrong_after_its_first_use_is_given_up(monkeypatch):
    monkeypatch.setattr(checking, "first_difference", lambda *_: None)
    monkeypatch.setitem(backend.RULES, "cos", lambda c: c.map(c.out, "{0} + 5", c["self"]))
    env = drift(reward=lambda env: total(env).cos())
    with pytest.warns(UserWarning, match="generated code disagrees with Python.*'reward'"):
        ours, data = collect(SyncDataCollector, lambda: (env, linear_policy()), 4, 40, fuse=True)
    assert (ours.plan.path, ours.plan.compiled) == ("fused", False)
    assert data[-1]["next", "reward"].max() <= 1


def test_in_the_steady_state_audits_are_rare(monkeypatch):
    steps, conclude = [], Audit.conclude
    monkeypatch.setattr(Audit, "conclude", lambda *a: steps.append(done) or conclude(*a))
    ours = SyncDataCollector(Drift(), linear_policy(), frames_per_batch=5 * 500, fuse=True)
    for done in range(0, 300_000, 500):  # noqa: B007
        ours.rollout()
    gaps = torch.tensor(steps).diff()
    assert gaps[0] <= 1000 and 20_000 < gaps[-1] < 150_000
