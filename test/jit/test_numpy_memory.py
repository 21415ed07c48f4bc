"""Tensors that lie in the same memory by way of NumPy, where torch sees two storages."""

import types

import numpy as np
import pytest
import torch
from support.twins import compare

pytestmark = pytest.mark.usefixtures("uncompiled")


def test_two_tensors_that_come_to_overlap():
    def script(wrap):
        held = types.SimpleNamespace(weight=torch.zeros(3), target=torch.zeros(3))
        step = wrap(lambda: (held.target * 2, held.weight.add_(1), held.target * 2)[::2])
        results = step.repeat(4)
        held.target = torch.from_numpy(held.weight.numpy())
        return results + step.repeat(4)

    compare(script, "writes memory that it shares")


def test_one_address_in_two_storages():
    def script(wrap):
        table, held = torch.arange(12.0), types.SimpleNamespace()
        read, results = wrap(lambda: held.row * 2), []
        for held.row in [torch.from_numpy(table.numpy()[3:6]), table[3:6]] * 3:
            results += read.repeat(4)
        return results

    compare(script)


def test_a_result_that_lies_in_an_array():
    def script(wrap):
        held = types.SimpleNamespace(weights=np.ones(3))
        results = wrap(lambda: torch.as_tensor(held.weights)).repeat(5)
        held.weights *= 2
        return results

    compare(script, "share its memory")
