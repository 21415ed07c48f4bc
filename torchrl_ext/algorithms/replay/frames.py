"""The frames that a replay buffer keeps: raw observations by name, samples, rewards and flags."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.normalizer import LARGEST, too_large

OUTCOMES = ("reward", "done", "terminated")
LARGEST_UNSCALED = 1e8  # Of an observation that no normaliser clips: its gradients are squared.


def zero_frame(agent: Agent) -> Data:
    frame = {
        prefix + name: value.float() if value.is_floating_point() else value
        for prefix in ("now.", "next.")
        for name, value in agent.observations.raw.items()
    }
    for name in OUTCOMES:
        frame[name] = torch.zeros(1, dtype=torch.float32 if name == "reward" else torch.bool)
    return frame | {"sample": agent.head.mode(torch.zeros(1, agent.head.inputs))[0]}


def frames_of(batch: TensorDictBase, agent: Agent, like: Data) -> Data:
    """The frames of a batch, env after env, in the dtypes of `like`."""
    data = {name: batch.get(("next", name)).reshape(*batch.shape, 1) for name in OUTCOMES}
    data["sample"] = batch.get(agent.keys["sample"])
    now = agent.observations.read(batch)
    for name, after in agent.observations.read_next(batch).items():
        data[f"now.{name}"], data[f"next.{name}"] = now[name], after
    return {name: value.flatten(0, 1).to(like[name].dtype) for name, value in data.items()}


def refuse_huge_values(frames: Data, agent: Agent) -> None:
    """A frame that overflows the loss would stay in the buffer, and end every resumed run."""
    keys = [k for k, v in frames.items() if k != "sample" and v.is_floating_point() and v.numel()]
    peaks = torch.stack([frames[key].abs().max() for key in keys]).tolist()
    for key, peak in zip(keys, peaks, strict=True):
        name = key.partition(".")[2]
        scaled = key == "reward" or name in agent.observations.normalizers
        limit = LARGEST if scaled else LARGEST_UNSCALED
        if peak > limit:
            raise too_large(f"an observation {name!r}" if name else "a reward", limit)
