"""A Gymnasium env that writes down which processes step it, and where Ray has put them."""

import json
import os
import time
from pathlib import Path

from gymnasium import Wrapper, register
from gymnasium.envs.classic_control import CartPoleEnv

from support.launch import wait_for

CARDS = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")


class Witness(CartPoleEnv):
    """It takes no step until `company` processes have made one like it."""

    def __init__(self, folder, company=0, broken=False):
        import ray

        super().__init__()
        self.folder, self.company, self.broken = Path(folder), company, broken
        context = ray.get_runtime_context()
        note = {
            "pid": os.getpid(),
            "node": context.get_node_id(),
            "held": context.get_assigned_resources(),
            "cards": [os.environ.get(name) for name in CARDS],
            "rank": os.environ.get("RANK"),
            "port": os.environ.get("MASTER_PORT"),
            "born": time.time(),
        }
        if not (path := self.folder / f"{os.getpid()}.note").exists():
            path.write_text(json.dumps(note))

    def step(self, action):
        if self.broken:
            raise ArithmeticError("the simulator exploded")
        if (self.folder / "slow").exists():
            time.sleep(0.05)
        wait_for(lambda: len(list(self.folder.glob("*.note"))) >= self.company)
        return super().step(action)


class Paced(Wrapper):
    """Gives a run a least duration, so that a request to stop finds it running on any machine."""

    def step(self, action):
        time.sleep(0.0005)
        return super().step(action)


def notes(folder):
    found = (json.loads(path.read_text()) for path in Path(folder).glob("*.note"))
    return sorted(found, key=lambda note: note["born"])


def settings(folder, **more):
    return {
        "env": {"name": "gym:support.witness:Witness-v0", "num_envs": 2},
        "env.kwargs.folder": str(folder),
        **{"rollout_steps": 16, "algo.epochs": 1, "algo.minibatches": 1, "model.hidden": [8]},
        **{"eval": {"episodes": 1, "max_steps": 5}, "fuse": False, "device": "cpu"},
        **more,
    }


register("Witness-v0", Witness, max_episode_steps=50)
