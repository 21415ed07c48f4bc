"""A run with everything that a user can add to it. As a script, it is one rank of that."""

import sys
from pathlib import Path

from support.runs import Toy, settings_for
from torchrl_ext import train

A2C = f"py:{Path(__file__).parents[2] / 'sota-implementations/a2c/a2c.py'}:A2C"


class Graded(Toy):
    """Pays its level, and keeps count of its own steps across resumes."""

    level = 0

    def __init__(self):
        super().__init__(pay=lambda env, action: env.level, info=lambda env: {"total": env.total})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Curriculum:
    """Raises the level at each iteration. The last rank alone stops or fails at the given ones."""

    def __init__(self, stop=None, fail=None):
        self.level, self.stop, self.fail = 0, stop, fail

    def __call__(self, iteration):
        self.level += 1
        iteration.set_env("level", self.level)
        iteration.metrics["paid"] = iteration.batch["next", "reward"].mean()
        if iteration.ranks.rank == iteration.ranks.world_size - 1:
            if self.level == self.stop:
                iteration.stop()
            if self.level == self.fail:
                raise ArithmeticError("too hard")

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def go(more=None, **options):
    settings = {"algo.name": A2C, "env.name": "py:support.extended:Graded", "run_dir": "run"}
    settings |= {"total_frames": 1000, "eval.every_frames": 32, **(more or {})}
    return train("ppo", settings_for("own", settings), callbacks=[Curriculum(**options)])


if __name__ == "__main__":
    go(**{sys.argv[1]: int(sys.argv[2])})
