"""Runs TorchRL's collector and ours on the same work, and compares every key."""

import random

import numpy as np
import torch
from tensordict import is_leaf_nontensor
from torchrl.collectors import Collector

from torchrl_ext import SyncDataCollector


def assert_same(actual, expected, tolerance=1e-4):
    assert actual.batch_size == expected.batch_size
    assert actual.names == expected.names
    assert actual.device == expected.device
    keys = set(expected.keys(True, True, is_leaf=is_leaf_nontensor))
    assert set(actual.keys(True, True, is_leaf=is_leaf_nontensor)) == keys
    for key in keys:
        if torch.is_tensor(expected[key]):
            torch.testing.assert_close(
                actual[key],
                expected[key],
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda text, key=key: f"{key}: {text}",
            )
        else:
            assert actual[key] == expected[key], key


def collect(cls, build, batches, steps, between=None, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    env, policy = build()
    options.setdefault("auto_register_policy_transforms", False)
    collector = cls(env, policy, frames_per_batch=steps * env.batch_size.numel(), **options)
    data = []
    for index, batch in zip(range(batches), collector, strict=False):
        data.append(batch.clone() if options.get("return_same_td") else batch)
        if between is not None:
            between(collector, index)
    return collector, data


def check_against_stock(
    build, path=None, batches=4, steps=12, between=None, fuse=True, tolerance=1e-4, **options
):
    """`build` gives an env and a policy. `between(collector, index)` runs after each batch."""
    stock, expected = collect(Collector, build, batches, steps, between, **options)
    drawn = torch.rand(3)
    ours, actual = collect(SyncDataCollector, build, batches, steps, between, fuse=fuse, **options)
    assert len(actual) == len(expected)
    for mine, theirs in zip(actual, expected, strict=True):
        assert_same(mine, theirs, tolerance)
    assert torch.equal(torch.rand(3), drawn), "the two left torch's generator in different states"
    if path is not None:
        assert ours.plan.path == path, ours.plan.reason
    return ours, stock
