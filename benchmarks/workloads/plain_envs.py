"""Gymnasium envs written as users write them: single, in Python, `math`, NumPy and pandas.

Nothing here is arranged for a compiler. Snake, JobQueue, Reactor, SharedStart and Coverage are
meant to be hard or impossible for one.
"""

import math
import random
from collections import deque

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces
from scipy.integrate import solve_ivp


def price_table(days=2000):
    rng = np.random.default_rng(0)
    close = 100 * np.exp(np.cumsum(rng.normal(0, 0.01, days)))
    return pd.DataFrame(
        {"Open": np.roll(close, 1), "Close": close, "Volume": rng.uniform(1, 2, days)}
    )


class GridWorld(gym.Env):
    """Walls in a set, moves in a dict, coins in a grid, and a goal drawn until it is free."""

    def __init__(self, size=6):
        self.size = size
        self.walls = {(1, 1), (2, 3), (4, 2)}
        self.moves = {0: (-1, 0), 1: (1, 0), 2: (0, -1), 3: (0, 1)}
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Box(0, 1, (4,), np.float32)

    def _obs(self):
        return np.array([*self.agent, *self.goal], dtype=np.float32) / self.size

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.agent = [0, 0]
        self.steps = 0
        self.coins = np.zeros((self.size, self.size), dtype=int)
        self.coins[0, 3] = self.coins[3, 0] = 1
        while True:
            self.goal = (random.randint(0, self.size - 1), random.randint(0, self.size - 1))
            if self.goal not in self.walls and self.goal != (0, 0):
                break
        return self._obs(), {}

    def step(self, action):
        self.steps += 1
        dr, dc = self.moves[int(action)]
        r, c = self.agent[0] + dr, self.agent[1] + dc
        reward = -0.01
        if 0 <= r < self.size and 0 <= c < self.size and (r, c) not in self.walls:
            self.agent = [r, c]
            if self.coins[r][c] == 1:
                self.coins[r][c] = 0
                reward += 0.5
        else:
            reward -= 0.1
        if tuple(self.agent) == self.goal:
            return self._obs(), 1.0, True, False, {"success": True}
        return self._obs(), reward, False, self.steps >= 100, {}


class Inventory(gym.Env):
    """Poisson demand, and a list as the queue of orders."""

    def __init__(self, lead_time=3, capacity=50):
        self.lead_time, self.capacity = lead_time, capacity
        self.action_space = spaces.Discrete(11)
        self.observation_space = spaces.Box(0, np.inf, (lead_time + 2,), np.float32)

    def _obs(self):
        return np.array([self.stock, self.day % 7] + self.pipeline, dtype=np.float32)  # noqa: RUF005

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day = 20, 0
        self.pipeline = [0] * self.lead_time
        return self._obs(), {}

    def step(self, action):
        self.stock = min(self.stock + self.pipeline.pop(0), self.capacity)
        self.pipeline.append(int(action))
        demand = self.np_random.poisson(8 if self.day % 7 >= 5 else 4)
        sold = min(demand, self.stock)
        self.stock -= sold
        reward = 3.0 * sold - 0.1 * self.stock - 2.0 * max(0, demand - sold)
        if action > 0:
            reward -= 5 + action
        self.day += 1
        return self._obs(), reward, False, self.day >= 90, {"demand": demand}


