"""Plays random actions on the programs, to learn how long loops run and to gather states."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchrl_ext.envs.compiled.analysis import Programs
from torchrl_ext.envs.compiled.checks.comparison import HOST
from torchrl_ext.envs.compiled.checks.real_env import Arrays
from torchrl_ext.envs.compiled.errors import Reason, Refusal
from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS, Fault, Key, Program
from torchrl_ext.envs.compiled.graph.tensors import TensorProgram
from torchrl_ext.envs.compiled.python.context import FIRST_BOUND, Facts
from torchrl_ext.envs.compiled.python.flow import MAX_SIZES
from torchrl_ext.envs.compiled.samplers.stream import hashed

ENVS = 4, 256  # The fewest and the most. There are as many as give a step this many numbers:
NUMBERS = 1 << 21
WORK = 40_000  # The operations of a trial, which has between these many steps:
STEPS = 12, 64
MAX_STEPS = 1100  # It goes on until episodes have ended, as much happens only then.
KEPT_STEPS, KEPT_SHARE = 128, 8  # It keeps one in so many rows, of at most so many steps.
MAX_BOUND = 1024  # Rounds of a loop whose length varies.


def taken(arrays: Arrays, rows: Any) -> Arrays:
    return {key: array[rows] for key, array in arrays.items()}


def joined(parts: list[Arrays]) -> Arrays:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def counters(seed: int, count: int) -> np.ndarray:
    """Far apart, so that the streams of envs do not meet."""
    start = np.random.SeedSequence(seed).generate_state(1, np.uint64).astype(np.int64)
    return hashed(start + np.arange(count))


class Evaluator:
    """Runs a program on NumPy's arrays, and keeps the value of every node.

    Attributes:
        numbers: How many that makes for each env.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        sizes = [fault.size for fault in program.faults if fault.size is not None]
        flags = [flag for flags in program.branches.values() for flag in flags]
        flags += (limit.when for limit in program.limits)
        self._tensors = TensorProgram(program, HOST, watched=[*sizes, *flags])
        self._places = {node: i for i, node in enumerate(self._tensors.nodes)}
        self._values: list[Any] = []
        self.count = 0
        self.numbers = sum(node.size for node in self._places if not node.is_constant)

    def __len__(self) -> int:
        return len(self._places)

    def __call__(self, inputs: Arrays) -> Arrays:
        self.count = len(inputs[INTEGERS])
        self._values = self._tensors.evaluate({k: torch.from_numpy(x) for k, x in inputs.items()})
        return {k: x.numpy() for k, x in self._tensors.outputs(self._values, self.count).items()}

    def value(self, node: Any) -> np.ndarray:
        """Of the last run, as [envs, size]."""
        return np.broadcast_to(self._values[self._places[node]].numpy(), (self.count, node.size))


@dataclass
class Sample:
    """What a trial has seen of one program.

    Attributes:
        inputs: Rows that had no fault.
        faults: How often each fault was a row's first, by its number.
        examples: Rows that had it.
    """

    inputs: list[Arrays] = field(default_factory=list)
    runs: int = 0
    faults: Counter[int] = field(default_factory=Counter)
    examples: dict[int, Arrays] = field(default_factory=dict)

    def keep(self, rows: Arrays) -> None:
        self.inputs.append(rows)
        if len(self.inputs) > KEPT_STEPS:
            del self.inputs[1::2]


