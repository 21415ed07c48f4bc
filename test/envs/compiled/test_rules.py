"""Each case compiles, and gives the real env's episodes without leaving steps to it."""

import copy
import enum
import math
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass, field

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces, wrappers
from support.compiled_cases import Case, check_case, play

from torchrl_ext import compile_env

CASES = []


def case(each):
    CASES.append(each)
    return each


@case
def dtypes_and_overflow(self, a):
    whole = np.array([0, 0])
    whole[0] = 3.7 * a[0]
    small = np.array([self.t * 25], np.uint8) + np.uint8(200)
    flags = (a[0] > 0) + (a[1] > 0), bool(a[0] > 0) + bool(a[1] > 0), (a[0] > 0.99) + (a[1] > 0.99)
    rounding = 1e9 * (a[0] * 0.1 - float(a[0]) * 0.1)
    return [whole[0], small[0], *flags, rounding, ~np.int8(self.t), -np.uint8(self.t)]


@case
def division_and_rounding(self, a):
    n, x = int(a[0] * 9), float(a[1])
    halves = [round(n / 2), np.round(n / 2), round(x, 2), math.floor(x), math.fmod(n, 4)]
    return [n % 4, n // 4, n % -3, x % 0.3, x // -0.3, *halves]


@case
def an_alias_on_one_branch(self, a):
    self.x += a
    moved = self.x - self.old
    self.old = self.x if a[0] > 0 else self.x.copy()
    return moved


@case
def a_write_through_a_choice_and_a_view(self, a):
    chosen = self.x if a[0] > 0 else self.old
    chosen[0] += 1
    view, fancy = chosen[::-1], chosen[[1, 0]]
    view[0] -= a[1]
    fancy[0] = 7
    return [self.x, self.old]


@case
def caught_errors(self, a):
    try:
        value = 1.0 / int(a[0] * 2) + [1, 2][int(a[1] * 3)]
    except ZeroDivisionError:
        return -1
    except LookupError:
        return -2
    else:
        self.x[0] += 1
    return value + self.x[0]


@case
def loops_of_varying_length(self, a):
    total, n = 0, int(abs(a[0]) * 6)
    for i in range(n):
        if i == 1:
            continue
        if i > 3 and a[1] > 0:
            break
        total += i
    else:
        total = -total
    while n % 3:
        n += 1
    return total, n, sum(k * k for k in range(n) if k % 2)


def depth(n):
    return 0 if n <= 0 else 1 + depth(n // 2)


@case
def recursion_closures_and_match(self, a):
    count = 0

    def add(by=1):
        nonlocal count
        count += by

    match int(a[0] * 3):
        case 0:
            add()
        case 1 | 2 if a[1] > 0:
            add(by=4)
    return count, depth(self.t)


@case
def many_appends_under_conditions(self, a):
    cells = [(i, j) for i in range(4) for j in range(4) if (i * self.t + j) % 3 or a[0] > 0]
    return len(cells), *cells[self.t % len(cells)], *cells[-1]


class Mode(enum.Enum):
    IDLE, BUSY = 1, 5


Point = namedtuple("Point", "x y")


@dataclass
class Store:
    level: float = 0.0
    recent: list = field(default_factory=lambda: [0.0, 0.0])

    @property
    def is_full(self):
        return self.level > 1


@case
class StateOfManyKinds(Case):
    def begin(self):
        self.mode, self.held, self.side, self.at = Mode.IDLE, None, "left", Point(0, 0)
        self.store, self.counts = Store(), defaultdict(int)

    def move(self, a):
        before = copy.deepcopy(self.store)
        self.store.level += abs(a[0])
        self.store.recent = [*self.store.recent[1:], a[1]]
        self.mode = Mode.BUSY if self.store.is_full else Mode.IDLE
        held, self.held = self.held, None if a[0] < 0 else float(a[1])
        self.counts[self.side] += 1
        self.side = {"left": "right", "right": "left"}[self.side] if a[1] > 0 else self.side
        self.at = Point(self.at.y, self.at.x + len(self.side))
        own = self.mode.value, -9 if held is None else held, self.counts["right"]
        return *own, *self.at, before.level, *before.recent


@case
class QueuesAndLogs(Case):
    def begin(self):
        self.last, self.pipe, self.log = deque(maxlen=3), [0, 0], []

    def move(self, a):
        self.last.append(a[0])
        self.pipe.append(int(a[1] * 5))
        if a[0] > 0:
            self.log.append({"t": self.t, "text": f"moved by {a[0]:.2f}"})
        return np.mean(self.last), self.pipe.pop(0), len(self.log)


@case
class VisitedCells(Case):
    length = 30

    def __init__(self):
        self.size = 5

    def begin(self):
        self.seen = set()

    def move(self, a):
        cell = int(abs(a[0]) * self.size) % self.size, int(abs(a[1]) * self.size) % self.size
        is_new = cell not in self.seen
        self.seen.add(cell)
        return is_new, len(self.seen)


@case
class Board(Case):
    def begin(self):
        self.board = np.zeros((4, 4), np.int8)

    def move(self, a):
        row, column = (np.abs(a) * 3.9).astype(int)
        self.board[row, column] += 100
        self.board[self.board < 0] = 3
        window = self.board[max(row - 1, 0) : row + 2, column]
        turned = np.rot90(self.board)
        found = window.sum(), len(np.argwhere(self.board == 0)), np.argmax(self.board)
        return *found, np.trace(turned), *np.sort(turned.sum(0)), *np.roll(turned[0], self.t)


@case
def linear_algebra_and_tables(self, a):
    matrix = np.array([[2 + a[0], a[1]], [0.5, 3.0]])
    self.x = np.linalg.solve(matrix, matrix.T @ self.x + a)
    tables = np.interp(a[0], [-1, 0, 1], [3, 5, 4]), np.searchsorted([-0.5, 0.5], a[1])
    return *self.x, np.linalg.det(matrix), np.linalg.norm(matrix), np.std(matrix), *tables


@case
class Frame(Case):
    def __init__(self):
        self.frame = pd.DataFrame({"close": np.arange(20.0) ** 1.5, "volume": np.arange(20) % 7})

    def move(self, a):
        at, frame = self.t + int(abs(a[0]) * 5), self.frame
        cells = frame.iloc[at]["close"], frame.loc[at, "volume"], frame["close"].values[at]
        return *cells, frame["close"].iloc[at : at + 3].mean(), *frame.iloc[at].values


@case
class PrintsItsLogs(Case):
    def begin(self):
        self.places, self.lines = [], []

    def move(self, a):
        self.places.append(self.x + a)
        self.lines.append(f"at {a[0]:.1f}")
        if self.t == self.length:
            print(np.mean(self.places, axis=0)[1], ", ".join(self.lines))
        return Store(float(a[0] > 0)) == Store()


@case
def a_generator_with_a_constant_seed(self, a):
    return np.random.default_rng(7).normal(size=2) * a


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("each", CASES, ids=lambda each: each.__name__)
def test_it_gives_the_real_envs_episodes(each):
    assert check_case(each)._runners["step"].repairs == 0


class SeededOnce(Case):
    """It sets up its generators and its level only when it gets a seed."""

    level = 0

    def reset(self, *, seed=None, options=None):
        if seed:
            self.new = np.random.default_rng(int(seed))
            self.legacy = np.random.RandomState(seed + 1)
            self.level = 1 + self.new.integers(1)
            torch.manual_seed(seed)
        return super().reset(seed=seed)

    def move(self, a):
        return self.level + self.legacy.randint(1)


def test_the_first_reset_gets_a_seed():
    seed = torch.initial_seed()
    env = compile_env(SeededOnce, 4, seed=0)
    assert torch.initial_seed() == seed
    assert (play(env, torch.zeros(20, 4, 2))["next", "observation"][..., 0] == 1).all()


class Parts(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict(all=env.observation_space, side=spaces.Discrete(2))

    def observation(self, observation):
        return {"all": observation, "side": int(observation[0] > 0)}


WRAPPERS = {
    "flatten": lambda env: wrappers.FlattenObservation(Parts(env)),
    "stack": lambda env: wrappers.FrameStackObservation(env, 3),
    "time": lambda env: wrappers.TimeAwareObservation(wrappers.TimeLimit(env, 5)),
    "actions": lambda env: wrappers.ClipAction(wrappers.RescaleAction(env, -0.5, 0.5)),
    "reward": lambda env: wrappers.TransformReward(env, lambda reward: reward + 2),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_gymnasiums_wrappers(name):
    check_case(an_alias_on_one_branch, WRAPPERS[name])


def test_an_overlap_gives_what_numpy_does():
    def move(self, a):
        board = np.arange(16.0).reshape(4, 4) + a[1]
        board[0, 1:] = board[0, :-1]
        if self.t == 9 and a[0] > 0.5:
            board[1] = board[:, 2]
        return board[:2]

    assert check_case(move)._runners["step"].repairs > 0


def test_a_large_program_is_right_in_parts(monkeypatch):
    for name, value in {"cpp.OPTIMISED_NODES": 9, "cpp.PART": 9, "lanes.MAX_NODES": 9}.items():
        monkeypatch.setattr(f"torchrl_ext.envs.compiled.graph.{name}", value)
    assert check_case(Board)._runners["step"].native.source.count("[&]") > 3
