"""Batched TorchRL envs, by name."""

from torchrl_ext.envs.registry import compile_env, make_env
from torchrl_ext.envs.wrapping import wrap_env

__all__ = ["compile_env", "make_env", "wrap_env"]
