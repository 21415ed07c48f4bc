"""Steps an Isaac Lab or mjlab env, and begins its next episodes, without building a TensorDict."""

from __future__ import annotations

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.envs.lab import LabEnv
from torchrl_ext.fusion import Key, Shortcut

_METHODS = ("step", "_step", "step_mdp", "step_and_maybe_reset")


def lab_shortcut(
    env: EnvBase, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]
) -> Shortcut | None:
    """`step_and_maybe_reset`, if all that the env does not write is passed on from the inputs."""
    if type(env) is not LabEnv or any(name in vars(env) for name in _METHODS):
        return None
    left = dict(outputs)
    try:
        stepped = {key: left.pop(("stepped", "next", *key)) for key in env.columns(reward=True)}
        starts = {key: left.pop(("following", *key)) for key in env.columns(reward=False)}
        sources = [inputs[key[1:]] for key in left]
    except KeyError:
        return None
    devices = {tensor.device for tensor in (*inputs.values(), *outputs.values())}
    preset = ("_step",) in inputs or any(("next", *key) in inputs for key in stepped)
    if preset or devices != {env.home.torch}:
        return None
    action, targets = env.action_from(inputs), list(left.values())

    def call() -> None:
        env.step_into(action, stepped)
        env.starts_into(starts)
        torch._foreach_copy_(targets, sources)

    return call
