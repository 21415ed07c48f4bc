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
    st.lists(st.sampled_from([1, 7, shared.SLOT_BYTES // 4, 700_001]), min_size=1, max_size=4),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_every_rank_gets_the_same_bits_of_each_sum(count, sizes, dtype):
    tensors = [[torch.randn(size, dtype=dtype) for size in sizes] for _ in range(count)]
    expected = [sum(parts) for parts in zip(*tensors, strict=True)]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda summer, own: list(map(summer, own)), summers(count), tensors))
    for own in tensors:
        assert all(map(torch.equal, own, expected))


@pytest.mark.parametrize("fault", ["died", "froze"])
def test_a_lost_rank_is_an_error_on_all_others(fault):
    *others, lost = summers(3, timeout=30 if fault == "died" else 0.2)
    if fault == "died":
        lost.close()
    with ThreadPoolExecutor(2) as pool:
        for result in [pool.submit(summer, torch.ones(3)) for summer in others]:
            with pytest.raises(RuntimeError, match="fell silent"):
                result.result()
