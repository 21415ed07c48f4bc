"""Process-wide switches that traces and captures share."""

import gc

import pytest

from torchrl_ext.fusion.state.settings import visible_ops
from torchrl_ext.switches import NO_GARBAGE_COLLECTION


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_collection_stays_off_for_a_capture_that_outlasts_a_trace(enabled):
    if not enabled:
        gc.disable()
    try:
        with visible_ops():
            NO_GARBAGE_COLLECTION.__enter__()  # As another thread would.
        during = gc.isenabled()
        NO_GARBAGE_COLLECTION.__exit__()
        assert not during and gc.isenabled() == enabled
    finally:
        gc.enable()
