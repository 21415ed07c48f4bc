"""The code that the runs in test/runs/format_* name, and what is recorded of each.

Its envs and algorithms use only public names, so that an earlier release can train on them.
"""

import csv
import io
import zipfile
from pathlib import Path

import gymnasium
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_leaves, tree_map

import torchrl_ext
from torchrl_ext.cli import main


class Noise(gymnasium.Env):
    """Format 1 took its picture for flat numbers, and did not show "step_count" to a policy."""

    def __init__(self, mixed=False):
        box = spaces.Box(-1, 1, (2,))
        seen = {"a": box, "b": box, "picture": spaces.Box(0, 1, (4, 4, 3)), "step_count": box}
        self.observation_space, self.action_space = spaces.Dict(seen), spaces.Box(-1, 3, (1,))
        if mixed:
            self.observation_space = spaces.Dict(a=box, b=box, action_mask=spaces.MultiBinary(3))
            self.action_space = spaces.Dict(push=self.action_space, pick=spaces.Discrete(3))
        self.level = 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age += 1
        reward = self.level + float(spaces.flatten(self.action_space, action)[-1])
        return self.observation_space.sample(), reward, self.age >= 5, False, {}


gymnasium.register("Noise-v0", Noise)


class Reinforce(getattr(torchrl_ext, "Algorithm", object)):
    def setup(self):
        self.optimizer, self.count = torch.optim.Adam(self.agent.parameters(), 1e-2), 0

    def update(self, batch):
        loss = -(self.predict(batch).log_prob * batch["next", "reward"].squeeze(-1)).mean()
        self.step(self.optimizer, loss)
        self.count += 1
        return {"value_loss": loss, "count": self.count}


def exported_actions(folder):
    """What its export gives for fixed inputs."""
    assert main(["export", folder, "--trust"]) == 0
    program = torch.export.load(Path(folder, "policy.pt2"))

    def fixed(like):
        return (torch.arange(like.numel()) * 7 // 3 % 2).view(like.shape).to(like.dtype)

    inputs = tree_map(fixed, program.example_inputs[0])
    if isinstance(inputs[0], dict) and "b" in inputs[0]:
        inputs[0]["b"] = inputs[0]["b"] - 0.5
    return [x for leaf in tree_leaves(program.module()(*inputs)) for x in leaf.flatten().tolist()]


def resumed(folder, frames):
    """Go on to so many frames: each iteration's loss, and a sum of each replayed observation."""
    more = {"run_dir": folder, "total_frames": frames}
    torchrl_ext.train(f"{folder}/config.yaml", more, trust=True)
    rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    with zipfile.ZipFile(Path(folder, f"checkpoints/{frames:012d}.pt")) as archive:
        names = [name for name in archive.namelist() if name.startswith("archive/replay/")]
        chunks = [torch.load(io.BytesIO(archive.read(name)))["frames"] for name in names]
    sums = [x for each in chunks for x in each["now.observation"].sum(1).tolist()]
    return [float(row["value_loss"] or 0) for row in rows], sums
