"""Any number of threads, however few cores the machine has."""

from contextlib import contextmanager
from unittest import mock

import torch

from torchrl_ext.fusion.backends.cpp import threads


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch.object(threads, "usable_cores", lambda: count):
            yield
    finally:
        torch.set_num_threads(before)
