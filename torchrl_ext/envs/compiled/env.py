"""The batched TorchRL env around an env's programs. All of its state lies in tensors."""

from __future__ import annotations

import pickle
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs import state
from torchrl_ext.envs.adapter import SpacesEnv
from torchrl_ext.envs.compiled.checks.real_env import Arrays
from torchrl_ext.envs.compiled.checks.trial import counters
from torchrl_ext.envs.compiled.compilation import Change, Compilation
from torchrl_ext.envs.compiled.graph.cpp import MASK
from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS, Key
from torchrl_ext.envs.compiled.graph.tensors import Tensors, torch_dtype
from torchrl_ext.envs.compiled.python.dispatch import call
from torchrl_ext.envs.compiled.python.heap import lift
from torchrl_ext.envs.compiled.rules.written import boundary as written
from torchrl_ext.envs.compiled.runner import Runner, masked
from torchrl_ext.envs.compiled.state.layout import as_value
from torchrl_ext.envs.first_lengths import no_time_limit
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import in_fused_step


class CompiledEnv(SpacesEnv):
    """What `compile_env` gives. It has the specs of `make_env`'s adapter."""

    def __init__(self, compilation: Compilation, num_envs: int, device: Device) -> None:
        adapter = compilation.adapter
        super().__init__(num_envs, device, *adapter.spaces, adapter.info_shapes, adapter.leave_out)
        self._compilation, self._on_host = compilation, device == CPU
        for name, extra in adapter.extras.items():
            self.set_extra(name, extra)
        columns = compilation.boundary.actions.items()
        self._actions = {key: (shape, torch_dtype(dtype)) for key, (shape, dtype) in columns}
        self._observed = {
            as_key(key): torch.zeros(spec.shape, dtype=spec.dtype, device=self.device)
            for key, spec in self.full_observation_spec.items(True, True)
        }
        self._last_action = {
            key: torch.zeros(num_envs, *shape, dtype=dtype, device=self.device)
            for key, (shape, dtype) in self._actions.items()
        }
        self._has_begun = self.is_closed = False
        self._adopt(compilation.initial)
        self._set_seed(int(torch.randint(1 << 62, (), device="cpu")))

    def set_on_envs(self, name: str, value: Any) -> None:
        layer = state.layer_with(self._compilation.world.env, name)
        self._change(
            lambda _: call(setattr, lift(layer), name, as_value(value, name, {})), vary=True
        )

    def age_episodes(self, shares: Tensor) -> None:
        env = self._compilation.world.env
        limits = tuple(x for x in state.layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit))
        if not limits:
            raise no_time_limit(env.unwrapped)
        self._change(lambda share: call(written.age, lift(limits), share), shares.double().numpy())

    def save_envs(self) -> list[dict[str, Any]]:
        """The state of each env's wrappers and its own `state_dict`. Nothing, if none has any."""
        compilation, saved = self._compilation, []
        if not state.has_state(compilation.world.env):
            return []
        layout = compilation.programs.layout if self._has_begun else compilation.before
        rows = self._rows()
        for floats, integers in zip(rows[FLOATS], rows[INTEGERS], strict=True):
            layout.restore(floats, integers)
            saved.append(state.save_layers(compilation.world.env))
        return saved

    def load_envs(self, saved: list[dict[str, Any]], frozen: bool) -> None:
        """Envs with equal states are loaded together."""
        env, groups = self._compilation.world.env, dict[bytes, list[int]]()
        for i, each in enumerate(saved):
            groups.setdefault(pickle.dumps(state.restored(each)), []).append(i)
        for rows in groups.values():
            load = partial(_load, *state.loading(env, saved[rows[0]], frozen))
            self._change(load, np.isin(np.arange(len(saved)), rows).astype(float))

    def physics_state(self) -> dict[str, Tensor]:
        """The rows, under names that only an env with the same layout has."""
        layout = self._compilation.programs.layout.fingerprint()
        return {f"floats {layout}": self._floats, f"integers {layout}": self._integers}

    def audit(self) -> None:
        """On the CPU, the steps themselves are audited."""
        if self._on_host or not self._has_begun:
            return
        for runner, more in ((self._stepper, self._last_action), (self._resetter, {})):
            if runner.is_audit_due():
                runner.audit_anew(self._state() | more)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._compilation.world.rewind()
            self._compilation.adapter.close()

    def to(self, device: Any) -> EnvBase:
        if torch.empty(0, device=device).device != self._floats.device:
            raise UsageError(
                f"A compiled env stays on its device. Give compile_env device={device}."
            )
        return self

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._integers[:, 0] = torch.from_numpy(counters(seed, len(self._integers)))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._has_begun:
            raise gymnasium.error.ResetNeeded("Reset the env before its first step.")
        actions = {
            key: tensordict.get(key)
            .detach()
            .to(self.device, dtype)
            .reshape(-1, *shape)
            .contiguous()
            for key, (shape, dtype) in self._actions.items()
        }
        if not self._on_host:
            self._last_action = {key: action.clone() for key, action in actions.items()}
        return self._run(self._stepper, self._step_tensors, self._state() | actions)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if not self._has_begun:
            starter = self._compilation.runners["start"]
            result = self._run(starter, starter.tensors, self._state())
            self._has_begun = True
            return result
        inputs = self._state()
        if mask is not None:
            inputs |= self._observed | {MASK: mask.reshape(-1).to(self.device).contiguous()}
        return self._run(self._resetter, self._reset_tensors, inputs)

    def _run(self, runner: Runner, on_device: Any, inputs: Tensors) -> TensorDictBase:
        if not self._on_host:
            outputs = masked(on_device(inputs), inputs)
        if self._on_host or outputs.pop(FAULT).any():
            results = runner.run(TensorDict(inputs))
            outputs = {as_key(key): tensor for key, tensor in results.items(True, True)}
        self._floats, self._integers = outputs.pop(FLOATS), outputs.pop(INTEGERS)
        self._observed = {key: outputs[key].clone() for key in self._observed}
        if not (self._on_host or in_fused_step()):
            self.audit()
        shown = {key: x for key, x in outputs.items() if key not in self._hidden()}
        return TensorDict(shown, self.batch_size, self.device)

    def _hidden(self) -> list[Key]:
        return [key for key in self._observed if key not in self.full_observation_spec.keys(True)]

    def _state(self) -> Tensors:
        return {FLOATS: self._floats, INTEGERS: self._integers}

    def _rows(self) -> Arrays:
        return {key: x.copy() for key, x in self._stepper.on_host(self._state()).items()}

    def _change(self, change: Change, given: Any = None, vary: bool = False) -> None:
        compilation, rows = self._compilation, self._rows()
        given = np.zeros(len(self._floats)) if given is None else given
        if not self._has_begun:
            compilation.initial = rows
        changed = compilation.change(change, given, rows if self._has_begun else None, vary)
        self._adopt(changed or compilation.initial)

    def _adopt(self, rows: Arrays) -> None:
        runners = self._compilation.runners
        self._stepper, self._resetter = runners["step"], runners["reset"]
        self._step_tensors = None if self._on_host else self._stepper.tensors
        self._reset_tensors = None if self._on_host else self._resetter.tensors
        tensors = self._stepper.on_device({key: x.copy() for key, x in rows.items()})
        self._floats, self._integers = tensors[FLOATS], tensors[INTEGERS]


def _load(attributes: list[Any], loaders: list[Any], is_meant: Any) -> None:
    def value(real: Any) -> Any:
        return as_value(real, "the saved state", {})

    settings = tuple((lift(owner), name, value(x)) for owner, name, x in attributes)
    call(written.load, is_meant, settings, tuple((lift(f), value(x)) for f, x in loaders))
