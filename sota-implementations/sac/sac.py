"""SAC with networks of one's own: layer norm in the critics steadies a high learning rate.

python sac.py [FRAMES]
torchrun --nproc_per_node 2 sac.py
"""

import sys

import torch
from torch import nn

from torchrl_ext import train


def networks(role, shapes, outputs):
    """A critic gets the observation and the action. The actor gives means and log deviations."""

    class Network(nn.Sequential):
        def forward(self, *inputs):
            return super().forward(torch.cat(inputs, -1))

    width = sum(size for (size,) in shapes.values())
    norm = [nn.LayerNorm(64)] if role == "critic" else []
    return Network(
        nn.Linear(width, 64), *norm, nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


if __name__ == "__main__":
    frames = sys.argv[1] if sys.argv[1:] else 20_000
    train("sac/pendulum", {"model.factory": networks, "algo.lr": 2e-3, "total_frames": frames})
