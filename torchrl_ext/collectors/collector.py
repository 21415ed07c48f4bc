"""`SyncDataCollector`. Uses the private names of TorchRL's `Collector`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partialmethod
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import Composite
from torchrl.envs import DoubleToFloat, EnvBase, TransformedEnv, set_exploration_type

from torchrl_ext import upstream
from torchrl_ext.collectors.batch import (
    BatchBuilder,
    find_non_finite,
    may_have_private_keys,
    plain_tensors,
)
from torchrl_ext.collectors.dispatch import Dispatch
from torchrl_ext.collectors.planner import Planner
from torchrl_ext.collectors.seeding import TransformMemory
from torchrl_ext.collectors.step import TRAJ_IDS, CollectorStep
from torchrl_ext.devices import CPU, Device, resolve_device
from torchrl_ext.errors import SlowPathWarning
from torchrl_ext.fusion import PLAN_LOG, Options, OutputBuffer, Plan, report_plan

_DEVICE_ARGUMENTS = ("device", "env_device", "policy_device", "storing_device")
_for_buffer = upstream.find(
    "torchrl.collectors.utils:_maybe_normalize_replay_buffer_tensordict_device"
)


class SyncDataCollector(Collector, metaclass=Dispatch):
    """TorchRL's `Collector`, with the step traced once and replayed.

    It takes every argument of `Collector` with the same meaning, and gives the same batches.
    The device arguments also take "auto" and whatever else `resolve_device` does.

    Args:
        create_env_fn: An env, or a function that makes one.
        policy: What chooses the actions, as for `Collector`.
        fuse: True takes the fastest correct path at once, and warns if that is "stock". False
            takes "stock". "auto" traces and compiles only where the run is long enough to repay it.
            "exact" is as True, but compiles nothing, and on the CPU is bit-equal to `Collector`.
        **kwargs: The other arguments of `Collector`, such as `frames_per_batch` and `device`.

    Attributes:
        plan: The `Plan` by which it runs at present.

    Examples:
        >>> from torchrl_ext import SyncDataCollector, make_env
        >>> env = make_env("torch:CartPole", num_envs=16)
        >>> collector = SyncDataCollector(env, frames_per_batch=4096, total_frames=8192, fuse=True)
        >>> [tuple(batch.shape) for batch in collector]
        [(16, 256), (16, 256)]
        >>> collector.plan.path
        'fused'
    """

    _carrier: TensorDictBase
    _final_rollout: TensorDictBase
    no_cuda_sync: bool
    _owns_state = False
    _buffer_is_real = True
    # There is no planner in these two cases.
    _incompatibility: str | None = None  # A private name is missing, so TorchRL's own code runs.
    _final_plan: Plan | None = None  # The collector was shut down, and this was its plan.

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        fuse: bool | Literal["auto", "exact"] = "auto",
        **kwargs: Any,
    ) -> None:
        self._options = replace(Options.decode(fuse), owned=self._owns_state)
        chosen = {
            n: resolve_device(kwargs[n]) for n in _DEVICE_ARGUMENTS if kwargs.get(n) is not None
        }
        kwargs.update({name: device.torch for name, device in chosen.items()})
        # Where a kind of accelerator is named twice, the env's becomes the current one.
        order = ("storing_device", "policy_device", "device", "env_device")
        self._devices: list[Device] = [chosen[name] for name in order if name in chosen]
        self._warned_non_finite = False
        self._unseeded: TransformMemory | None = None
        with self._activated():
            super().__init__(create_env_fn, policy, **kwargs)
            if missing := upstream.obstacle(self):
                message = f"torchrl_ext: collecting on the stock path: {missing}."
                warnings.warn(message, SlowPathWarning, stacklevel=3)
                self._incompatibility, self._unseeded = missing, None
                self.no_cuda_sync = True  # See `_stock_rollout`.
                return
            self._planner = self._make_planner()
            for device in self._devices:  # TorchRL fills its buffer with non-blocking copies.
                device.synchronize()
            if self._use_buffers and self._devices:
                self._final_rollout.zero_()
            self._builder = self._make_builder()
            if not self._planner.on_stock and self._use_buffers and not self.return_same_td:
                self._shrink_buffer()
        if self._options.insists:
            _ = self.plan

    @property
    def plan(self) -> Plan:
        """The `path` in use, the `reason` why it is no faster one, and whether it is `compiled`."""
        if self._incompatibility is not None:
            return Plan("stock", self._incompatibility)
        if self._final_plan is not None:
            return self._final_plan
        with self._activated(), torch.no_grad(), set_exploration_type(self.exploration_type):
            return self._planner.plan(self._carrier)

    def iterator(self) -> Iterator[TensorDictBase | None]:
        if not self._has_planner:
            yield from super().iterator()
            return
        while self._frames < self.total_frames:
            self._iter += 1
            batch = self.rollout()
            if batch is None:  # Its steps went straight to the replay buffer.
                yield None
                continue
            reused = self._use_buffers and batch is self._final_rollout
            self._increment_frames(batch.numel())
            with self._weight_update_lock:
                batch = self._postproc(batch)
            stored = self.replay_buffer is not None and not self._ignore_rb
            if self.return_same_td:
                for device in self._devices:  # Another process may read it next.
                    device.synchronize()
            elif not stored and (reused or self.postproc is not None or self._planner.on_stock):
                batch = batch.clone()
            if self.post_collect_hook is not None:
                self.post_collect_hook(batch)
            if stored and not self.return_same_td:
                batch = _for_buffer(batch, self.replay_buffer)
                self.replay_buffer.extend(batch)
                self._record_replay_write(batch.numel())
                batch = None
            yield batch

    @torch.no_grad()
    def rollout(self) -> TensorDictBase | None:
        self._unseeded = None
        with self._activated():
            try:
                stock = not self._has_planner or self._planner.on_stock
                batch = self._stock_rollout() if stock else self._fused_rollout()
            except torch.OutOfMemoryError as error:
                error.add_note("Lower frames_per_batch or the envs, or set storing_device='cpu'.")
                raise
            finally:
                if PLAN_LOG:
                    plan = self._planner.plan(None) if self._has_planner else self.plan
                    report_plan("collector", self, type(self), plan)
        if batch is not None:
            self._check_finite(batch)
        return batch

    def _maybe_make_final_rollout(self, make_rollout: bool) -> None:
        """TorchRL mistakes a new entry of a new group for a group of the same name beside that."""
        spec = self.env.full_action_spec
        new = isinstance(spec.get("action", None), Composite) and "action" not in self._carrier
        if new:
            self._carrier.set("action", spec["action"].zero().empty(recurse=True))
        super()._maybe_make_final_rollout(make_rollout)
        if new:
            self._carrier.del_("action")

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env and torch. Before the first batch, the first observation is drawn again."""
        torch.manual_seed(seed)
        following = super().set_seed(seed, static_seed=static_seed)
        if self._unseeded is not None:
            self._unseeded.restore()
            with self._activated(), torch.no_grad():
                self._carrier.update(self.env.reset())
            self._unseeded.seal()
        return following

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        self._unseeded = None
        with self._activated():
            super().reset(index, **kwargs)

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        planned = getattr(self, "_planner", None) is not None
        super().shutdown(timeout=timeout, close_env=close_env, raise_on_error=raise_on_error)
        if planned:
            self._final_plan = self._planner.plan(None)
            del self._planner, self._builder

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces for itself."""
        return {**vars(self), "_planner": None, "_unseeded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._has_planner:
            self._planner = self._make_planner()

    @classmethod
    def _worker_class(cls, fuse: object) -> type:
        classes = {True: _AlwaysFused, False: _NeverFused, "exact": _Exact}
        by_options = {Options.decode(value): each for value, each in classes.items()}
        return by_options.get(Options.decode(fuse), cls)

    @property
    def _has_planner(self) -> bool:
        return self._incompatibility is None and self._final_plan is None

    def _check_finite(self, batch: TensorDictBase) -> None:
        if self._warned_non_finite:
            return
        if problem := find_non_finite(batch, batch.ndim - 1):
            self._warned_non_finite = True
            message = f"torchrl_ext: in batch {getattr(self, '_iter', '?')}, {problem}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _postproc(self, batch: TensorDictBase) -> TensorDictBase:
        """Most batches need nothing, and TorchRL's search for private keys is slow."""
        idle = self._has_planner and not self.split_trajs and self.postproc is None
        if idle and not may_have_private_keys(batch):
            return batch
        return super()._postproc(batch)

    def _should_use_random_frames(self) -> bool:
        random = super()._should_use_random_frames()
        # TorchRL moves random actions to the policy's device without waiting. They need not go.
        crossing = self.policy_device == CPU.torch and self.env_device not in (None, CPU.torch)
        if crossing and self._has_planner:
            self._policy_output_keys = [] if random else self._planner.step.policy_keys
        return random

    def _activated(self) -> AbstractContextManager[object]:
        if all(device == CPU for device in self._devices):
            return nullcontext()
        stack = ExitStack()
        for device in self._devices:
            stack.enter_context(device.activate())
        return stack

    def _make_carrier(self) -> None:
        self._unseeded = TransformMemory(self.env)
        super()._make_carrier()
        self._unseeded.seal()

    def _make_step(self) -> CollectorStep:
        ids = self._carrier.get(TRAJ_IDS) if self.track_traj_ids else None
        return CollectorStep(
            env=self.env,
            policy=self._wrapped_policy_uncompiled,
            policy_keys=list(self._policy_output_keys),
            policy_device=self.policy_device if self._cast_to_policy_device else None,
            env_device=self.env_device if self._cast_to_env_device else None,
            deviceless=self._carrier_has_no_device,
            dropped=self._compact_next_keys,
            next_id=None if ids is None else ids.new_zeros((), device=self.env_device),
        )

    def _make_planner(self) -> Planner[CollectorStep]:
        steps = self.total_frames / max(1, self.n_env)
        return Planner(self._make_step(), self._options, steps, self._obstacle())

    def _make_builder(self) -> BatchBuilder:
        homes = dict.fromkeys(self._policy_output_keys, self.policy_device)
        template = self._final_rollout if self._use_buffers else None
        return BatchBuilder(template, self.storing_device, homes)

    def _maybe_setup_policy_env_transforms(self, env: EnvBase, policy: Any) -> EnvBase:
        if not all(device.supports_float64 for device in self._devices):
            leaves = (*env.input_spec.values(True, True), *env.output_spec.values(True, True))
            if any(spec is not None and spec.dtype is torch.float64 for spec in leaves):
                env = TransformedEnv(env, DoubleToFloat(), auto_unwrap=False)
        return super()._maybe_setup_policy_env_transforms(env, policy)

    def _obstacle(self) -> str | None:
        if self.interruptor is not None:
            return "an interruptor is asked after every step"
        if self.replay_buffer is not None and not self._ignore_rb and not self.extend_buffer:
            return "extend_buffer=False writes to the replay buffer after every step"
        if self.env._has_dynamic_specs:
            return "the env has dynamic specs"
        return None

    def _shrink_buffer(self) -> None:
        """Keep only the form of TorchRL's buffer, as each batch is built in memory of its own."""

        def shrunk(value: Any) -> Any:
            return value.new_zeros(()).expand(value.shape) if torch.is_tensor(value) else value

        self._final_rollout = self._final_rollout.apply(shrunk, filter_empty=False)
        self._builder = self._make_builder()
        self._buffer_is_real = False

    def _stock_rollout(self) -> TensorDictBase | None:
        if not self._buffer_is_real:
            self._final_rollout, self._buffer_is_real = self._final_rollout.clone(), True
        # TorchRL follows a non-blocking copy by synchronising the current accelerator, which need
        # not be the source. With this switch its copies block instead.
        asked, self.no_cuda_sync = self.no_cuda_sync, True
        try:
            return super().rollout()
        finally:
            self.no_cuda_sync = asked

    def _fused_rollout(self) -> TensorDictBase:
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        if self.reset_at_each_iter:
            self._carrier.update(self.env.reset())
            self._start_new_trajectories()
        if self._planner.step.env is not self.env:
            self._planner = self._make_planner()
        step = self._planner.step
        step.policy, step.random = self._wrapped_policy_uncompiled, self._should_use_random_frames()
        first_id = 0
        if step.next_id is not None:
            first_id = int(self._traj_pool._traj_id)
            step.next_id.fill_(first_id)
        if self._cast_to_env_device and self.env_device is not None and self._devices:
            self._move_carrier(self.env_device)
        # Rows go where the env is or to the host, and reach any other device once a batch.
        row_device = CPU.torch if self.storing_device == CPU.torch else None
        output = OutputBuffer(self.frames_per_batch, row_device)
        built = []
        with set_exploration_type(self.exploration_type), self._weight_update_lock:
            try:
                self._planner.fill(self._carrier, output)
                built.append(self._builder.build(output))
            finally:  # After an exception too, the next batch goes on from where the env is.
                self._carrier = self._planner.carry
                begun = 0 if step.next_id is None else int(step.next_id) - first_id
                if begun:
                    self._claim_ids([*built, self._carrier], first_id, begun)
        self._record_stepped_frames(self.requested_frames_per_batch)
        (batch,) = built
        if self.replay_buffer is not None and not self._ignore_rb:
            batch.names = None  # TorchRL names no dimension of what it stores.
        if self._use_buffers and self.return_same_td:
            batch = self._final_rollout.update_(batch)
        return self._maybe_set_truncated(batch)

    def _move_carrier(self, device: torch.device) -> None:
        def moved(value: Any) -> Any:
            return value.to(device) if torch.is_tensor(value) else value

        tensors = plain_tensors(self._carrier)
        if tensors is None or any(tensor.device != device for tensor in tensors):
            self._carrier = self._carrier.apply(moved, filter_empty=False)

    def _claim_ids(self, numbered: list[TensorDictBase], first_id: int, count: int) -> None:
        """Take the ids that the step gave out from the pool, which other workers may share."""
        shift = int(self._traj_pool.get_traj_and_increment(count)[0]) - first_id
        if shift:
            for data in numbered:
                ids = data.get(TRAJ_IDS)
                data.set(TRAJ_IDS, torch.where(ids >= first_id, ids + shift, ids))


# TorchRL sets attributes on a worker's class, so a partial cannot carry `fuse` there.
class _AlwaysFused(SyncDataCollector):
    __init__ = partialmethod(SyncDataCollector.__init__, fuse=True)


class _NeverFused(SyncDataCollector):
    __init__ = partialmethod(SyncDataCollector.__init__, fuse=False)


class _Exact(SyncDataCollector):
    __init__ = partialmethod(SyncDataCollector.__init__, fuse="exact")
