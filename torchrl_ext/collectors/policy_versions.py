"""`track_policy_version` without a new trace for each version."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext import upstream
from torchrl_ext.envs.unwrapping import leaf_transforms, nested_envs
from torchrl_ext.fusion import Step

_PolicyVersion = upstream.find("torchrl.envs.llm.transforms.policy_version:PolicyVersion")


class PolicyVersions:
    """TorchRL's `PolicyVersion` stamps a Python number on each step. Here it stamps a tensor."""

    def __init__(self, env: EnvBase) -> None:
        self._stamps: list[tuple[Any, Tensor]] = []
        for layer in nested_envs(env)[:-1]:
            for each in leaf_transforms(layer.transform):
                if type(each) is _PolicyVersion and each.version_type in (int, "int"):
                    self._stamps.append((each, torch.tensor(each.version, device=layer.device)))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._stamps]

    def refresh(self) -> None:
        for transform, tensor in self._stamps:
            tensor.fill_(transform.version)

    def around(self, step: Step) -> Step:
        def stamped(carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
            for transform, tensor in self._stamps:
                vars(transform)["_step"] = partial(_stamp, tensor)
            try:
                return step(carry)
            finally:
                for transform, _ in self._stamps:
                    del vars(transform)["_step"]

        return stamped if self._stamps else step


def _stamp(number: Tensor, _: object, data: TensorDictBase) -> TensorDictBase:
    return data.set("policy_version", number.expand(data.shape).clone())
