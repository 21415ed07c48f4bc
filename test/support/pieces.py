"""Pieces from which envs, policies and habits between batches are put together at random.

No piece branches on a computed float, and the dynamics contract. So rounding stays small.
"""

import copy
import dataclasses
import functools
import itertools
import types
from collections import OrderedDict, deque

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import envs

from support.envs import Drift, gaussian_policy


@dataclasses.dataclass(frozen=True)
class Body:
    position: torch.Tensor


def put(env, name, value):
    setattr(env, name, value)
    return value


def swap(env, x):
    env.pair = (env.pair[1], x)
    return env.pair[0]


def remember(env, x):
    env.history.append(x)
    return env.history[0]


def ring(env, x):
    env.ring[env.clock % 4] = x
    return env.ring[(env.clock + 1) % 4]


def through_view(env, x):
    row = env.ring[env.clock % 4]
    env.ring.mul_(0.5)
    row[:, 0] += x[:, 1]
    return row + env.ring.mean(0)


def visit(env, x):
    env.visits[torch.arange(len(x)), env.age % 8] += 1
    return x + env.visits[:, :3].add(1).rsqrt()


def in_a_large_table(env, x):
    if not hasattr(env, "large"):
        env.large = torch.zeros(100_000, 3)
    index = env.age + 7 * torch.arange(len(x))
    env.large.index_add_(0, index, 0.1 * x).scatter_(0, index[:, None] + 1, x)
    env.large[env.clock % 9] += 0.1
    env.large[index + 2, 1] = x[:, 0]
    env.large[:4].mul_(0.5)
    return env.large[index]


def some(env, x):
    index = torch.where(torch.rand(len(x)) < 0.3)[0]
    return x.index_put((index,), torch.rand(len(index), 3))


def rotate(env, x):
    env.levels.move_to_end(next(iter(env.levels)))
    return x * next(iter(env.levels.values()))


def rarely_in_python(env, x):
    if env.clock % 17 == 0:
        env.count += 1
    return x + env.count % 3


def rarely_in_numpy(env, x):
    return x + torch.from_numpy(env.array).add_(env.clock == 19)


def seen_by_numpy(env, x):
    env.shared.add_(env.clock == 23)
    return x + float(env.shared_array[0])


def in_inference_mode(env, x):
    with torch.inference_mode():
        chosen = x[torch.where(env.age % 2 == 0)[0]].sum(0)
    return x + 0.1 * chosen


# Each takes the env and a tensor of its state's shape, and gives another.
FUSED_MOVES = {
    "rebound": lambda env, x: put(env, "memory", 0.5 * env.memory + x),
    "in place": lambda env, x: env.total.mul_(0.5).add_(x) + 0,
    "object": lambda env, x: put(env, "body", Body(0.5 * env.body.position + x)).position,
    "dict": lambda env, x: put(env, "box", {"x": [0.5 * env.box["x"][0] + x]})["x"][0],
    "tensordict": lambda env, x: put(env, "data", env.data.apply(lambda v: 0.5 * v + x))["x"],
    "noise": lambda env, x: x + 0.1 * torch.randn_like(x),
    "generator": lambda env, x: x + torch.rand(3, generator=env.generator),
    "branch": lambda env, x: -x if env.clock % 5 == 0 else x,
    "late branch": lambda env, x: x.flip(-1) if env.clock > 30 else x,
    "random branch": lambda env, x: x + 1 if torch.rand(()) < 0.1 else x,
    "lookup": lambda env, x: x * env.table[env.clock % 50],
    "window": lambda env, x: x + env.table[(t := env.clock % 40) : t + 3, 1],
    "kept lookup": lambda env, x: x + put(env, "row", env.table[env.clock % 2]),
    "goal": lambda env, x: x - env.goal,
    "gain": lambda env, x: x * env.gain * env.config.gain * env.options["gain"],
    "computed name": lambda env, x: x * getattr(env.config, "".join(["ga", "in"])),
    "method": lambda env, x: env.shape_reward(x),
    "deepcopy": lambda env, x: x + copy.deepcopy(env.total).add_(1),
    "spread": lambda env, x: x + x.std(-1, keepdim=True) + 0.1 * F.layer_norm(x + env.goal, (3,)),
    "transposed": lambda env, x: x.t().contiguous().t().sin(),
    "sections": lambda env, x: torch.cat(x.tensor_split(env.cuts, 1)[::-1], 1),
    **{f.__name__: f for f in (swap, remember, ring, through_view, visit, some)},
    **{f.__name__: f for f in (in_inference_mode, in_a_large_table)},
}
PYTHON_MOVES = {
    "counter": lambda env, x: x + put(env, "count", env.count + 1) % 3,
    "iterator": lambda env, x: x * env.next_level(),
    "numpy noise": lambda env, x: x + np.random.rand(),
    **{f.__name__: f for f in (rotate, rarely_in_python, rarely_in_numpy, seen_by_numpy)},
}
MOVES = FUSED_MOVES | PYTHON_MOVES


def assign(env, mask):
    env.state = env.state.clone()
    env.state[mask] = torch.rand(int(mask.sum()), 3)


def clear(env, mask):
    Drift.restart(env, mask)
    env.total[mask] = 0
    env.box = {"x": [env.box["x"][0] * ~mask[:, None]]}


RESTARTS = {"where": Drift.restart, "assign": assign, "clear": clear}


