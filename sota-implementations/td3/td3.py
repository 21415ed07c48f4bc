"""TD3 on an env that one makes oneself: Gymnasium's pendulum, under weaker gravity.

python td3.py [FRAMES]
torchrun --nproc_per_node 2 td3.py
"""

import sys

import gymnasium

from torchrl_ext import train


def pendulums(num_envs, device, gravity):
    """Whatever `wrap_env` takes will do."""
    return gymnasium.make_vec("Pendulum-v1", num_envs, g=gravity)


if __name__ == "__main__":
    env = {"name": f"py:{__file__}:pendulums", "kwargs": {"gravity": 8.0}}
    frames = sys.argv[1] if sys.argv[1:] else 20_000
    train("td3/pendulum", {"env": env, "algo.exploration_noise": 0.2, "total_frames": frames})
