"""From the real envs to runners that have been compared with them, and again after a change."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, MultiCategorical

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.compiled.analysis import Analysis, Programs, retrying
from torchrl_ext.envs.compiled.boundary import Boundary
from torchrl_ext.envs.compiled.checks import verification
from torchrl_ext.envs.compiled.checks.comparison import HOST, Comparison
from torchrl_ext.envs.compiled.checks.real_env import Arrays, RealEnv
from torchrl_ext.envs.compiled.errors import Disagreement, Refusal, Restart
from torchrl_ext.envs.compiled.graph import build, cpp
from torchrl_ext.envs.compiled.graph.nodes import DOUBLE
from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS, Column, Key, Program
from torchrl_ext.envs.compiled.graph.tensors import TensorProgram
from torchrl_ext.envs.compiled.python.values import Number
from torchrl_ext.envs.compiled.runner import Runner
from torchrl_ext.envs.compiled.state.layout import Layout, as_value
from torchrl_ext.envs.compiled.state.rows import Grows, Misfit, Storer
from torchrl_ext.envs.compiled.state.world import Place, World, value_at
from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.errors import SlowPathWarning, UsageError
from torchrl_ext.fusion import CompileError, HostKernel

GIVEN = ("_given",)  # The input of a change: one float for each env.
Change = Callable[[Number], Any]


class Compilation(HostKernel):
    """It is a kernel only so that a traced step does not look inside it.

    Args:
        adapter: Around the env that stands for all.
        world: Of that env.
        values: For each env that has been built, the places in which it differs, with its values.
        count: How many rows there are. They take those envs in turn.

    Attributes:
        initial: The rows of the envs before their first reset.
        runners: For "start", "reset" and "step".
    """

    def __init__(
        self, adapter: GymnasiumEnv, world: World, values: list[Any], count: int, device: Device
    ) -> None:
        self.adapter, self.world, self._device = adapter, world, device
        self.boundary = Boundary(adapter)
        self._analysis, self._real = Analysis(world, self.boundary), RealEnv(world, adapter)
        self.before, rows = retrying(lambda: self._starting_layout(values))
        self.initial = {key: x[np.arange(count) % len(values)] for key, x in rows.items()}
        self._compile(self.before, self.initial)

    def change(self, change: Change, given: np.ndarray, state: Arrays | None, vary: bool) -> Any:
        """Apply a change to all envs, and compile them again if it leads to a new form of state.

        Args:
            change: Makes the change as the env's code would. It gets the env's given number.
            given: One number for each env.
            state: Their rows, if they have begun.
            vary: Whether what it sets is likely to be set again, and so is best no constant.

        Returns:
            The new rows.
        """
        inputs = {GIVEN: given.reshape(-1, 1)}
        with suppress(Grows, Restart):
            layout = self.before if state is None else self.programs.layout
            program = self._changing(layout, layout, change, Storer(may_grow=False), vary)
            rows = _apply(program, (state or self.initial) | inputs)
            self.initial = self.initial if state else rows
            return state and rows
        if vary:
            with suppress(Refusal):  # Such as for a size, which has to be a constant.
                return self._compile_with(change, inputs, state, True)
        return self._compile_with(change, inputs, state, False)

    def _compile_with(self, change: Change, inputs: Arrays, state: Any, vary: bool) -> Any:
        old, last = self.programs.layout, dict[str, Program]()

        def new_start() -> tuple[Layout, Program]:
            layout = Layout(self.world)
            while (storer := Storer(is_start=True)) is not None:
                program = self._changing(self.before, layout, change, storer, vary)
                if not storer.has_grown:
                    break
            return layout, program

        def move(layout: Layout, storer: Storer) -> None:
            last["move"] = self._changing(old, layout, change, storer, vary)

        before, program = retrying(new_start)
        self._compile(before, _apply(program, self.initial | inputs), state and move)
        return state and _apply(last["move"], state | inputs)

    def _changing(
        self, source: Layout, target: Layout, change: Change, storer: Storer, vary: bool
    ) -> Program:
        varied: set[str] = set()

        def work() -> None:
            self.world.written.clear()
            change(Number(build.read(GIVEN, 0, 1, DOUBLE), float))
            varied.update(self.world.written if vary else ())

        return self._analysis.read(
            source, target, work, {GIVEN: Column((1,), DOUBLE)}, {}, storer, varied
        )

    def _starting_layout(self, values: list[list[tuple[Place, Any]]]) -> tuple[Layout, Arrays]:
        places = {place.path: place for row in values for place, _ in row}
        usual = {path: value_at(place.owner, place.key) for path, place in places.items()}
        rows = [usual | {place.path: value for place, value in row} for row in values]
        layout = Layout(self.world)
        for row in rows if places else ():
            with self._analysis.reading():
                memo: dict[int, Any] = {}
                lifted = [(places[path], as_value(x, path, memo)) for path, x in row.items()]
                layout.take_in(lifted, Storer(is_start=True))
        arrays = {
            key: np.zeros((len(rows), *shape), dtype)
            for key, (shape, dtype) in layout.columns.items()
        }
        for i, row in enumerate(rows):
            try:
                layout.capture(arrays[FLOATS][i], arrays[INTEGERS][i], row)
            except Misfit as misfit:
                raise Refusal(
                    f"This env cannot be compiled. In one of the envs, {misfit}."
                ) from None
        return layout, arrays

    def _compile(self, before: Layout, initial: Arrays, also: Any = None) -> None:
        analysis, device = self._analysis, self._device
        bounds = _action_bounds(self.adapter)
        # On an accelerator, a step that is left to the real env stops all envs. So loops get more room.
        analysis.facts.margin = 1 if device == CPU else 2
        programs, trial = verification.tried(
            analysis, lambda: analysis.programs(before, also), bounds, initial
        )
        self._real.watch()
        comparisons = {
            x: Comparison(self._real, programs, x, device.supports_float64) for x in trial.samples
        }
        for name, comparison in comparisons.items():
            verification.check_faults(comparison, trial, name)
        rows = verification.steered(programs, trial)
        runners = {
            name: Runner(name, each, self._real, device) for name, each in comparisons.items()
        }
        if device == CPU:
            _compile_natively(programs, runners)
        for name, inputs in rows.items():
            if len(inputs[INTEGERS]):
                inputs = runners[name].on_host(runners[name].on_device(inputs))
                verification.compare(comparisons[name], inputs, runners[name].compute(inputs))
        try:
            self._real.check_unchanged()
        except Misfit as misfit:
            raise Disagreement(f"This env cannot be compiled. In the real env, {misfit}.") from None
        self.before, self.initial, self.programs, self.runners = before, initial, programs, runners


def _apply(program: Program, inputs: Arrays) -> Arrays:
    outputs = TensorProgram(program, HOST)({key: torch.from_numpy(x) for key, x in inputs.items()})
    if outputs.pop(FAULT).any():
        fault = program.faults[0]
        raise UsageError(f"The env does not take this change. {fault.line}{fault.text}")
    return {key: tensor.numpy() for key, tensor in outputs.items()}


def _action_bounds(adapter: GymnasiumEnv) -> dict[Key, Any]:
    bounds: dict[Key, Any] = {}
    for key, spec in adapter.full_action_spec.items(True, True):
        if isinstance(spec, Bounded):
            bounds[as_key(key)] = spec.low[0].numpy(), spec.high[0].numpy()
        elif spec.dtype.is_floating_point:
            bounds[as_key(key)] = -np.inf, np.inf
        else:
            counts = spec.nvec[0].numpy() if isinstance(spec, MultiCategorical) else spec.n
            bounds[as_key(key)] = 0, counts - 1
    return bounds


def _compile_natively(programs: Programs, runners: dict[str, Runner]) -> None:
    natives = {name: cpp.NativeProgram(getattr(programs, name)) for name in ("reset", "step")}
    try:
        cpp.load(list(natives.values()))
    except CompileError as error:
        message = f"torchrl_ext: the compiled env runs as torch's ops, which is slower: {error}."
        return warnings.warn(message, SlowPathWarning, stacklevel=2)
    for name, native in natives.items():
        runners[name].native = native
