"""Behaviour cloning."""

from torchrl_ext.algorithms.base import AlgorithmBase


class Cloning(AlgorithmBase):
    pass
