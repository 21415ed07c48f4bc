"""Gymnasium tasks that only some kind of policy can solve. Importing this registers them."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """Shows a cue, and after `delay` more steps pays 1 for naming it."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)
    delay = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = int(self.np_random.integers(2)), 0
        return self.observe(), {}

    def observe(self):
        return np.array([(2 * self.cue - 1) * (self.age == 0), self.age == self.delay], np.float32)

    def step(self, action):
        assert self.action_space.contains(action)
        ended, self.age = self.age == self.delay, self.age + 1
        return self.observe(), float(ended and self.names_cue(action)), ended, False, {}

    def names_cue(self, action):
        return action == self.cue


class Recall(Cue):
    delay = 3


class Picture(Cue):
    observation_space = spaces.Box(0, 255, (12, 12, 3), np.uint8)

    def observe(self):
        image = np.zeros((12, 12, 3), np.uint8)
        image[6 * self.cue : 6 * self.cue + 6] = 255
        return image


class Groups(Cue):
    """Dict observations, and two choices that do not count from 0."""

    observation_space = spaces.Dict(
        policy=spaces.Dict(cue=spaces.Discrete(2), noise=spaces.Box(0, 1, (3,))),
        privileged=spaces.Box(0, 1, (1,)),
    )
    action_space = spaces.MultiDiscrete([2, 3], start=[5, -1])

    def observe(self):
        policy = {"cue": self.cue, "noise": self.np_random.random(3, np.float32)}
        return {"policy": policy, "privileged": np.array([self.cue], np.float32)}

    def names_cue(self, action):
        return action.tolist() == [5 + self.cue, 1 - self.cue]


class Mixed(Cue):
    """Every kind of observation. Saved runs are of this task, so it must not change."""

    observation_space = spaces.Dict(
        cue=spaces.Discrete(2),
        image=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        noise=spaces.Box(0, 1, (2,)),
    )
    action_space = spaces.Box(-1, 1, (1,))
    delay = 2

    def observe(self):
        image = self.np_random.integers(256, size=(4, 4, 3), dtype=np.uint8)
        return {"cue": self.cue, "image": image, "noise": self.np_random.random(2, np.float32)}

    def names_cue(self, action):
        return action[0] * (2 * self.cue - 1)


class Deferred(Cue):
    """The first action is judged a step later, and a wrong one is paid a little at once.

    So only a learner that bootstraps from the next state gets the best return, 1.
    """

    observation_space = spaces.Box(-1, 1, (3,))

    def observe(self):
        return np.array([2 * self.cue - 1, self.age, self.score if self.age else 0], np.float32)

    def step(self, action):
        self.age += 1
        if self.age == 1:
            self.score = self.judge(action)
            return self.observe(), 0.3 * (1 - self.score), False, False, {}
        return self.observe(), self.score, True, False, {}

    def judge(self, action):
        return float(action == self.cue)


class DeferredAim(Deferred):
    """The best action is 1 or 3, inside bounds that are not symmetric."""

    action_space = spaces.Box(0, 5, (1,))

    def judge(self, action):
        return 1 - abs(float(action[0]) - 1 - 2 * self.cue) / 2


class Words(Cue):
    observation_space = spaces.Text(5)


class Fatal(Cue):
    def step(self, action):
        os._exit(1)


for task in (Cue, Recall, Picture, Groups, Mixed, Deferred, DeferredAim, Words, Fatal):
    gymnasium.register(f"{task.__name__}-v0", task)
