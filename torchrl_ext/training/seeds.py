"""From a run's one seed to those of its ranks, weights, envs and evaluation."""

from __future__ import annotations

import random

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
