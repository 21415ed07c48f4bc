"""Compares rows that a program has given with what the real env gives."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.envs.compiled.analysis import Programs
from torchrl_ext.envs.compiled.checks.real_env import Arrays, RealEnv
from torchrl_ext.envs.compiled.graph.nodes import FLOAT, INEXACT, Node
from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS, Key, Program
from torchrl_ext.envs.compiled.graph.tensors import TensorProgram
from torchrl_ext.envs.compiled.state.placeholders import Unknown
from torchrl_ext.envs.compiled.state.rows import Misfit

HOST = torch.device("cpu")
DOUBLE_TOLERANCE, FLOAT_TOLERANCE = 1e-11, 1e-6  # Relative.
JITTERED_RUNS, JITTER_ULPS = 128, 4
ROUNDING = (*INEXACT, "reduce", "accumulate", "add", "subtract", "multiply", "divide", "sqrt")


def one_row(arrays: Arrays, row: int) -> Arrays:
    return {key: array[row : row + 1] for key, array in arrays.items()}


class Comparison:
    """Of one program.

    A value beyond the tolerance may still be rounding, as after a cancellation or at a threshold.
    It is excused if moving each result in the graph by a few ulp moves it as far.

    Args:
        double: Whether the program runs in float64 where the env does.
    """

    def __init__(self, real: RealEnv, programs: Programs, name: str, double: bool) -> None:
        self._real, self._name, self._double = real, name, double
        self.program: Program = getattr(programs, name)
        self._source = programs.before if name == "start" else programs.layout
        self._layout = programs.layout
        is_rough = not double or any(
            node.dtype == FLOAT and node.op in (*INEXACT, "reduce") for node in self.program.nodes()
        )
        self._tolerance = FLOAT_TOLERANCE if is_rough else DOUBLE_TOLERANCE
        self._on_host: dict[bool, TensorProgram] = {}

    def run_really(self, inputs: Arrays, outputs: Arrays) -> None:
        """For one row that has a fault: the real env's results, or its error.

        Raises:
            Misfit: It needs a value that is not kept, or leaves one that cannot be.
        """
        run = partial(self._real.run, self._source, self._layout, inputs, outputs)
        unknowns: list[Unknown] = []
        try:
            run(unknowns)
            if not any(each.was_needed for each in unknowns):
                return
        except Exception:
            if not unknowns:
                raise
        run()  # An error that has nothing to do with them comes again.
        needed = next((each for each in unknowns if each.was_needed), unknowns[0])
        raise Misfit(f"it reads {needed.path}, which is not kept")

    def difference(self, inputs: Arrays, outputs: Arrays) -> str | None:
        """For one row that has no fault: what differs, if anything does."""
        expected = {key: array.copy() for key, array in outputs.items() if key != FAULT}
        try:
            self._real.run(self._source, self._layout, inputs, expected)
        except Exception as error:
            if self._jittered(inputs)[FAULT].any():
                return None
            what = error if isinstance(error, Misfit) else f"it raises {error!r}"
            return f"In a {self._verb} of the real env, {what}."
        wrong = {key: ~self._are_close(key, outputs[key], x) for key, x in expected.items()}
        if not any(flags.any() for flags in wrong.values()):
            return None
        runs = self._jittered(inputs)
        if runs[FAULT].any():
            return None
        for key, flags in wrong.items():
            flags &= ~(_within(expected[key], runs[key]) & _within(outputs[key], runs[key]))
            for column in np.flatnonzero(flags)[:1]:
                ours, theirs = outputs[key].flat[column], expected[key].flat[column]
                is_state = key in (FLOATS, INTEGERS)
                what = self._layout.name_of(key, int(column)) if is_state else ".".join(key)
                return f"After a {self._verb}, {what} is {ours}, and in the real env {theirs}."
        return None

    @property
    def _verb(self) -> str:
        return "step" if self._name == "step" else "reset"

    def _are_close(self, key: Key, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        if ours.dtype.kind != "f":
            return ours == theirs
        tolerance = self._tolerance if key == FLOATS else FLOAT_TOLERANCE
        with np.errstate(invalid="ignore"):
            is_near = np.abs(ours - theirs) <= tolerance * np.minimum(np.abs(ours), np.abs(theirs))
        return is_near | (ours == theirs) | ((ours != ours) & (theirs != theirs))

    def _jittered(self, inputs: Arrays) -> Arrays:
        """Many runs of one row. The first is not moved, and the last is in full precision."""
        generator = torch.Generator().manual_seed(0)

        def disturb(node: Node, values: Tensor) -> Tensor:
            is_rounded = node.op in ROUNDING or (
                not self._double and node.op in ("constant", "cast")
            )
            if node.dtype.kind != "f" or not is_rounded or node.size > 1 << 14:
                return values
            shape = JITTERED_RUNS, node.size
            ulps = torch.randint(
                -JITTER_ULPS, JITTER_ULPS + 1, shape, generator=generator, device=HOST
            )
            ulps[0] = 0
            return values * (1 + ulps.to(values.dtype) * torch.finfo(values.dtype).eps)

        given = {key: torch.from_numpy(x.repeat(JITTERED_RUNS, 0)) for key, x in inputs.items()}
        rough, exact = self._evaluator(self._double), self._evaluator(True)
        runs = rough.outputs(rough.evaluate(given, disturb), JITTERED_RUNS)
        last = exact({key: tensor[:1] for key, tensor in given.items()})
        return {key: np.concatenate([runs[key].numpy(), last[key].numpy()]) for key in runs}

    def _evaluator(self, double: bool) -> TensorProgram:
        if double not in self._on_host:
            self._on_host[double] = TensorProgram(self.program, HOST, double)
        return self._on_host[double]


def _within(values: np.ndarray, runs: np.ndarray) -> np.ndarray:
    is_met = (runs == values).any(0) | ((runs != runs).any(0) & (values != values))
    if runs.dtype.kind != "f":
        return is_met
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(runs), np.fmax.reduce(runs)
        margin = 2 * (high - low) + FLOAT_TOLERANCE * np.abs(high) * (runs.dtype == FLOAT)
        return is_met | ((values >= low - margin) & (values <= high + margin))
