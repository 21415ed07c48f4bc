"""Traces the step of TorchRL's `VmasEnv`. All that the collector knows of VMAS is here."""

from torchrl_ext.collectors.vmas.boundary import Vmas

__all__ = ["Vmas"]
