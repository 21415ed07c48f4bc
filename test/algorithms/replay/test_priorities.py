"""Prioritized draws and their weights, against those worked out on paper."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.runs import held

from torchrl_ext.algorithms.replay.priorities import ONE, PRIORITY, WEIGHT, PrioritizedReplay
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks


def replay(count, capacity=1000, ranks=None, group=1, **config):
    """It holds the numbers up to `count`."""
    config = ReplayConfig(**{"batch_size": 16, "priority_alpha": 0.5, **config})
    config.buffer_frames = capacity
    made = PrioritizedReplay({"n": torch.tensor(0)}, config, ranks or Ranks(CPU), group)
    made.add({"n": torch.arange(count)})
    return made


def learn(storage, updates, errors, group=1):
    """The numbers that were drawn, and their weights. `errors` has that of each number."""
    drawn = []
    for count in storage.loads(updates):
        storage.reader.rewind()
        for _ in range(count * group):
            drawn.append(storage.reader.next())
            storage.reader.report(torch.as_tensor(errors, dtype=torch.float32)[drawn[-1]["n"]])
    return (torch.stack([each[name] for each in drawn]) for name in ("n", WEIGHT))


def priorities(storage):
    return (held(storage)[PRIORITY] / ONE).tolist()


@pytest.mark.parametrize(("capacity", "group"), [(4, 1), (1000, 2), (100_000, 1)])
def test_frames_are_drawn_by_priority_and_weighed_against_it(capacity, group):
    torch.manual_seed(0)
    storage, errors = replay(4, capacity, group=group, priority_beta=0.5), [1, -4, 16, 81]
    drawn, weights = learn(storage, 4, errors, group)
    assert len(drawn.unique()) == 4 and (weights == 1).all()
    assert priorities(storage) == pytest.approx([1, 2, 4, 9], rel=1e-5)
    drawn, weights = learn(storage, 200, errors, group)
    shares = drawn.flatten().bincount() / drawn.numel()
    assert shares.tolist() == pytest.approx([1 / 16, 2 / 16, 4 / 16, 9 / 16], abs=0.025)
    unscaled = torch.tensor([1, 0.5**0.5, 1 / 2, 1 / 3])[drawn]
    torch.testing.assert_close(weights, unscaled / unscaled.amax(1, keepdim=True))
    storage.add({"n": torch.tensor([0])})
    assert priorities(storage)[-1] == pytest.approx(9, rel=1e-5)


def test_each_place_of_a_block_gets_its_share():
    torch.manual_seed(0)
    storage, shares = replay(0, 100_000, batch_size=64), torch.arange(1, 24) / 276
    storage.add({"n": torch.arange(23), PRIORITY: ONE * torch.arange(1, 24)})
    drawn, _ = learn(storage, 320, torch.arange(1, 24) ** 2)
    torch.testing.assert_close(drawn.flatten().bincount() / 20480, shares, atol=0.005, rtol=0)


@given(st.integers(1, 300), st.lists(st.integers(1, 350), min_size=1, max_size=5))
def test_the_sums_follow_the_ring_and_no_empty_place_is_drawn(capacity, sizes):
    storage, total = replay(0, capacity, batch_size=1), 0
    for size in sizes:
        storage.add({"n": torch.arange(total, total + size)})
        total += size
        assert torch.equal(storage._sums, storage._blocks.sum(1))
        drawn, _ = learn(storage, 5, torch.arange(total) % 7)
        assert max(0, total - capacity) <= drawn.min() <= drawn.max() < total
        assert torch.equal(storage._sums, storage._blocks.sum(1))


@pytest.mark.parametrize("error", [0, 1e30, torch.inf, torch.nan])
def test_no_error_breaks_the_draw(error):
    storage = replay(8, 8, priority_alpha=1)
    drawn, weights = learn(storage, 64, [error] * 8)
    assert len(drawn[32:].unique()) == 8 and (weights == 1).all()


def test_updates_that_are_undone_leave_no_trace():
    storage = replay(2, batch_size=2)
    for _ in storage.loads(2):
        for error in (100.0, 4.0):
            storage.reader.rewind()
            assert (storage.reader.next()[WEIGHT] == 1).all()
            storage.reader.report(torch.tensor([error, error / 16]))
        storage.reader.next()  # With no report, these keep their priority of 1.
    storage.add({"n": torch.tensor([2])})
    assert priorities(storage) == pytest.approx([2, 1, 2], rel=1e-5)


def test_priorities_go_with_their_frames_to_other_ranks():
    first = replay(4)
    list(learn(first, 1, [1, 4, 16, 81]))
    for rank, expected in enumerate([[1, 4, 9], [2, 9, 9]]):
        later = replay(0, ranks=Ranks(CPU, rank, 2))
        later.begin_loading([first.state_dict()])
        for chunk in first.chunks():
            later.load_chunk(0, chunk)
        later.add({"n": torch.tensor([4])})
        assert priorities(later) == pytest.approx(expected, rel=1e-5)
