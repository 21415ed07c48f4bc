"""An Atari-sized workload: four stacked frames of 84x84. Importing this registers `Catch-v0`."""

import gymnasium
import numpy as np
from gymnasium import spaces

FRAMES = 4
SIDE = 84  # Of a frame, in pixels.
CELL = 4  # The side of the ball and of the paddle.
ACTIONS = 3
ENVS, STEPS = 8, 128  # As in `ppo/atari`.


class Catch(gymnasium.Env):
    """A paddle has to catch a falling ball. It costs little, so that the CNN decides the speed."""

    observation_space = spaces.Box(0, 255, (FRAMES, SIDE, SIDE), np.uint8)
    action_space = spaces.Discrete(ACTIONS)
    last = SIDE // CELL - 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height = 0
        self.ball, self.paddle = self.np_random.integers(self.last + 1, size=2)
        self.frames = np.stack([self.draw()] * FRAMES)
        return self.frames, {}

    def step(self, action):
        self.height += 1
        self.paddle = min(max(self.paddle + int(action) - 1, 0), self.last)
        self.frames = np.concatenate([self.frames[1:], self.draw()[None]])
        landed = self.height == self.last
        return self.frames, float(landed and self.paddle == self.ball), landed, False, {}

    def draw(self):
        frame = np.full((SIDE, SIDE), 60, np.uint8)
        for row, column in ((self.height, self.ball), (self.last, self.paddle)):
            frame[row * CELL : (row + 1) * CELL, column * CELL : (column + 1) * CELL] = 255
        return frame


gymnasium.register("Catch-v0", Catch)
