"""Action distributions, chosen by the env's action spec.

A *sample* is what the distribution draws. An *action* is that sample as the env takes it.
"""

from __future__ import annotations

from torchrl.envs import EnvBase

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.actions import action_specs, choices, is_numeric
from torchrl_ext.modules.heads.base import Head
from torchrl_ext.modules.heads.continuous import GaussianHead
from torchrl_ext.modules.heads.discrete import CategoricalHead
from torchrl_ext.modules.heads.mixed import MixedHead
from torchrl_ext.modules.heads.state_dependent import StateDependentHead


def make_head(env: EnvBase, config: ModelConfig) -> Head:
    """The distribution with which PPO explores this env's actions."""
    specs = action_specs(env)
    chosen = {key: spec for key, spec in specs.items() if choices(spec)}
    numeric = {key: spec for key, spec in specs.items() if key not in chosen}
    if odd := [spec for spec in numeric.values() if not is_numeric(spec)]:
        raise UsageError(
            f"Training does not support {type(odd[0]).__name__} actions of {odd[0].dtype}. Use a "
            "Bounded or Unbounded spec, or Categorical, MultiCategorical or OneHot."
        )
    if not numeric:
        if config.state_dependent_std or config.action_range or config.action_scale != 1:
            raise UsageError(
                "model.state_dependent_std, model.action_range and model.action_scale are for "
                "continuous actions, and this env has none. Leave them out."
            )
        return CategoricalHead(chosen)
    continuous = (StateDependentHead if config.state_dependent_std else GaussianHead)(
        numeric, config
    )
    return MixedHead(continuous, CategoricalHead(chosen)) if chosen else continuous
