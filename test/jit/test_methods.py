"""`@fuse` on a method."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
from support.twins import Learner, assert_same, batches

from torchrl_ext import fuse

pytestmark = [
    pytest.mark.usefixtures("uncompiled"),
    pytest.mark.filterwarnings("error:torchrl_ext"),
]


class Agent(Learner):
    update = fuse(Learner.update)


@dataclasses.dataclass(slots=True)
class Counter:
    count: int = 0

    @fuse
    def add(self, x):
        self.count += 1
        return x * self.count


def test_it_belongs_to_its_instance_and_to_each_copy():
    agent, plain, (x,) = Agent(), Learner(), batches(1)
    plain.model.load_state_dict(agent.model.state_dict())
    for _ in range(4):
        agent.update(x), plain.update(x)
    assert vars(agent).keys() == vars(plain).keys()
    copies = [copy.deepcopy(agent), pickle.loads(pickle.dumps(agent.update)).__wrapped__.__self__]
    for each in (agent, plain, *copies):
        for _ in range(3):
            each.update(x)
    for each in (agent, *copies):
        assert "one graph" in each.update.plan.reason
        assert_same(each.state(), plain.state())


def test_its_instance_is_freed_but_not_before_the_method():
    update = Agent().update
    update.map(torch.randn(4, 5, 3))
    watched = [weakref.ref(agent := update.__wrapped__.__self__), weakref.ref(agent.model)]
    del agent, update
    gc.collect()
    assert [each() for each in watched] == [None, None]


def test_it_follows_an_instance_that_is_loaded_by_its_dict():
    agent, plain, (x,) = Agent(), Learner(), batches(1)
    agent.update.repeat(4, x)
    agent.__dict__ = copy.deepcopy(vars(plain))
    assert_same(agent.update.repeat(4, x), [plain.update(x) for _ in range(4)])
    assert agent.update == agent.update != Agent().update and agent.update.__self__ is agent


def test_an_instance_with_slots():
    counters = [Counter(), Counter(10)]
    results = [each.add(torch.ones(())).item() for _ in range(4) for each in counters]
    assert results == [1, 11, 2, 12, 3, 13, 4, 14]
    assert "one graph" in counters[0].add.plan.reason
