"""Operators on numbers of mixed types give Python's and NumPy's bits, for all values."""

import functools
import operator

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiled_cases import play

from torchrl_ext import compile_env, wrap_env

OPERATORS = [
    getattr(operator, x) for x in ("add", "sub", "mul", "truediv", "floordiv", "mod", "lt")
]
PAIRS = {
    "python": [(int, int), (int, float), (float, float)],
    "mixed": [
        (np.float32, float),
        (np.float32, np.int64),
        (np.int8, np.uint8),
        (np.int16, np.int16),
    ],
}
PIECES = 3  # Of a float64, each of which a float32 holds exactly.


class Calculator(gymnasium.Env):
    action_space = spaces.Box(-1e4, 1e4, (2,), np.float32)

    def __init__(self, pairs):
        self.pairs, self.size = pairs, len(pairs) * len(OPERATORS) * PIECES
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.size,), np.float32)

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.size, np.float32), {}

    def step(self, action):
        results, whole = [], action.astype(np.int64)
        for kinds in self.pairs:
            a, b = (
                kind(x)
                if kind in (int, float)
                else (action if kind is np.float32 else whole).astype(kind)[i]
                for i, (kind, x) in enumerate(zip(kinds, action, strict=True))
            )
            results += [function(a, b) if b else 0 for function in OPERATORS]
        rest, pieces = np.array(results, np.float64), []
        for _ in range(PIECES):
            pieces.append(rest.astype(np.float32))
            rest = rest - pieces[-1]
        return np.concatenate(pieces), 0.0, False, False, {}


@functools.cache
def both(name):
    return compile_env(Calculator, pairs=PAIRS[name]), wrap_env(Calculator(PAIRS[name]))


NUMBERS = st.floats(-1e4, 1e4, width=32) | st.integers(-300, 300).map(lambda n: n / 2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", PAIRS)
@settings(max_examples=50)
@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=4))
def test_results_are_equal_to_the_bit(name, operands):
    actions = torch.tensor(operands).unsqueeze(1)
    ours, real = (play(env, actions)["next", "observation"] for env in both(name))
    torch.testing.assert_close(ours, real, rtol=0, atol=0, equal_nan=True)
