"""Tasks on MuJoCo's physics."""

from torchrl_ext.envs.mujoco.env import MuJoCoEnv

__all__ = ["MuJoCoEnv"]
