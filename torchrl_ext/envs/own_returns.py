"""Keeps an env's own reward beside the scaled one that is learnt from, for the logged returns."""

from __future__ import annotations

import re
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl import envs
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, Transform
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.envs.extras import OWN_REWARD, left_out, out_of_reach, refresh_specs
from torchrl_ext.envs.gym.own_returns import unreachable
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.envs.unwrapping import innermost, leaf_transforms, nested_envs, transforms_of

SCALERS = (
    *(envs.VecNorm, envs.VecNormV2, envs.RewardScaling, envs.ObservationNorm),
    *(envs.RewardClipping, envs.ClipTransform, envs.SignTransform, envs.BinarizeReward),
)
# They make one reward of several, so no single reward beneath them is that of a step.
_MERGERS = (envs.FrameSkipTransform, envs.MultiAction, envs.LineariseRewards)
_PRINTED = re.compile(rf"\b({'|'.join(kind.__name__ for kind in SCALERS)})\([^()]*'reward'")


def track_own_returns(env: EnvBase) -> list[str]:
    """Before the first step: give `OWN_REWARD` and `OWN_DONE` where they differ from a step's.

    Returns a warning for each way in which returns will still not be the env's own.
    """
    if OWN_REWARD in env.observation_spec:
        return []
    base, around = innermost(env), transforms_of(env)
    problems = base.track_own_returns() if isinstance(base, Adapter) else _hidden_in(base)
    scaler = next(filter(_scales, around), None)
    if OWN_REWARD in base.observation_spec:
        scaler, name = None, "a wrapper"
    elif scaler is not None:
        around, name = around[around.index(scaler) :], type(scaler).__name__
    else:
        if isinstance(base, Adapter) and base.extras:
            refresh_specs(env)
        return problems

    merger = next((each for each in around if isinstance(each, _MERGERS)), None)
    if merger is not None and scaler is None:
        base.set_extra(OWN_REWARD, None)
    elif merger is None and scaler is not None:
        chains = (each.transform for each in nested_envs(env)[:-1])
        _Tap(next(chain for chain in chains if scaler in leaf_transforms(chain)), scaler)
    refresh_specs(env)
    if OWN_REWARD not in env.observation_spec:
        hider = "a transform that drops entries" if merger is None else type(merger).__name__
        return [*problems, out_of_reach(name, f"beneath {hider}")]
    shapers = (each for each in around if _writes_reward(each) and not _scales(each))
    return [*problems, *(left_out(type(each).__name__, name) for each in shapers)]


def _writes_reward(transform: Transform) -> bool:
    return ("reward",) in map(as_key, transform.out_keys or ())


def _scales(transform: Transform) -> bool:
    if not isinstance(transform, SCALERS):
        return False
    return ("reward",) in map(as_key, transform.in_keys) and _writes_reward(transform)


def _hidden_in(base: EnvBase) -> list[str]:
    """TorchRL's own wrappers and batches of envs give no way in, but print what they hold."""
    where = f"inside a {type(base).__name__}"
    if isinstance(base, envs.GymWrapper):
        return unreachable(str(base._env), where)
    if not isinstance(base, BatchedEnvBase):
        return []
    printed = (base.meta_data if isinstance(base.meta_data, list) else [base.meta_data])[0].env_str
    scalers = [out_of_reach(name, where) for name in _PRINTED.findall(printed)[:1]]
    return unreachable(printed, where) or scalers


class _Tap:
    """Makes the `transform` of a `TransformedEnv` also give the reward that goes into a scaler.

    It replaces methods, because checkpoints name a transform's state by its place in the chain,
    which one more transform would move.
    """

    def __init__(self, chain: Transform, scaler: Transform) -> None:
        self._chain, self._scaler = chain, scaler
        vars(chain).update(_step=self.step, _reset=self.reset, transform_output_spec=self.spec)

    def step(self, data: TensorDictBase, outcome: TensorDictBase) -> TensorDictBase:
        if outcome.get("reward", None) is None:  # VecNormV2 resets by a step.
            return type(self._chain)._step(self._chain, data, outcome)
        for each in leaf_transforms(self._chain):
            if each is self._scaler:
                own = outcome.get("reward").to(torch.float32, copy=True)
            step = type(each)._step.__get__(each) if each is self._chain else each._step
            outcome = step(data, outcome)
        return outcome.set(OWN_REWARD, own.reshape(*outcome.shape, 1))

    def reset(self, data: TensorDictBase, begun: TensorDictBase) -> TensorDictBase:
        begun = type(self._chain)._reset(self._chain, data, begun)
        return begun.set(OWN_REWARD, torch.zeros_like(begun.get("done"), dtype=torch.float32))

    def spec(self, given: Composite) -> Any:
        spec = type(self._chain).transform_output_spec(self._chain, given)
        observed = spec["full_observation_spec"]
        observed[OWN_REWARD] = Unbounded((*observed.shape, 1), observed.device, torch.float32)
        return spec