class Trial:
    """One round of random play.

    Args:
        bounds: The lowest and highest value of each part of an action.
        initial: Rows of envs that have just been built.
        max_work: The operations that it may spend on long episodes.

    Attributes:
        envs: How many play at once.
        work: The operations that it has spent.
    """

    def __init__(
        self,
        programs: Programs,
        facts: Facts,
        bounds: dict[Key, Any],
        initial: Arrays,
        max_work: int,
    ) -> None:
        self._programs, self._facts, self.bounds = programs, facts, bounds
        self.rng = np.random.default_rng(0)
        self.evaluators = {x: Evaluator(getattr(programs, x)) for x in ("start", "reset", "step")}
        self.samples = {name: Sample() for name in self.evaluators}
        self._longer: dict[Any, Fault] = {}
        self.has_learnt, self.work = False, 0
        width = sum(shape[0] for shape, _ in programs.layout.columns.values())
        numbers = width + max(each.numbers for each in self.evaluators.values())
        self.envs = int(np.clip(NUMBERS // numbers, *ENVS))
        self._play(taken(initial, np.arange(4 * self.envs) % len(initial[INTEGERS])), max_work)
        for site, fault in self._longer.items():
            facts.bounds[site] = 2 * facts.bounds.get(site, FIRST_BOUND)
            if facts.bounds[site] > MAX_BOUND:
                text = f"{fault.text}. Write it with whole arrays, or draw from the free places."
                raise Refusal.of(Reason(fault.line, text))

    def actions(self, count: int) -> Arrays:
        found = {}
        for key, (low, high) in self.bounds.items():
            shape, dtype = self._programs.step.inputs[key]
            if dtype.kind == "f":
                low = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
                high = np.where(np.isfinite(high), high, np.maximum(low, -1) + 2)
                # Policies often act at the bounds.
                share = np.clip(self.rng.uniform(-0.05, 1.05, (count, *shape)), 0, 1)
                found[key] = (low * (1 - share) + high * share).astype(dtype)
            else:
                found[key] = self.rng.integers(low, high, (count, *shape), endpoint=True)
        return found

    def _play(self, initial: Arrays, max_work: int) -> None:
        initial[INTEGERS][:, 0] = counters(0, len(initial[INTEGERS]))
        state, envs, ended = self._run("start", initial), self.envs, 0
        steps = np.clip(WORK // (len(self.evaluators["step"]) + 1), *STEPS)
        for step in range(MAX_STEPS):
            if not len(state[INTEGERS]) or (self.has_learnt and step > steps // 4):
                return
            if step >= steps and self.work > (max_work if ended < envs else max_work // 10):
                break
            state = taken(state, np.arange(envs) % len(state[INTEGERS]))
            state[INTEGERS][:, 0] = counters(step + 1, envs)
            state = self._run("step", state | self.actions(envs))
            done = state.pop(("done",))[:, 0]
            ended += int(done.sum())
            if done.sum() > envs // 4 or (done.any() and step % 8 == 7):
                state = joined([taken(state, ~done), self._run("reset", taken(state, done))])
            elif done.any():
                self.samples["reset"].keep(taken(state, done))
                state = taken(state, ~done)
        self._run("reset", state)

    def _run(self, name: str, inputs: Arrays) -> Arrays:
        """The states of the rows that have no fault."""
        evaluator, sample = self.evaluators[name], self.samples[name]
        outputs = evaluator(inputs)
        is_sound = ~outputs[FAULT][:, 0]
        # An operation on one env's few numbers takes as long as two thousand numbers do.
        self.work += len(evaluator) + evaluator.count * evaluator.numbers // 2000
        kept = self.rng.permutation(np.flatnonzero(is_sound))[: max(self.envs // KEPT_SHARE, 2)]
        sample.keep(taken(inputs, kept))
        sample.runs += len(is_sound)
        left = ~is_sound
        for i, fault in enumerate(evaluator.program.faults if left.any() else ()):
            if (rows := left & evaluator.value(fault.when)[:, 0]).any():
                left &= ~rows
                sample.faults[i] += int(rows.sum())
                sample.examples.setdefault(i, taken(inputs, rows))
                self._learn(fault, evaluator, rows)
        for limit in evaluator.program.limits:
            if (rows := is_sound & evaluator.value(limit.when)[:, 0]).any():
                self._learn(limit, evaluator, rows)
        keys = FLOATS, INTEGERS, ("done",)
        return {key: outputs[key][is_sound] for key in keys if key in outputs}

    def _learn(self, fault: Fault, evaluator: Evaluator, rows: np.ndarray) -> None:
        if fault.site is None:
            return
        self.has_learnt = True
        if fault.size is None:
            self._longer[fault.site] = fault
            return
        sizes = self._facts.sizes.setdefault(fault.site, set())
        sizes.update(evaluator.value(fault.size)[rows, 0].tolist())
        if len(sizes) > MAX_SIZES:
            text = f"A size here takes over {MAX_SIZES} values. Use a fixed size, and a mask."
            raise Refusal.of(Reason(fault.line, text))
