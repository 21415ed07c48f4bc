"""Batched TorchRL envs, by name."""

from torchrl_ext.envs.registry import make_env

__all__ = ["make_env"]