class Pieced(Drift):
    def setup(self):
        zeros = functools.partial(torch.zeros_like, self.state)
        self.memory, self.total, self.pair = zeros(), zeros(), (zeros(), zeros())
        self.body, self.box = Body(zeros()), {"x": [zeros()]}
        self.data = TensorDict(x=zeros(), batch_size=self.batch_size)
        self.history = deque([zeros(), zeros()], maxlen=2)
        self.ring, self.visits = torch.zeros(4, *self.state.shape), torch.zeros(len(self.state), 8)
        self.clock, self.cuts = torch.zeros((), dtype=torch.int64), torch.tensor([1])
        self.table, self.generator = torch.rand(50, 3), torch.Generator().manual_seed(1)
        self.goal, self.row = self.table[0], self.table[1]
        self.gain, self.options, self.config = 1.0, {"gain": 1.0}, types.ModuleType("config")
        self.config.gain, self.count, self.iteration = 1.0, 0, 0
        self.levels = OrderedDict(easy=0.5, hard=1.0)
        self.array = np.zeros(3, np.float32)
        self.shared_array = np.zeros(3, np.float32)
        self.shared = torch.from_numpy(self.shared_array)


def make_env(num_envs, moves, restart, observe):
    steps = [MOVES[name] for name in moves]

    class Env(Pieced):
        def shape_reward(self, x):
            return x.tanh()

        def push(self, action):
            self.clock += 1
            x = 0.5 * self.state + 0.1 * action
            for step in steps:
                x = 0.5 * step(self, x)
            self.state = x

        def _step(self, tensordict):
            result = super()._step(tensordict)
            return result.set("observation", observe(result["observation"]))

    Env.restart = RESTARTS[restart]
    env = Env(num_envs)
    if "iterator" in moves:
        env.next_level = functools.partial(next, itertools.cycle([0.5] * 6 + [1.0]))
    return env


OBSERVATIONS = {"dense": lambda x: x, "columns": lambda x: torch.cat([x, x], 1)[:, 1:4]}
TRANSFORMS = {
    "sum": envs.RewardSum,
    "count": lambda: envs.StepCounter(5),
    "init": envs.InitTracker,
    "scale": lambda: envs.RewardScaling(0.5, 2.0),
    "norm": lambda: envs.ObservationNorm(0.1, 0.9, in_keys=["observation"]),
    "skip": lambda: envs.FrameSkipTransform(2),
}


class KeepsDistribution(nn.Linear):
    def forward(self, x):
        self.distribution = torch.distributions.Normal(super().forward(x).tanh(), 0.5)
        return self.distribution.sample()


class NoisyWhileLearning(nn.Linear):
    def forward(self, x):
        return super().forward(x.sin()) + (torch.rand(3) if self.weight.requires_grad else 0)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / (1 + self.calls % 3)


def actor(*layers):
    return TensorDictModule(nn.Sequential(*layers), ["observation"], ["action"])


POLICIES = {
    "linear": lambda: actor(nn.Linear(3, 3), nn.Tanh()),
    "random": lambda: None,
    "gaussian": gaussian_policy,
    "dropout": lambda: actor(nn.Linear(3, 3), nn.Dropout(0.3)),
    "batch norm": lambda: actor(nn.BatchNorm1d(3, eps=0.1), nn.Tanh()),
    "distribution": lambda: actor(KeepsDistribution(3, 3)),
    "flag": lambda: actor(NoisyWhileLearning(3, 3)),
    "counting": lambda: actor(Counting(3, 3)),
}


def on_policy(change):
    return lambda c, env, i: change(c.policy, i) if isinstance(c.policy, nn.Module) else None


def go_back(collector, env, i):
    """The archive lies where no step can reach it."""
    archive = vars(collector).setdefault("archive", [])
    archive.append((env.body, env.box, env.data))
    env.body, env.box, env.data = archive[len(archive) // 3]


def reload(collector, env, i):
    type(env).shape_reward.__code__ = (lambda self, x: x.cos()).__code__


def append(collector, env, i):
    if isinstance(collector.env, envs.TransformedEnv):
        collector.env.append_transform(envs.ObservationNorm(0.0, 0.5, in_keys=["observation"]))


# Each takes the collector, the env under its transforms, and the index of the batch that has ended.
HABITS = {
    "number": lambda c, env, i: put(env, "gain", 1 / (i + 2)),
    "item": lambda c, env, i: env.options.update(gain=1 / (i + 2)),
    "module": lambda c, env, i: put(env.config, "gain", 1 / (i + 2)),
    "unread": lambda c, env, i: put(env, "iteration", i),
    "row": lambda c, env, i: put(env, "goal", env.table[i + 2]),
    "row of what is written": lambda c, env, i: put(env, "goal", env.ring[i % 4, 0]),
    "row to write": lambda c, env, i: put(env, "total", env.ring[i % 4]),
    "table": lambda c, env, i: env.table.mul_(0.9),
    "alias": lambda c, env, i: put(env, "memory", env.total),
    "state": lambda c, env, i: put(env, "state", torch.rand(3, len(env.state)).t()),
    "cuts": lambda c, env, i: env.cuts.fill_(i % 3),
    "order": lambda c, env, i: env.levels.move_to_end("easy", last=i % 2 == 0),
    "reset": lambda c, env, i: c.reset(),
    "weights": on_policy(lambda policy, i: [p.data.mul_(0.8) for p in policy.parameters()]),
    "mode": on_policy(lambda policy, i: policy.train(i % 2 == 1)),
    "freeze": on_policy(lambda policy, i: policy.requires_grad_(i % 2 == 1)),
    "train": on_policy(lambda policy, i: policy(TensorDict(observation=torch.rand(7, 3)))),
    **{f.__name__: f for f in (go_back, reload, append)},
}
