"""A capture beside torch's real allocator and Python's garbage collector."""

import gc

import pytest
import torch

from torchrl_ext.devices.capture import Captured, Effects

pytestmark = [pytest.mark.accelerator, pytest.mark.stand_in]
MIB = 1 << 20


@pytest.fixture
def room(card):
    """`with room(mebibytes)`: the GPU has so much left."""
    from support.cuda.runtime import free_memory

    gc.collect()
    torch.cuda.empty_cache()
    return lambda mebibytes: free_memory(card.torch.index, mebibytes * MIB)


def temporary(card, mebibytes):
    return torch.empty(mebibytes * MIB // 4, device=card.torch)[:8].fill_(1)


def run_three_times(card, increment):
    """The work adds `increment()`, which is one. Returns its `Captured` and why that failed."""
    total, failures = torch.zeros(8, device=card.torch), []
    effects = Effects([total], [("total", total)], [card.default_generator()])
    step = Captured(card, lambda: total.add_(increment()), effects, failures.append)
    for _ in range(3):
        step()
    assert total.tolist() == [3] * 8
    return step, failures


@pytest.mark.parametrize("mebibytes", [200, 400])
def test_work_that_fits_the_gpu_is_captured(card, room, counts, mebibytes):
    with room(500):
        temporary(card, mebibytes)  # As a trace does, it leaves a free block in the cache.
        assert run_three_times(card, lambda: temporary(card, mebibytes))[1] == []
    assert counts["replays"] >= 2


def test_a_graph_in_a_dead_cycle_gives_its_memory_to_the_next(card, room):
    def increment():
        return temporary(card, 300 if torch.cuda.is_current_stream_capturing() else 1)

    gc.disable()
    try:
        with room(500):
            cycle = [run_three_times(card, increment)]
            cycle.append(cycle)
            del cycle
            assert run_three_times(card, increment)[1] == []
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_no_old_graph_is_destroyed_during_a_capture(card):
    old = [run_three_times(card, lambda: 1)]
    thresholds = gc.get_threshold()

    def increment():
        if torch.cuda.is_current_stream_capturing():
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            assert [[] for _ in range(10 * thresholds[0])]  # Enough to set off a collection.
        return 1

    assert run_three_times(card, increment)[1] == []
    assert not old and gc.isenabled()


def refused_by_the_driver(card):
    card.synchronize()


def refused_by_torch(card):
    torch.ones(8).to(card.torch)


def too_large(card):
    temporary(card, 400 if torch.cuda.is_current_stream_capturing() else 1)


@pytest.mark.parametrize("trouble", [refused_by_the_driver, refused_by_torch, too_large])
def test_a_failed_capture_leaves_all_memory_and_the_generator_usable(card, room, trouble):
    def increment():
        kept = temporary(card, 200)
        torch.rand(3, device=card.torch)
        trouble(card)
        return kept

    with room(500):
        _, (failure,) = run_three_times(card, increment)
        assert "capture failed" in failure
        assert temporary(card, 450).sum() == 8
        assert torch.rand(100, device=card.torch).std() > 0.2
        assert run_three_times(card, lambda: temporary(card, 200))[1] == []
