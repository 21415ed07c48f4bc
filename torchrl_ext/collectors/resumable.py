"""A collector whose envs can be saved, for a run that has to resume exactly where it stopped."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.collectors.batch import find_non_finite
from torchrl_ext.collectors.collector import SyncDataCollector
from torchrl_ext.devices import Device
from torchrl_ext.errors import RunError
from torchrl_ext.fusion import SavedState

# Weights are saved apart, specs are constant, and those numbers are copies of Python's.
NOT_STATE = r"^policy\.(agent|teacher)\.|\._specs\[|^followed_numbers\["


class ResumableCollector(SyncDataCollector):
    """The collector of the trainer. It can save a fused env, and raises on NaN instead of warning.

    A traced step rounds differently from a compiled one. So after `restart`, every step that counts
    runs as the compiled graph, and a resumed run is bit-equal to an unbroken one.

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
        self._policy_inputs = set(
            getattr(policy, "observed_keys", env.observation_spec.keys(True, True))
        )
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

    def restart(self, seed: int) -> None:
        """Begin new episodes in every env."""
        if self.plan.path == "fused":
            self._planner.fill_caches(self._carrier)
        self.set_seed(seed)

    def save(self) -> dict[str, Any] | None:
        """The state of the envs, if it lies in tensors."""
        if (fused := self._fused_state()) is None:
            return None
        carrier = {"/".join(_parts(key)): value for key, value in self._carrier.items(True, True)}
        return {"carrier": carrier, **fused.save(skip=NOT_STATE)}

    def restore(self, state: dict[str, Any] | None) -> bool:
        """Go on from what `save` gave. Says whether that was possible."""
        fused = self._fused_state()
        if state is None or fused is None or not fused.fits(state):
            return False
        fused.restore(state)
        for name, value in state["carrier"].items():
            key = tuple(name.split("/"))
            self._carrier.set(key, value.to(self._carrier.get(key, value).device))
        return True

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


def _parts(key: str | tuple[str, ...]) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key
