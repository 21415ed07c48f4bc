"""SBX, which is Stable-Baselines3 with its updates in JAX."""

from sbx import SAC

from peers import sb3


def sac(task, width, device):
    return sb3.learn(task, width, device, SAC)
