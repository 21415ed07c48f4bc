"""A collector whose envs can be saved, for a run that has to resume exactly where it stopped."""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.collectors.batch import find_non_finite
from torchrl_ext.collectors.collector import SyncDataCollector
from torchrl_ext.devices import Device
from torchrl_ext.envs.extras import ACTION_MASKS
from torchrl_ext.envs.from_config import drop_action_masks
from torchrl_ext.envs.own_returns import track_own_returns
from torchrl_ext.envs.spec_check import check_specs
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import RunError
from torchrl_ext.fusion import SavedState, is_plain

# The policy is saved apart, specs and programs are constant, and those numbers are Python's.
NOT_STATE = re.compile(r"^policy\.|\._specs\[|\._device_programs\[|^followed_numbers\[")

_WARNED: set[str] = set()  # Each run gives its warnings, and no evaluation repeats one.


class ResumableCollector(SyncDataCollector):
    """The collector of the trainer. It can save a fused env, and raises on NaN instead of warning.

    A traced step rounds differently from a compiled one. So after `restart`, every step that counts
    runs as the compiled graph, and a resumed run is bit-equal to an unbroken one.

    It has the env checked against its specs, and keeps its own rewards beside any scaled ones.

    Args:
        env: The envs.
        policy: The policy. If it has `observed_keys`, other observations may be NaN.
        device: Where the policy runs and batches are stored.
        steps: The steps of each env in a batch.
        fuse: As for `SyncDataCollector`.
        total_frames: Of the whole run, by which "auto" decides whether to compile.
    """

    _owns_state = True  # It traces however short the run, as only a traced env can be saved.

    def __init__(
        self,
        env: EnvBase,
        policy: Any,
        device: Device,
        steps: int,
        fuse: Any,
        total_frames: int = -1,
    ) -> None:
        self._policy_inputs = set(env.observation_spec.keys(True, True))
        self._policy_inputs &= set(getattr(policy, "observed_keys", self._policy_inputs))
        if ACTION_MASKS not in self._policy_inputs:
            drop_action_masks(env)
        problems = track_own_returns(env)
        check_specs(env)
        super().__init__(
            env,
            policy,
            frames_per_batch=steps * env.batch_size.numel(),
            total_frames=total_frames,
            policy_device=device,
            env_device=env.device or device,
            storing_device=device,
            track_traj_ids=False,
            auto_register_policy_transforms=False,
            fuse=fuse,
        )
        for problem in problems:
            if total_frames > 0 or problem not in _WARNED:
                _WARNED.add(problem)
                warnings.warn(f"torchrl_ext: {problem}", stacklevel=2)

    def restart(self, seed: int) -> None:
        """Begin new episodes in every env."""
        if self.plan.path == "fused":
            self._planner.fill_caches(self._carrier)
        self.set_seed(seed)

    def rollout(self) -> TensorDictBase:
        """A batch that the user's code may keep. TorchRL's own would be overwritten by the next."""
        batch = super().rollout()
        assert batch is not None
        return batch if self._has_planner and not self._planner.on_stock else batch.clone()

    def episode_state(self) -> dict[str, Any] | None:
        """Where each env is in its episode, if that lies in tensors.

        An env's `physics_state` names some of them itself. All others are found, and go by path.
        """
        if (fused := self._fused_state()) is None:
            return None
        physics = self._physics_state()
        named = set(map(_memory, physics.values()))

        def is_state(path: str, tensor: Tensor) -> bool:
            if path not in fused.rebound and is_plain(tensor) and _memory(tensor) in named:
                return False
            return not NOT_STATE.search(path)

        carrier = dict(self._carrier.items(True, True))
        vmas = self._planner.vmas
        found = fused.save(is_state) if vmas is None else vmas.save(fused, is_state)
        return {"carrier": carrier, "physics": physics, "found": found}

    def load_episode_state(self, state: dict[str, Any]) -> bool:
        """Go on from what `episode_state` gave. Says whether that was possible."""
        if self._has_planner:
            self._planner.find_state(self._carrier)
        fused, physics = self._fused_state(), self._physics_state()
        shapes = [
            {name: x.shape for name, x in each.items()} for each in (physics, state["physics"])
        ]
        if fused is None or not fused.fits(state["found"]) or shapes[0] != shapes[1]:
            return False
        if (vmas := self._planner.vmas) is None:
            fused.restore(state["found"])
        elif not vmas.restore(fused, state["found"]):
            return False
        for name, tensor in physics.items():
            tensor.copy_(state["physics"][name])
        for key, value in state["carrier"].items():
            self._carrier.set(key, value.to(self._carrier.get(key, value).device))
        return True

    def _physics_state(self) -> dict[str, Tensor]:
        env = innermost(self.env)
        return env.physics_state() if hasattr(type(env), "physics_state") else {}

    def _fused_state(self) -> SavedState | None:
        return self._planner.fused_state() if self.plan.path == "fused" else None

    def _check_finite(self, batch: TensorDictBase) -> None:
        if find_non_finite(batch, 1) is None:
            return
        # NaN in place of a final observation is how TorchRL says that there is none.
        checked, done = batch.copy(), batch.get(("next", "done")).reshape(batch.shape)
        for key in self.env.observation_spec.keys(True, True):
            value: Tensor = checked.get(("next", key))
            if key not in self._policy_inputs:  # Such as an info that is only logged.
                checked.exclude(key, ("next", key), inplace=True)
            elif torch.is_tensor(value) and value.is_floating_point():
                ended = done.reshape(*done.shape, *[1] * (value.ndim - 2))
                checked.set(("next", key), value.masked_fill(ended & value.isnan(), 0))
        if problem := find_non_finite(checked, 1):
            raise RunError(f"The env or the policy gave a value that is not finite: {problem}.")


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
