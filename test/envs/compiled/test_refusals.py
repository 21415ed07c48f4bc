"""What cannot be compiled is refused, with its line and a remedy."""

import copy
import heapq
import random
import time

import numpy as np
import pytest
import torch
from support.compiled_cases import Case, as_env, play
from workloads import plain_envs

from torchrl_ext import RunError, UsageError, compile_env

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


def takes_a_rare_option(self, a):
    return a.max(initial=0)


def peeks_at_a_generator(self, a):
    return copy.deepcopy(self.np_random).normal() - self.np_random.normal()


def catches_the_error_of_an_unused_call(self, a):
    try:
        np.linalg.cholesky(np.diag(a + 0.999))
    except np.linalg.LinAlgError:
        return 1
    return 0


def hands_a_function_to_numpy(self, a):
    np.apply_along_axis(lambda row: self.old.fill(row[0]), 0, a)
    return self.old


def reads_its_seed(self, a):
    return self.np_random_seed % 3


class RepeatsItsSeed(Case):
    def reset(self, *, seed=None, options=None):
        self.first = getattr(self, "first", seed)
        self.goal = np.random.default_rng(self.first).random()
        return super().reset(seed=seed)

    def move(self, a):
        return self.goal


class ScoresItsLogAtTheEnd(Case):
    """No rule covers this norm, so the real env would make the step, without the log."""

    length = 100

    def begin(self):
        self.log = []

    def move(self, a):
        self.log.append(a[0])
        if self.t < self.length:
            return 0
        return np.linalg.norm(np.diag(a), np.inf) + np.mean(self.log)


@pytest.mark.parametrize(
    ("case", "line", "remedy"),
    [
        (changes_a_global, "COUNT[0] += 1", "a copy of its own"),
        (ChangesItsClass, "self.shared[0] += a[0]", "a copy of its own"),
        (calls_a_library, "heapq.heapify(queue)", "Write this with"),
        (reads_the_clock, "time.time()", "Count steps"),
        (seeds_in_a_step, "np.random.seed(self.t)", "self.np_random"),
        (loops_too_long, "while n <", "whole arrays"),
        (takes_a_rare_option, "a.max(initial=0)", "rarer options"),
        (peeks_at_a_generator, "copy.deepcopy", "Keep the draw"),
        (catches_the_error_of_an_unused_call, "cholesky", "Write it with"),
        (hands_a_function_to_numpy, "apply_along_axis", "Write it with"),
        (reads_its_seed, "_np_random_seed", "Keep numbers"),
        (RepeatsItsSeed, "self.first", "Keep numbers"),
        (ScoresItsLogAtTheEnd, "np.linalg.norm", "reads self.log"),
    ],
)
def test_a_refusal_has_the_line_and_a_remedy(case, line, remedy):
    with pytest.raises(UsageError) as caught:
        compile_env(as_env(case), 4)
    assert all(text in str(caught.value) for text in (__file__, line, remedy))
    assert COUNT == [0]


class Twins(Case):
    def __init__(self, make, seeds):
        self.first, self.second = map(make, seeds)

    def move(self, a):
        return self.first.random() - self.second.random()


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_two_generators_need_seeds_of_their_own(make):
    with pytest.raises(UsageError, match="self.first and self.second have the same seed"):
        compile_env(Twins, 4, make=make, seeds=(1, 1))
    env = compile_env(Twins, 4, make=make, seeds=(1, 2))
    assert play(env, torch.zeros(2, 4, 2))["next", "observation"][..., 0].all()


class Windows(Case):
    def __init__(self):
        self.series = np.zeros(6)
        self.windows = np.lib.stride_tricks.sliding_window_view(self.series, 2)

    def move(self, a):
        self.series[0] = a[0]
        return self.windows[0]


def test_a_hidden_view_of_the_state_is_refused():
    with pytest.raises(UsageError, match="self.windows views the memory of self.series"):
        compile_env(Windows)


class Holding(Case):
    """Random play never holds for long, so the compiler sees only the log's last items read."""

    length = 200

    def begin(self):
        self.prices, self.held = [], 0

    def move(self, a):
        self.prices.append(100.0 + self.t)
        self.held = self.held + 1 if a[0] > 0.8 else 0
        return sum(self.prices[-1 - i] for i in range(self.held))


def test_the_real_env_never_computes_with_a_value_that_was_not_kept():
    env, actions = compile_env(Holding, 2), torch.zeros(60, 2, 2)
    actions[20:, :, 0] = 1
    with pytest.raises(RunError, match="reads self.prices, which is not kept"):
        play(env, actions)


def test_numpy_must_not_raise():
    with np.errstate(invalid="raise"), pytest.raises(UsageError, match="np.seterr"):
        compile_env(plain_envs.Reach)


def test_a_function_has_to_make_a_new_env():
    env = as_env(reads_the_clock)()
    with pytest.raises(UsageError, match="the same env each time"):
        compile_env(lambda: env, 4)


def test_numpy_1_is_refused(monkeypatch):
    monkeypatch.setattr(np, "__version__", "1.26.4")
    with pytest.raises(UsageError, match="needs NumPy 2"):
        compile_env(plain_envs.Reach)
