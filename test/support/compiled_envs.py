"""Small Gymnasium envs for the tests of `compile_env`."""

import random
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

GAIN = 0.5
LATE = 3000  # A step that the trial before an env's first use does not reach.


class Walk(gymnasium.Env):
    """It draws nothing, so the compiled env has the real one's episodes."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, cost=1.0, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.cost, self.render_mode = cost, render_mode

    def render(self):
        return np.full((16, 16, 3), self.t, np.uint8)

    def observe(self):
        return np.array([self.x, self.t], np.float32)

    def reward(self):
        return -self.cost * abs(self.x)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = 0.0, 0
        return self.observe(), {}

    def step(self, action):
        self.x += GAIN * float(action[0])
        self.t += 1
        return self.observe(), self.reward(), abs(self.x) > 1, self.t >= 7, {}


class Drawn(Walk):
    """It draws in `__init__`, in a reset and in a step."""

    def __init__(self):
        super().__init__(np.random.default_rng().uniform(0.5, 1.5))
        self.bias = random.random() + np.random.rand()

    def observe(self):
        return np.array([self.x + self.np_random.normal(0, 0.1), self.bias + self.cost], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.random.uniform(-0.5, 0.5)
        return self.observe(), {}


class Tuned(Walk):
    """It has an attribute of each kind for a curriculum to set."""

    def __init__(self):
        super().__init__()
        self.weights, self.offsets = [1.0, 0.5], np.zeros(2)
        self.size, self._scale = 3, 1.0

    @property
    def level(self):
        return self._scale - 1

    @level.setter
    def level(self, value):
        if value < 0:
            raise ValueError("no such level")
        self._scale = 1.0 + value

    def reward(self):
        terms = np.array(self.weights) * self.observe() + self.offsets
        return super().reward() + self._scale * terms.sum() + np.arange(self.size).sum()


class Counting(Walk):
    """It saves how many steps it has made, and pays that."""

    def __init__(self, late=LATE):
        super().__init__()
        self.steps, self.late = 0, late

    def reward(self):
        self.steps += 1
        return float(self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Keeping(Counting):
    """Its state has values that differ between envs, and some that no step changes."""

    def __init__(self):
        super().__init__()
        self.travelled, self.table = 0.0, np.arange(3.0)

    def reward(self):
        self.travelled += abs(self.x) * self.table[1]
        return super().reward() / 100 + self.travelled

    def state_dict(self):
        own = {"travelled": self.travelled, "table": self.table.copy(), "cost": self.cost}
        return super().state_dict() | own

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.travelled, self.table, self.cost = state["travelled"], state["table"], state["cost"]


class Tallying(Counting):
    """It shows how many steps and resets it has made."""

    def __init__(self):
        super().__init__()
        self.resets = 0

    def observe(self):
        return np.array([self.steps, self.resets], np.float32)

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)

    def state_dict(self):
        return super().state_dict() | {"resets": self.resets}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.resets = state["resets"]


def normalized():
    wrappers = gymnasium.wrappers
    scaled = wrappers.NormalizeReward(wrappers.NormalizeObservation(Walk()))
    return wrappers.ClipReward(scaled, -0.5, 0.5)


class Asserting(Counting):
    def reward(self):
        assert self.steps < self.late, "too late"
        return super().reward()


class Overrunning(Counting):
    def reward(self):
        return super().reward() * np.ones(3)[self.steps // (LATE // 3)]


class Halving(Counting):
    """Its loop is short, but for one step."""

    def reward(self):
        super().reward()
        value, count = 2.5 + abs(self.x) / 2 + 2.0**120 * (self.steps == self.late), 0
        while value > 1:
            value, count = value / 2, count + 1
        return count + self.x


class Nested(gymnasium.Env):
    def __init__(self):
        self.observation_space = spaces.Dict(
            cell=spaces.Discrete(5, start=-2),
            inner=spaces.Dict(
                counts=spaces.MultiDiscrete([3, 4]), total=spaces.Box(-99, 99, (1,), np.float64)
            ),
            name=spaces.Text(5),
        )
        self.action_space = spaces.Dict(
            move=spaces.Discrete(3, start=-1), pick=spaces.MultiDiscrete([3, 4])
        )

    def observe(self, counts):
        inner = {"counts": counts, "total": np.array([self.total])}
        return {"cell": self.cell, "inner": inner, "name": "walk"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.total, self.t = 0, 0.0, 0
        return self.observe(np.zeros(2, np.int64)), {}

    def step(self, action):
        return self.advance(action["move"], action["pick"])

    def advance(self, move, pick):
        self.cell, self.t = self.cell + int(move), self.t + 1
        self.total += 0.1 * pick.sum()
        info = {"total": self.total}
        if self.t > 2:
            info["late"] = {"t": self.t}
        return self.observe(pick), self.total, abs(self.cell) == 2, self.t >= 6, info


class Paired(Nested):
    def __init__(self):
        moves = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([3, 4])
        self.observation_space = spaces.Tuple([spaces.Discrete(5, start=-2), moves[1]])
        self.action_space = spaces.Tuple(moves)

    def observe(self, counts):
        return self.cell, counts

    def step(self, action):
        return self.advance(*action)
