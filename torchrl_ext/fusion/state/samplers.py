"""Reads and sets the state of a generator of NumPy's or of Python's."""

from __future__ import annotations

import copy
import random
from typing import Any

import numpy as np


def sampler_state(sampler: Any) -> Any:
    if isinstance(sampler, np.random.Generator):
        return copy.deepcopy(sampler.bit_generator.state)
    if isinstance(sampler, random.SystemRandom):
        return None
    return sampler.get_state(legacy=False) if hasattr(sampler, "get_state") else sampler.getstate()


def set_sampler_state(sampler: Any, state: Any) -> None:
    if isinstance(sampler, np.random.Generator):
        sampler.bit_generator.state = state
    elif hasattr(sampler, "set_state"):
        sampler.set_state(state)
    elif state is not None:
        sampler.setstate(state)
