"""What cannot be compiled is refused, with its line and a remedy."""

import heapq
import time

import numpy as np
import pytest
from support.compiled_cases import Case, as_env
from workloads import plain_envs

from torchrl_ext import UsageError, compile_env

COUNT = [0]


def changes_a_global(self, a):
    COUNT[0] += 1
    return COUNT[0]


class ChangesItsClass(Case):
    shared = np.zeros(1)

    def move(self, a):
        self.shared[0] += a[0]
        return self.shared


def calls_a_library(self, a):
    queue = [a[0], a[1]]
    heapq.heapify(queue)
    return queue[0]


def reads_the_clock(self, a):
    return time.time() % 1


def seeds_in_a_step(self, a):
    np.random.seed(self.t)
    return np.random.rand()


def loops_too_long(self, a):
    n = 0
    while n < 10_000 * abs(a[0]):
        n += 1
    return n


@pytest.mark.parametrize(
    ("case", "line", "remedy"),
    [
        (changes_a_global, "COUNT[0] += 1", "a copy of its own"),
        (ChangesItsClass, "self.shared[0] += a[0]", "a copy of its own"),
        (calls_a_library, "heapq.heapify(queue)", "Write this with"),
        (reads_the_clock, "time.time()", "Count steps"),
        (seeds_in_a_step, "np.random.seed(self.t)", "self.np_random"),
        (loops_too_long, "while n <", "whole arrays"),
    ],
)
def test_a_refusal_has_the_line_and_a_remedy(case, line, remedy):
    with pytest.raises(UsageError) as caught:
        compile_env(as_env(case), 4)
    assert all(text in str(caught.value) for text in (__file__, line, remedy))
    assert COUNT == [0]


def test_a_function_has_to_make_a_new_env():
    env = as_env(reads_the_clock)()
    with pytest.raises(UsageError, match="the same env each time"):
        compile_env(lambda: env, 4)


def test_numpy_1_is_refused(monkeypatch):
    monkeypatch.setattr(np, "__version__", "1.26.4")
    with pytest.raises(UsageError, match="needs NumPy 2"):
        compile_env(plain_envs.Reach)
