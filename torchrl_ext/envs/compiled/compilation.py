"""From the real envs to runners that have been compared with them, and again after a change."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, MultiCategorical

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.compiled.analysis import Analysis, Programs, retrying
from torchrl_ext.envs.compiled.boundary import Boundary
from torchrl_ext.envs.compiled.changes import GIVEN, Change
from torchrl_ext.envs.compiled.checks import assumptions, verification
from torchrl_ext.envs.compiled.checks.comparison import HOST, Comparison
from torchrl_ext.envs.compiled.checks.real_env import Arrays, RealEnv
from torchrl_ext.envs.compiled.errors import Disagreement, Refusal, Restart
from torchrl_ext.envs.compiled.graph import cpp
from torchrl_ext.envs.compiled.graph.nodes import DOUBLE
from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS, Column, Key, Program
from torchrl_ext.envs.compiled.graph.tensors import TensorProgram
from torchrl_ext.envs.compiled.runner import Runner, cause
from torchrl_ext.envs.compiled.state.layout import Layout, as_value
from torchrl_ext.envs.compiled.state.rows import Grows, Misfit, Storer
from torchrl_ext.envs.compiled.state.world import Place, World, value_at
from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.errors import SlowPathWarning, UsageError
from torchrl_ext.fusion import CompileError, HostKernel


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

    programs: Programs
    runners: dict[str, Runner]

    def __init__(
        self, adapter: GymnasiumEnv, world: World, values: list[Any], count: int, device: Device
    ) -> None:
        self.adapter, self.world, self._device = adapter, world, device
        self.boundary = Boundary(adapter)
        self._analysis, self._real = Analysis(world, self.boundary), RealEnv(world, adapter)
        self.before, rows = retrying(lambda: self._starting_layout(values))
        self.initial = {key: x[np.arange(count) % len(values)] for key, x in rows.items()}
        self._constants: set[str] = set()  # Settings that cannot vary, such as some sizes.
        self._compile(self.before, self.initial)

    def change(self, change: Change, rows: Arrays, has_begun: bool) -> Arrays:
        """The rows after a change. The envs are compiled again if their programs no longer do.

        What a setting writes gets columns if it can, so that its next value needs no compiling.
        """
        vary = change.setting is not None and change.setting not in self._constants
        layout = self.programs.layout if has_begun else self.before
        with suppress(Grows, Restart):
            program = self._changing(layout, layout, change, Storer(may_grow=False), vary)
            changed = _apply(program, rows, change)
            if not (has_begun and vary and self._has_more_faults(changed, rows)):
                self.initial = self.initial if has_begun else changed
                return changed
        if vary:
            with suppress(Refusal):
                return self._compile_with(change, rows, has_begun, vary=True)
        changed = self._compile_with(change, rows, has_begun, vary=False)
        if change.setting is not None:
            self._constants.add(change.setting)
        return changed

    def _has_more_faults(self, rows: Arrays, earlier: Arrays) -> bool:
        """As when a size or the length of a loop is one that no trial has met."""

        def share(state: Arrays) -> float:
            stepped = self.runners["step"].compute(state | self._actions)
            return float((stepped[FAULT] | self.runners["reset"].compute(state)[FAULT]).mean())

        now = share(rows)
        return now > verification.MAX_LEFT and now > share(earlier) + verification.MAX_LEFT

    def _compile_with(self, change: Change, rows: Arrays, has_begun: bool, vary: bool) -> Arrays:
        old, moves = self.programs.layout, list[Program]()

        def but_for_the_state() -> None:
            with old.keeping():
                change.make()

        # A loaded state joins the states that new envs reach, so the layout stays what it was.
        is_load = has_begun and change.setting is None
        at_start = change._replace(make=but_for_the_state) if is_load else change

        def new_start() -> tuple[Layout, Program]:
            layout = Layout(self.world)
            while True:
                storer = Storer(is_start=True)
                program = self._changing(self.before, layout, at_start, storer, vary)
                if not storer.has_grown:
                    return layout, program

        def move(layout: Layout, storer: Storer) -> None:
            moves[:] = [self._changing(old, layout, change, storer, vary)]

        before, program = retrying(new_start)
        if not has_begun:
            self._compile(before, _apply(program, rows, change))
            return self.initial
        kept = self.before, self.initial, self.programs, self.runners
        self._compile(before, _apply(program, self.initial, change), move)
        try:
            return _apply(moves[0], rows, change)
        except UsageError:
            self.before, self.initial, self.programs, self.runners = kept
            raise

    def _changing(
        self, source: Layout, target: Layout, change: Change, storer: Storer, vary: bool
    ) -> Program:
        varied: set[str] = set()

        def work() -> None:
            self.world.written.clear()
            change.make()
            if vary:
                varied.update(self.world.written)

        inputs = {GIVEN: Column(change.given.shape[1:], DOUBLE)}
        return self._analysis.read(source, target, work, inputs, {}, storer, varied)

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
        # On an accelerator, a step that is left to the real env stops all. So loops get more room.
        analysis.facts.margin = 1 if device == CPU else 2
        programs, trial = verification.tried(
            analysis, lambda: analysis.programs(before, also), bounds, initial
        )
        assumptions.check_views(self.world)
        self._real.watch()
        comparisons = {
            x: Comparison(self._real, programs, x, device.supports_float64) for x in trial.samples
        }
        for name, comparison in comparisons.items():
            verification.check_faults(comparison, self._real, trial, name)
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
        self._actions = trial.actions(len(initial[INTEGERS]))
        self.before, self.initial, self.programs, self.runners = before, initial, programs, runners


def _apply(program: Program, rows: Arrays, change: Change) -> Arrays:
    inputs = rows | {GIVEN: change.given}
    outputs = TensorProgram(program, HOST)({key: torch.from_numpy(x) for key, x in inputs.items()})
    if outputs.pop(FAULT).any():
        raise UsageError(f"The compiled env cannot take this change. {cause(program, inputs)}.")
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
