"""A log is in the env's own units. What an env scales by statistics has none that would last."""

from __future__ import annotations

from torchrl import envs
from torchrl.envs import EnvBase

from torchrl_ext.envs.extras import OWN_REWARD
from torchrl_ext.envs.own_returns import track_own_returns
from torchrl_ext.envs.scaling import is_scaled
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.envs.state import save_state
from torchrl_ext.envs.unwrapping import transforms_of
from torchrl_ext.errors import UsageError


def refuse_scaled_observations(env: EnvBase) -> None:
    # Before their first observation, these have no statistics to show.
    running = (x for x in transforms_of(env) if isinstance(x, envs.VecNorm | envs.VecNormV2))
    will_scale = any(as_key(key)[-1] != "reward" for each in running for key in each.in_keys)
    if will_scale or is_scaled(save_state(env)["scaling"]):
        raise UsageError(
            "This env scales observations by statistics, as NormalizeObservation does, so logged "
            "ones would be in other units. For algo.demonstrations, leave that out of the env, "
            "and use model.normalize_observations."
        )


def refuse_scaled_rewards(env: EnvBase) -> None:
    track_own_returns(env)
    if OWN_REWARD in env.observation_spec:
        raise UsageError(
            "This env scales or clips its rewards, as NormalizeReward does, so logged ones would "
            "be in other units. For algo.demonstrations, leave that out of the env."
        )
