"""The ways in which a task on MuJoCo or Newton may keep a goal for each env."""

from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import torch
from tensordict import TensorDict


class Pair(NamedTuple):
    goal: torch.Tensor
    other: int = 0


@dataclass(frozen=True, slots=True)
class Frozen:
    goal: torch.Tensor


class Helper:
    def __init__(self, env, goal):
        self.env, self.goal = env, goal


def in_place(read):
    return lambda env, goal: read(env).copy_(goal)


def itself(env):
    return env.kept


def member(env):
    return env.kept.goal


def item(env):
    return env.kept["goal"]


def last(env):
    return env.kept[-1]


def assign(make):
    return lambda env, goal: setattr(env, "kept", make(goal))


def nothing(env, zeros):
    env.kept = None


def write_array(env, goal):
    env.kept[:] = goal.numpy()


def array(env):
    return torch.tensor(env.kept)


# How each begins, how a new goal is kept, and how it is read.
WAYS = {
    "in place": (assign(torch.clone), in_place(itself), itself),
    "assigned": (assign(torch.clone), assign(torch.clone), itself),
    "None at first": (nothing, assign(torch.clone), itself),
    "buffer": (lambda env, x: env.register_buffer("kept", x), assign(torch.clone), itself),
    "dict": (assign(lambda x: {}), lambda env, x: env.kept.update(goal=x), item),
    "TensorDict": (assign(lambda x: TensorDict(goal=x)), in_place(item), item),
    "list": (assign(lambda x: [0, x]), in_place(last), last),
    "deque": (assign(lambda x: deque([x, x + 1], 2)), lambda env, x: env.kept.append(x), last),
    "helper": (lambda env, x: setattr(env, "kept", Helper(env, x)), in_place(member), member),
    "namespace": (nothing, assign(lambda x: SimpleNamespace(goal=x)), member),
    "named tuple": (nothing, assign(Pair), member),
    "frozen": (nothing, assign(Frozen), member),
    "NumPy in place": (assign(torch.Tensor.numpy), write_array, array),
    "NumPy assigned": (nothing, assign(torch.Tensor.numpy), array),
}


def with_goal(base, way):
    """A task that observes only its goal. Env i ends after i + 2 steps."""
    begin, keep, read = WAYS[way]

    class Seeking(base):
        def __init__(self, num_envs, device="cpu", **settings):
            super().__init__(num_envs, device, **settings)
            self.age = torch.zeros(num_envs)
            self.unused = torch.arange(num_envs)
            begin(self, torch.zeros(num_envs, 2))

        def randomize(self, mask=None):
            self.age.zero_()
            keep(self, torch.rand(len(self.age), 2, generator=self.generator))

        def observe(self):
            return read(self)

        def score(self, action):
            self.age += 1
            return read(self)[:, 0] * action[:, 0], self.age >= torch.arange(len(action)) + 2

    return Seeking


def assert_goals_last_an_episode(batch):
    done = batch["next", "done"][:, :-1, 0]
    changed = (batch["observation"].diff(dim=1) != 0).any(-1)
    assert torch.equal(changed, done)
    assert torch.equal(batch["next", "observation"], batch["observation"])
    assert done.int().argmax(1).tolist() == list(range(1, len(done) + 1))
