"""Sums through shared memory, with a thread for each rank."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrl_ext.distributed import shared


def summers(count, timeout=30):
    pairs = [socket.socketpair() for _ in range(count - 1)]
    for pair in pairs:
        for line in pair:
            line.settimeout(timeout)
    lines = [[first for first, _ in pairs], *([other] for _, other in pairs)]
    with open(shared._memory(2 * count * shared.SLOT_BYTES), "rb") as file:
        return [shared.SharedSum(rank, count, lines[rank], file.fileno()) for rank in range(count)]


@settings(max_examples=15)
@given(
    st.integers(2, 5),
    st.lists(st.sampled_from([0, 1, 7, shared.SLOT_BYTES // 4, 700_001]), min_size=1, max_size=4),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
def test_every_rank_gets_the_same_bits_of_each_sum(count, sizes, dtype, in_place):
    tensors = [[torch.randn(size, dtype=dtype) for size in sizes] for _ in range(count)]
    expected = [sum(parts) for parts in zip(*tensors, strict=True)]

    def add_up(shared_sum, own):
        totals = own if in_place else [torch.empty_like(tensor) for tensor in own]
        for source, target in zip(own, totals, strict=True):
            shared_sum.bind(source, target)()
        return totals

    with ThreadPoolExecutor(count) as pool:
        for totals in pool.map(add_up, summers(count), tensors):
            assert all(map(torch.equal, totals, expected))


@pytest.mark.parametrize("fault", ["died", "froze"])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_lost_rank_is_an_error_on_all_others(fault, rank):
    others = summers(3, timeout=30 if fault == "died" else 0.2)
    lost = others.pop(rank)
    if fault == "died":
        lost.close()
    with ThreadPoolExecutor(2) as pool:
        for result in [pool.submit(shared_sum.bind(*torch.ones(2, 3))) for shared_sum in others]:
            with pytest.raises(RuntimeError, match="fell silent"):
                result.result()
