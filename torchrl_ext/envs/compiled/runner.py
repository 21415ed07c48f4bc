"""Runs one program on all envs, has the real env make the steps that it leaves, and audits it."""

from __future__ import annotations

import random
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.compiled.checks.comparison import Comparison, one_row
from torchrl_ext.envs.compiled.checks.real_env import Arrays, RealEnv
from torchrl_ext.envs.compiled.checks.trial import Evaluator
from torchrl_ext.envs.compiled.graph.cpp import MASK, NativeProgram
from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS, Key, Program
from torchrl_ext.envs.compiled.graph.tensors import TensorProgram, Tensors, torch_dtype
from torchrl_ext.envs.compiled.state.rows import Misfit
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.errors import RunError, SlowPathWarning
from torchrl_ext.fusion import HostKernel, NativeCall, Shortcut, UnguardedCall

AUDIT_SHARE = 0.01  # Of the time, for each of step and reset.
REPAIRS_BEFORE_WARNING, REPAIR_SHARE = 1000, 0.2  # The share is of the time since the first.


class Runner(HostKernel):
    """A function from the state and the action to the next state and the results.

    On the CPU the whole of it is a host kernel. On an accelerator, `tensors` computes the step, and
    the kernel is called only in the rare step in which an env has a fault.

    Attributes:
        native: Its C++ function, if it has one.
        repairs: How many steps of single envs it has left to the real env.
    """

    def __init__(self, name: str, comparison: Comparison, real: RealEnv, device: Device) -> None:
        super().__init__(f"the compiled {name}", self._bind)
        self._comparison, self._real, self._device = comparison, real, device
        self._program = program = comparison.program
        self.tensors = TensorProgram(program, device.torch, device.supports_float64)
        self.native: NativeProgram | None = None
        self.is_rare = device != CPU
        self._rng, self._next_audit = random.Random(0), 0.0
        self.repairs, self._repair_seconds, self._first_repair = 0, 0.0, 0.0
        self.audit_seconds = 0.0

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        inputs = {as_key(key): tensor for key, tensor in data.items(True, True)}
        arrays = self.on_host(inputs)
        if self.is_rare:
            outputs = self.on_host(self.compute_masked(inputs))
            self._repair(arrays, outputs)
        else:
            outputs = self._empty(len(arrays[INTEGERS]))
            self._bind(arrays, outputs)()
        del outputs[FAULT]
        return TensorDict(self.on_device(outputs))

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        outputs = self._empty(len(data.get(INTEGERS)))
        del outputs[FAULT]
        return TensorDict(self.on_device(outputs)).update(data.select(FLOATS, INTEGERS).clone())

    def shortcut(self, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]) -> Shortcut | None:
        if not all(x.is_contiguous() for x in (*inputs.values(), *outputs.values())):
            return None
        given, results = ({key: x.numpy() for key, x in part.items()} for part in (inputs, outputs))
        results[FAULT] = np.zeros((len(given[INTEGERS]), 1), bool)
        if self.native is None:
            return UnguardedCall(self._bind(given, results))
        bound = self.native.bind(given, results)
        call = NativeCall(self._run, bound, given, results)
        call.native = bound.native
        return call

    def compute(self, inputs: Arrays) -> Arrays:
        """What the program gives, before any repair."""
        if self.native is None:
            return self.on_host(self.tensors(self.on_device(inputs)))
        outputs = self._empty(len(inputs[INTEGERS]))
        self.native.bind({key: np.ascontiguousarray(x) for key, x in inputs.items()}, outputs)()
        return outputs

    def compute_masked(self, inputs: Mapping[Key, Tensor]) -> Tensors:
        return masked(self.tensors(inputs), inputs)

    def on_host(self, tensors: Mapping[Key, Tensor]) -> Arrays:
        arrays = {key: x.detach().cpu().contiguous().numpy() for key, x in tensors.items()}
        return arrays | {FLOATS: arrays[FLOATS].astype(np.float64, copy=False)}

    def on_device(self, arrays: Arrays) -> Tensors:
        double, at = self._device.supports_float64, self._device.torch
        return {
            key: torch.from_numpy(x).to(torch_dtype(x.dtype, double)).to(at)
            for key, x in arrays.items()
        }

    def audit_if_due(self, inputs: Mapping[Key, Tensor]) -> None:
        """For an accelerator: run the program on one of these rows, and audit that."""
        if (started := time.perf_counter()) < self._next_audit:
            return
        row = self._rng.randrange(len(inputs[INTEGERS]))
        given = {key: tensor[row : row + 1] for key, tensor in inputs.items()}
        self._audit(self.on_host(given), self.on_host(self.tensors(given)), started)

    def check_globals(self) -> None:
        if (name := self._real.changed_global()) is not None:
            raise RunError(
                f"{name} has changed since the env was compiled, and the compiled env still has "
                "its old value. Make it an attribute of the env, and change that with set_env."
            )

    def _empty(self, count: int) -> Arrays:
        columns = self._program.outputs.items()
        outputs = {key: np.zeros((count, *shape), dtype) for key, (shape, dtype) in columns}
        return outputs | {FAULT: np.zeros((count, 1), bool)}

    def _bind(self, inputs: Arrays, outputs: Arrays) -> Callable[[], None]:
        def in_torch() -> bool:
            for key, tensor in self.compute_masked(self.on_device(inputs)).items():
                outputs[key][:] = tensor.numpy()
            return bool(outputs[FAULT].any())

        compute: Any = in_torch if self.native is None else self.native.bind(inputs, outputs)
        return partial(self._run, compute, inputs, outputs)

    def _run(self, compute: Callable[[], int], inputs: Arrays, outputs: Arrays) -> None:
        if compute():
            self._repair(inputs, outputs)
        if (now := time.perf_counter()) >= self._next_audit:
            rows: Any = (
                np.flatnonzero(inputs[MASK]) if MASK in inputs else range(len(outputs[FAULT]))
            )
            if len(rows):
                row = rows[self._rng.randrange(len(rows))]
                self._audit(one_row(inputs, row), one_row(outputs, row), now)

    def _audit(self, inputs: Arrays, outputs: Arrays, started: float) -> None:
        self.check_globals()
        inputs.pop(MASK, None)
        if not outputs[FAULT].any() and (problem := self._comparison.difference(inputs, outputs)):
            raise RunError(
                f"The compiled env has differed from the real one. {problem} Something that it "
                "reads may have changed since it was compiled. Use make_env, or env.compile=false."
            )
        ended = time.perf_counter()
        self.audit_seconds += ended - started
        self._next_audit = started + (ended - started) / AUDIT_SHARE

    def _repair(self, inputs: Arrays, outputs: Arrays) -> None:
        rows, started = np.flatnonzero(outputs[FAULT]).tolist(), time.perf_counter()
        self._first_repair = self._first_repair or started
        for row in rows:
            given = one_row(inputs, row)
            try:
                self._comparison.run_really(given, one_row(outputs, row))
                if row == rows[-1]:
                    self._real.check_unchanged()
            except Misfit as misfit:
                raise RunError(
                    f"The compiled env cannot go on. {cause(self._program, given)}, so the real "
                    f"env made that step. There, {misfit}. Use make_env, or env.compile=false."
                ) from None
        before, self.repairs = self.repairs, self.repairs + len(rows)
        self._repair_seconds += time.perf_counter() - started
        is_frequent = self._repair_seconds > REPAIR_SHARE * (started - self._first_repair)
        if before < REPAIRS_BEFORE_WARNING <= self.repairs and is_frequent:
            reason = cause(self._program, given)
            message = f"torchrl_ext: many steps are left to the real env. {reason}."
            warnings.warn(message, SlowPathWarning, stacklevel=2)


def cause(program: Program, inputs: Arrays) -> str:
    """The line and the text of the first fault that these rows meet."""
    evaluator = Evaluator(program)
    evaluator(inputs)
    met = (fault for fault in program.faults if evaluator.value(fault.when).any())
    return next((f"{fault.line}{fault.text}" for fault in met), "A value is at a limit")


def masked(outputs: Tensors, inputs: Mapping[Key, Tensor]) -> Tensors:
    """Envs outside the mask, if there is one, keep what the inputs have and have no fault."""
    if (mask := inputs.get(MASK)) is None:
        return outputs
    kept = {
        key: torch.where(mask.view(-1, *[1] * (tensor.ndim - 1)), tensor, inputs[key])
        for key, tensor in outputs.items()
        if key != FAULT
    }
    return kept | {FAULT: outputs[FAULT] & mask.view(-1, 1)}
