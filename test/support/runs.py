"""Small runs on a toy env, and what they leave behind."""

import copy
import itertools
from pathlib import Path

import gymnasium
import torch
from gymnasium import spaces

from torchrl_ext import train
from torchrl_ext.deployment.export import export_policy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.runs.checkpoints import Checkpoints
from torchrl_ext.runs.tables import read_rows

NUMBERS = itertools.count()
TINY = {
    **{"env.num_envs": 2, "rollout_steps": 8, "total_frames": 48, "model.hidden": [8]},
    **{"eval.episodes": 2, "eval.max_steps": 20, "device": "cpu", "fuse": False},
}
ON_POLICY = {"algo.epochs": 2, "algo.minibatches": 2}
OFF_POLICY = {
    **{"algo.random_frames": 16, "algo.batch_size": 8},
    **{"algo.buffer_frames": 500, "algo.updates_per_frame": 0.125},
}


def box(*shape):
    return spaces.Box(-1, 1, shape)


class Toy(gymnasium.Env):
    """Episodes of five steps in any spaces. `see`, `pay` and `info` make what it returns."""

    def __init__(self, obs=None, act=None, see=None, pay=None, info=None):
        self.observation_space = copy.deepcopy(box(3) if obs is None else obs)
        self.action_space = box(1) if act is None else act
        self.see = see or (lambda env: env.observation_space.sample())
        self.pay, self.info = pay or (lambda env, action: 1.0), info or (lambda env: {})
        self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        self.last = self.see(self)
        return self.last, self.info(self)

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.t, self.total = self.t + 1, self.total + 1
        reward = self.pay(self, action)
        self.last = self.see(self)
        return self.last, reward, self.t >= 5, False, self.info(self)


def toy(**arguments):
    return lambda: Toy(**arguments)


def settings_for(algo="ppo", more=None):
    own = {"ppo": ON_POLICY, "distill": ON_POLICY, "own": {}}.get(algo, OFF_POLICY)
    return {**TINY, **own, **(more or {})}


def run(env, more=None, algo="ppo", **options):
    """Trains in a new folder of the working directory, unless `more` names one."""
    named = {"env.name": env, "run_dir": f"run{next(NUMBERS)}", **(more or {})}
    return train(algo, settings_for(algo, named), **options)


def until_return(mark, every_frames):
    """Settings that end a run at the first evaluation that reaches the mark.

    Learning may fall back for a while, so where a run stands at its very end is partly luck.
    """
    return {"eval.stop_return": mark, "eval.every_frames": every_frames}


def rows(folder, name="metrics.csv"):
    return read_rows(Path(folder["run_dir"] if isinstance(folder, dict) else folder, name))


def frames(folder="run", name="metrics.csv"):
    return [int(row["frames"]) for row in rows(folder, name)]


def weights(summary):
    return TrainedRun(Path(summary["run_dir"])).state["policies"]["main"]["weights"]


def learnt(folder):
    """The agent's weights and the algorithm's state."""
    return weights({"run_dir": folder}), TrainedRun(Path(folder)).state["algorithm"]


def exported(summary):
    trained = TrainedRun(Path(summary["run_dir"]), trust=True)
    return torch.export.load(export_policy(trained, False)[0]).module()


def joined(chunks):
    chunks = list(chunks)
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in (chunks or [()])[0]}


def held(replay):
    """The frames of a buffer, the oldest first."""
    return joined(replay.chunks())


def saved_buffers(folder):
    """Those of each rank, in a run's newest checkpoint."""
    checkpoint = Checkpoints(Path(folder)).newest()
    chunks = list(checkpoint.chunks)
    ranks = range(len(checkpoint.state["ranks"]))
    return [joined(chunk["frames"] for chunk in chunks if chunk["rank"] == rank) for rank in ranks]


def files_in(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in found}