class Trading(gym.Env):
    """A window on a price array, a position as text, an entry price that may be None, and a log."""

    def __init__(self, window=10):
        self.prices, self.window = price_table()["Close"].values, window
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Box(-np.inf, np.inf, (window + 2,), np.float32)

    def _obs(self):
        recent = self.prices[self.t - self.window : self.t]
        extra = [1.0 if self.position == "long" else 0.0, self.balance / 1000]
        return np.concatenate([(recent - recent.mean()) / (recent.std() + 1e-8), extra]).astype(
            np.float32
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = np.random.randint(self.window, len(self.prices) - 201)
        self.end = self.t + 200
        self.balance, self.position, self.entry, self.trades = 1000, "flat", None, []
        return self._obs(), {}

    def step(self, action):
        price, reward = self.prices[self.t], 0
        if action == 1 and self.entry is None:
            self.position, self.entry = "long", price
        elif action == 2 and self.entry is not None:
            reward = (price - self.entry) / self.entry - 0.001
            self.balance *= 1 + reward
            self.trades.append({"t": self.t, "profit": reward})
            self.position, self.entry = "flat", None
        self.t += 1
        return (
            self._obs(),
            reward,
            self.balance < 500,
            self.t >= self.end,
            {"trades": len(self.trades)},
        )


class PandasTrading(gym.Env):
    """Looks rows up in a DataFrame at each step."""

    def __init__(self):
        self.df = price_table()
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def _obs(self):
        row = self.df.iloc[self.current_step]
        return np.array(
            [row["Open"] / 100, row["Close"] / 100, row["Volume"], self.shares], dtype=np.float32
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.current_step, self.cash, self.shares, self.net_worth = 0, 1000.0, 0, 1000.0
        return self._obs(), {}

    def step(self, action):
        price = self.df.loc[self.current_step, "Close"]
        if action[0] > 0:
            bought = int(self.cash * float(action[0]) // price)
            self.shares += bought
            self.cash -= bought * price
        else:
            sold = int(self.shares * -float(action[0]))
            self.shares -= sold
            self.cash += sold * price
        self.current_step += 1
        worth = self.cash + self.shares * self.df["Close"].iloc[self.current_step]
        reward, self.net_worth = worth - self.net_worth, worth
        return self._obs(), reward, self.current_step >= len(self.df) - 1, False, {}


class Drone(gym.Env):
    """A quadrotor with 12 states, a rotation matrix and RK4."""

    def __init__(self):
        self.mass, self.arm, self.dt = 0.5, 0.17, 0.02
        self.inertia = np.diag([3.2e-3, 3.2e-3, 5.5e-3])
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, (12,), np.float32)

    def _rotation(self, roll, pitch, yaw):
        cr, sr, cp, sp, cy, sy = (f(a) for a in (roll, pitch, yaw) for f in (math.cos, math.sin))
        return np.array(
            [
                [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
                [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
                [-sp, cp * sr, cp * cr],
            ]
        )

    def _dynamics(self, s, f):
        velocity, angles, omega = s[3:6], s[6:9], s[9:]
        thrust = self._rotation(*angles) @ np.array([0, 0, np.sum(f)])
        acceleration = thrust / self.mass - np.array([0, 0, 9.81]) - 0.1 * velocity + self.wind
        torque = np.array(
            [self.arm * (f[1] - f[3]), self.arm * (f[2] - f[0]), 0.01 * (f[0] - f[1] + f[2] - f[3])]
        )
        spin = np.linalg.inv(self.inertia) @ (torque - np.cross(omega, self.inertia @ omega))
        return np.concatenate([velocity, acceleration, omega, spin])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(12)
        self.state[:3] = self.np_random.uniform(-1, 1, 3)
        self.wind = self.np_random.normal(0, 0.2, 3)
        self.steps = 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        f = self.mass * 9.81 / 4 * (1 + 0.2 * np.clip(action, -1, 1))
        k1 = self._dynamics(self.state, f)
        k2 = self._dynamics(self.state + 0.5 * self.dt * k1, f)
        k3 = self._dynamics(self.state + 0.5 * self.dt * k2, f)
        k4 = self._dynamics(self.state + self.dt * k3, f)
        self.state += self.dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        self.steps += 1
        distance = np.linalg.norm(self.state[:3])
        crashed = bool(distance > 3 or np.any(np.abs(self.state[6:8]) > np.pi / 2))
        reward = -10.0 if crashed else 1 - distance - 0.01 * float(np.square(action).sum())
        return (
            self.state.astype(np.float32),
            reward,
            crashed,
            self.steps >= 500,
            {"distance": distance},
        )


class Battery:
    def __init__(self, capacity):
        self.capacity, self.energy = capacity, 0.0

    @property
    def soc(self):
        return self.energy / self.capacity

    def charge(self, power):
        before = self.energy
        self.energy = float(
            np.clip(self.energy + power * (0.95 if power > 0 else 1.05), 0, self.capacity)
        )
        return self.energy - before


class Microgrid(gym.Env):
    """A helper object, a dict of settings, a deque of history and a generator of its own."""

    def __init__(self):
        self.config = {"max_power": 3.0, "tariff": [0.1] * 7 + [0.3] * 14 + [0.1] * 3}
        self.battery, self.rng = Battery(10.0), np.random.default_rng()
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, (6,), np.float32)

    def _obs(self):
        return np.array(
            [self.battery.soc, math.sin(2 * math.pi * self.hour / 24), *self.loads],
            dtype=np.float32,
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.battery.energy = 0, self.rng.uniform(2, 8)
        self.loads = deque([0.0] * 4, maxlen=4)
        return self._obs(), {}

    def step(self, action):
        solar = max(0.0, 4 * math.sin(math.pi * (self.hour % 24 - 6) / 12))
        load = 1.5 + self.rng.normal(0, 0.3) + (2.0 if self.rng.random() < 0.1 else 0.0)
        self.loads.append(load)
        grid = load - solar + self.battery.charge(action[0] * self.config["max_power"])
        cost = grid * self.config["tariff"][self.hour % 24] if grid > 0 else grid * 0.05
        self.hour += 1
        return self._obs(), -cost, False, self.hour >= 72, {"cost": cost}


class Snake(gym.Env):
    """A body that grows."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Box(-1, 10, (5,), np.float32)

    def _obs(self):
        return np.array([*self.body[0], *self.food, len(self.body)], dtype=np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.body, self.food = [(5, 5)], (random.randrange(10), random.randrange(10))
        return self._obs(), {}

    def step(self, action):
        dx, dy = [(0, 1), (1, 0), (0, -1), (-1, 0)][action]
        head = (self.body[0][0] + dx, self.body[0][1] + dy)
        dead = head in self.body or not (0 <= head[0] < 10 and 0 <= head[1] < 10)
        self.body.insert(0, head)
        ate = head == self.food
        if ate:
            self.food = (random.randrange(10), random.randrange(10))
        else:
            self.body.pop()
        return self._obs(), -1.0 if dead else float(ate), dead, False, {}


class JobQueue(gym.Env):
    """Jobs as dicts, which arrive at random, are sorted and leave."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, np.inf, (2,), np.float32)

    def _obs(self):
        return np.array([len(self.jobs), sum(job["left"] for job in self.jobs)], dtype=np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs, self.time = [], 0
        return self._obs(), {}

    def step(self, action):
        for _ in range(self.np_random.poisson(0.4)):
            self.jobs.append({"left": int(self.np_random.integers(1, 5)), "arrived": self.time})
        self.jobs.sort(key=lambda job: job["left" if action else "arrived"])
        if self.jobs:
            self.jobs[0]["left"] -= 1
        self.jobs = [job for job in self.jobs if job["left"] > 0]
        self.time += 1
        return self._obs(), -len(self.jobs), False, self.time >= 200, {}


class Reactor(gym.Env):
    """SciPy's adaptive solver inside the step."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = np.array([0.8, 0.2]), 0
        return self.x.astype(np.float32), {}

    def _rates(self, t, x, cooling):
        reaction = x[0] * np.exp(x[1])
        return [1 - x[0] - 0.3 * reaction, -2 * x[1] + 0.6 * reaction - cooling]

    def step(self, action):
        self.x = solve_ivp(self._rates, (0, 0.1), self.x, args=(float(action[0]),)).y[:, -1]
        self.steps += 1
        return self.x.astype(np.float32), -abs(self.x[0] - 0.7), False, self.steps >= 100, {}


class SharedStart(gym.Env):
    """A common bug: reset forgets `.copy()`, so the start moves with the agent.

    A compiler must not mend it silently.
    """

    action_space = spaces.Box(-1, 1, (2,), np.float32)
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self):
        self.start = np.array([1.0, 1.0])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.start, 0
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position += 0.1 * action
        self.steps += 1
        return (
            self.position.astype(np.float32),
            -float(np.linalg.norm(self.position)),
            False,
            self.steps >= 20,
            {},
        )


class Coverage(gym.Env):
    """A set of visited cells, and an observation that is a dict."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(
        place=spaces.Box(0, 7, (2,), np.int64), seen=spaces.Box(0, 1, (1,), np.float32)
    )

    def _obs(self):
        return {
            "place": self.place.copy(),
            "seen": np.array([len(self.visited) / 64], dtype=np.float32),
        }

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.integers(0, 8, size=2), 0
        self.visited = {tuple(self.place)}
        return self._obs(), {}

    def step(self, action):
        self.place = np.clip(self.place + [(0, 1), (1, 0), (0, -1), (-1, 0)][action], 0, 7)
        new = tuple(self.place) not in self.visited
        self.visited.add(tuple(self.place))
        self.steps += 1
        return self._obs(), 1.0 if new else -0.1, len(self.visited) == 64, self.steps >= 200, {}


MOVES = np.array([-2, -1, 0, 1, 2])  # MWh into the battery in one hour.


def hourly_prices(hours=8760, seed=0):
    """EUR/MWh: two daily peaks, a season, slow noise and a few spikes."""
    rng, t = np.random.default_rng(seed), np.arange(hours)
    noise = np.convolve(rng.normal(0, 6, hours), 0.85 ** np.arange(40))[:hours]
    spikes = (rng.random(hours) < 0.01) * rng.exponential(120, hours)
    day = 18 * np.sin(2 * np.pi * (t - 10) / 24) + 14 * np.sin(4 * np.pi * (t - 5) / 24)
    return 60 + day + 12 * np.cos(2 * np.pi * t / 8760) + noise + spikes


class Arbitrage(gym.Env):
    """A battery on an hourly price table, with a Dict observation and an action mask."""

    def __init__(self, capacity=8, efficiency=0.92, wear=2.0, horizon=168, forecast=12, hours=8760):
        self.capacity, self.efficiency, self.wear = capacity, efficiency, wear
        self.horizon, self.forecast, self.prices = horizon, forecast, hourly_prices(hours)
        self.action_space = spaces.Discrete(len(MOVES))
        self.observation_space = spaces.Dict(
            state=spaces.Box(-np.inf, np.inf, (4 + forecast,), np.float32),
            action_mask=spaces.MultiBinary(len(MOVES)),
        )

    def action_masks(self):
        after = self.charge + MOVES
        return (after >= 0) & (after <= self.capacity)

    def _observe(self):
        now = self.start + self.t
        angle = 2 * np.pi * (now % 24) / 24
        head = [self.charge, self.t / self.horizon, np.sin(angle), np.cos(angle)]
        state = np.concatenate([head, self.prices[now : now + self.forecast]]).astype(np.float32)
        return {"state": state, "action_mask": self.action_masks().astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = int(self.np_random.integers(len(self.prices) - self.horizon - self.forecast))
        self.t, self.charge = 0, 0
        return self._observe(), {}

    def step(self, action):
        legal = self.action_masks()[action]
        move = int(MOVES[action]) if legal else 0
        price = self.prices[self.start + self.t]
        bought = move / self.efficiency if move > 0 else move * self.efficiency
        reward = -price * bought - self.wear * abs(move)
        self.charge += move
        self.t += 1
        return (
            self._observe(),
            float(reward),
            self.t >= self.horizon,
            False,
            {"illegal": float(not legal)},
        )


class Reach(gym.Env):
    """Steer a point to the origin, against a wind."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, wind=0.0):
        self.wind = wind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.age = self.np_random.uniform(-1, 1, 2), 0
        return self.place, {}

    def step(self, action):
        self.place, self.age = self.place + 0.1 * (action + self.wind), self.age + 1
        distance = float(np.linalg.norm(self.place))
        return self.place, -distance, False, self.age == 40, {"distance": distance}


USUAL = [Arbitrage, GridWorld, Inventory, Trading, PandasTrading, Drone, Microgrid, Reach]
HARD = [Snake, JobQueue, Reactor, SharedStart, Coverage]
ENVS = USUAL + HARD
