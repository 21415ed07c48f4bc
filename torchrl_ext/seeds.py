"""From a run's one seed to those of its ranks, weights, envs and evaluation."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

WEIGHTS, ENVS, EVALUATION = range(3)  # The purposes that a seed is derived for.


def derive_seed(seed: int, purpose: int, rank: int = 0, iteration: int = 0) -> int:
    """Hashed, so that no two ranks, purposes or neighbouring seeds share a stream."""
    sequence = np.random.SeedSequence(seed, spawn_key=(purpose, rank, iteration))
    return int(sequence.generate_state(1)[0]) >> 1


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def keeping_generators(*further: torch.Generator) -> Iterator[None]:
    """Whatever is seeded or drawn inside, the global generators and these go on as before."""
    states = {each: each.get_state() for each in (torch.default_generator, *further)}
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)
        np.random.set_state(numpys)
        random.setstate(pythons)
