"""Tasks on Newton's physics."""

from torchrl_ext.envs.newton.env import NewtonEnv

__all__ = ["NewtonEnv"]
