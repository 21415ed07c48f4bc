"""The batched TorchRL env around an env's programs. All of its state lies in tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import gymnasium
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs import state
from torchrl_ext.envs.adapter import SpacesEnv, checked_seed
from torchrl_ext.envs.compiled import changes
from torchrl_ext.envs.compiled.checks.real_env import Arrays
from torchrl_ext.envs.compiled.checks.trial import counters
from torchrl_ext.envs.compiled.compilation import Compilation
from torchrl_ext.envs.compiled.graph.cpp import MASK
from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS
from torchrl_ext.envs.compiled.graph.tensors import Tensors, torch_dtype
from torchrl_ext.envs.compiled.runner import Runner, masked
from torchrl_ext.envs.conversion import fits
from torchrl_ext.envs.extras import ACTION_MASKS, Extra
from torchrl_ext.envs.spaces import Key, as_key
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import in_fused_step


class CompiledEnv(SpacesEnv):
    """What `compile_env` gives. It has the specs of `make_env`'s adapter."""

    _runners: dict[str, Runner]
    _floats: Tensor
    _integers: Tensor

    def __init__(self, compilation: Compilation, num_envs: int, device: Device) -> None:
        adapter = compilation.adapter
        super().__init__(num_envs, device, *adapter.spaces, adapter.info_shapes, adapter.leave_out)
        self._compilation, self._on_host = compilation, device == CPU
        for name, extra in adapter.extras.items():
            # The adapter's own would lead a traced step to the real env, which audits change.
            self.set_extra(name, Extra(extra.size, extra.dtype))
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
        self._has_begun = False
        self._adopt(compilation.initial)
        self._set_seed(int(torch.randint(1 << 62, (), device="cpu")))

    def set_on_envs(self, name: str, value: Any) -> None:
        self._change(changes.setting(next(self._real_envs()), len(self._floats), name, value))

    def age_episodes(self, shares: Tensor) -> None:
        self._change(changes.aging(self._compilation.world.env, shares.cpu().double().numpy()))

    def save_envs(self) -> list[dict[str, Any]]:
        """The state of each env's wrappers and its own `state_dict`. Nothing, if none has any."""
        if not state.has_state(self._compilation.world.env):
            return []
        return list(map(state.save_layers, self._real_envs()))

    def load_envs(self, saved: list[dict[str, Any]], frozen: bool) -> None:
        """The state is that of envs which have begun, so these begin first.

        It then fits the layout as it is, and so do the saved rows of a run that is resumed.
        """
        if not self._has_begun:
            self._reset()
        for change in changes.loading(self._compilation.world.env, saved, frozen):
            self._change(change)

    def first_simulator(self) -> Any:
        return next(self._real_envs())

    def physics_state(self) -> dict[str, Tensor]:
        """The rows, under names that only an env with the same layout has."""
        layout = self._compilation.programs.layout.fingerprint()
        return {f"floats {layout}": self._floats, f"integers {layout}": self._integers}

    def audit(self) -> None:
        """On the CPU, the steps themselves are audited."""
        self._runners["step"].check_globals()
        if self._on_host or not self._has_begun:
            return
        self._runners["step"].audit_if_due(self._state() | self._last_action)
        self._runners["reset"].audit_if_due(self._state())

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Steps and resets replace these tensors, and write into none."""
        kept = self._floats, self._integers, self._observed, self._last_action
        try:
            yield
        finally:
            self._floats, self._integers, self._observed, self._last_action = kept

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

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "A compiled env cannot be copied or pickled. Call compile_env again, and give another "
            "process a function that calls it."
        )

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            starts = counters(checked_seed(seed), len(self._integers))
            self._integers[:, 0] = torch.from_numpy(starts)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._has_begun:
            raise gymnasium.error.ResetNeeded("Reset the env before its first step.")
        actions = {key: self._column(tensordict, key, *x) for key, x in self._actions.items()}
        if not self._on_host:
            self._last_action = {key: action.clone() for key, action in actions.items()}
        return self._run("step", self._state() | actions)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if not self._has_begun:
            result = self._run("start", self._state())
            self._has_begun = True
            return result
        inputs = self._state()
        if tensordict is not None and "_reset" in tensordict:
            inputs |= self._observed | {MASK: self._column(tensordict, ("_reset",), (), torch.bool)}
        return self._run("reset", inputs)

    def _column(
        self, data: TensorDictBase, key: Key, row: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """The programs read its memory, and take its shape and dtype on trust."""
        given, shape = data[key], (*self.batch_size, *row)
        if not fits(given.shape, shape, 1):
            raise UsageError(
                f"The env was given {'.'.join(key)!r} of shape {tuple(given.shape)}, and it has "
                f"to be {shape}. Give it that shape."
            )
        return given.detach().to(self.device, dtype).reshape(shape).contiguous()

    def _run(self, name: str, inputs: Tensors) -> TensorDictBase:
        outputs = self._on_device(name, inputs)
        if outputs is None:
            results = self._runners[name].run(TensorDict(inputs))
            outputs = {as_key(key): tensor for key, tensor in results.items(True, True)}
        self._floats, self._integers = outputs.pop(FLOATS), outputs.pop(INTEGERS)
        self._observed = {key: outputs[key].clone() for key in self._observed}
        if ACTION_MASKS not in self.extras:
            outputs.pop((ACTION_MASKS,), None)
        return TensorDict(outputs, self.batch_size, self.device)

    def _on_device(self, name: str, inputs: Tensors) -> Tensors | None:
        """None on the CPU, and if some env has a fault. The runner then makes the whole step."""
        if self._on_host:
            return None
        if not in_fused_step():
            self._runners[name].audit_if_due(inputs)
        outputs = masked(self._device_programs[name](inputs), inputs)
        return None if outputs.pop(FAULT).any() else outputs

    def _state(self) -> Tensors:
        return {FLOATS: self._floats, INTEGERS: self._integers}

    def _rows(self) -> Arrays:
        return {key: x.copy() for key, x in self._runners["step"].on_host(self._state()).items()}

    def _real_envs(self) -> Iterator[Any]:
        """The one real env, in the state of each row in turn. Audits leave it in any state."""
        compilation, rows = self._compilation, self._rows()
        layout = compilation.programs.layout if self._has_begun else compilation.before
        for floats, integers in zip(rows[FLOATS], rows[INTEGERS], strict=True):
            layout.restore(floats, integers)
            yield compilation.world.env

    def _change(self, change: changes.Change) -> None:
        self._adopt(self._compilation.change(change, self._rows(), self._has_begun))

    def _adopt(self, rows: Arrays) -> None:
        self._runners = runners = self._compilation.runners
        # A traced step has to find their constants, and it does not look inside a runner.
        self._device_programs = {} if self._on_host else {x: runners[x].tensors for x in runners}
        tensors = runners["step"].on_device({key: x.copy() for key, x in rows.items()})
        self._floats, self._integers = tensors[FLOATS], tensors[INTEGERS]
