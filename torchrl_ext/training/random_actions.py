"""Random actions that lie in the action space and obey the env's action mask."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Bounded
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.multi_agent.team import TeamPolicy
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.devices import resolve_device
from torchrl_ext.envs.multi_agent.roster import IS_ACTING, Roster, roster_of
from torchrl_ext.envs.unwrapping import innermost, overrides
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.actions import Parts, choices
from torchrl_ext.modules.inputs import choose_inputs, observed_by

WIDEST = 1e6  # A wider range stands for no bounds, and its ends would overflow in most envs.


class RandomActions(TensorDictModuleBase):
    """A policy. It finds the mask as the trainer does, by `model.action_mask`.

    Attributes:
        mask_keys: The observations that make up the action mask.
    """

    def __init__(self, env: EnvBase, model: ModelConfig) -> None:
        super().__init__()
        self._specs = dict(env.full_action_spec.items(True, True))
        self._wide = {key for key, spec in self._specs.items() if _is_wide(spec)}
        discrete = {key: spec for key, spec in self._specs.items() if choices(spec)}
        self._counts = [count for spec in discrete.values() for count in choices(spec)]
        self._discrete = Parts(discrete, chosen=True).to(env.device)
        observed = observed_by(env)
        names = choose_inputs(observed, model, bool(discrete), guess=False).mask
        size = sum(observed[name].spec.shape[1:].numel() for name in names)
        if names and size != sum(self._counts):
            raise UsageError(
                f"The action mask {names[0]!r} has {size} entries, and the actions have "
                f"{sum(self._counts)} options. Give it one for each, or set "
                "model.action_mask=null if it is no mask."
            )
        self.mask_keys = [observed[name].key for name in names]
        self.in_keys, self.out_keys = self.mask_keys, list(self._specs)
        # An env with a `rand_action` of its own knows best which actions are legal.
        has_own = not names and overrides(innermost(env), EnvBase, "rand_action")
        self._envs_own = env.rand_action if has_own else None

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if self._envs_own is not None:
            return self._envs_own(data)
        actions = self._draw_legal(data) if self.mask_keys else {}
        for key, spec in self._specs.items():
            if key in actions:
                data.set(key, actions[key])
            elif key in self._wide:
                normal = torch.randn(spec.shape, dtype=spec.dtype, device=spec.device)
                data.set(key, normal.clamp(spec.low, spec.high))
            else:
                data.set(key, spec.rand())
        return data

    def allows_nothing(self, data: TensorDictBase) -> Tensor:
        """For each env, whether its mask rules out every option of an action."""
        empty = [~mask.any(1) for mask in self._legal_options(data)]
        return torch.stack(empty).any(0) if empty else torch.zeros((), dtype=torch.bool)

    def _legal_options(self, data: TensorDictBase) -> list[Tensor]:
        """For each discrete action, which of its options each env allows."""
        parts = [data.get(key).unsqueeze(-1).flatten(1) != 0 for key in self.mask_keys]
        return list(torch.cat(parts, 1).split(self._counts, 1)) if parts else []

    def _draw_legal(self, data: TensorDictBase) -> dict[Any, Tensor]:
        masks = self._legal_options(data)
        scores = [torch.rand(mask.shape, device=mask.device) + mask for mask in masks]
        return self._discrete(torch.stack([each.argmax(1) for each in scores], 1))


class RandomTeam(TeamPolicy):
    """The same for several agents."""

    def __init__(self, roster: Roster, env: EnvBase, model: ModelConfig) -> None:
        count, device = env.batch_size.numel(), resolve_device(env.device or "cpu")
        groups = roster.groups.items()
        super().__init__(
            roster, {n: RandomActions(x.env(count * x.size, device), model) for n, x in groups}
        )

    def allows_nothing(self, data: TensorDictBase) -> Tensor:
        """For each agent of each env. It is false of one that need not act."""
        found = []
        for each in self.groups.values():
            group, rows = each.group, len(data) * each.group.size
            empty = each.policy.allows_nothing(TensorDict(group.observe(data, each.reads), [rows]))
            found.append((empty & group.flag(data, IS_ACTING) if group.has_flags else empty).cpu())
        return torch.cat([each.flatten() for each in found])


def random_policy(env: EnvBase, model: ModelConfig) -> RandomActions | RandomTeam:
    roster = roster_of(env)
    return RandomActions(env, model) if roster is None else RandomTeam(roster, env, model)


def _is_wide(spec: Any) -> bool:
    is_continuous = isinstance(spec, Bounded) and spec.dtype.is_floating_point
    return is_continuous and bool((spec.high - spec.low > WIDEST).any())
