"""Searches for states and actions that take each branch, however rare it is in play."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.checks.real_env import Arrays
from torchrl_ext.envs.compiled.checks.trial import Evaluator, Trial, counters, joined, taken
from torchrl_ext.envs.compiled.graph.nodes import COMPARISONS, Node, in_order
from torchrl_ext.envs.compiled.graph.program import FAULT, FLOATS, INTEGERS, Key
from torchrl_ext.envs.compiled.rules.casts import limits
from torchrl_ext.envs.compiled.state.layout import Layout

PARENTS = 4  # The rows of a generation that go on, for each branch.
WORK = 30_000  # The operations of a search, which has between these many generations:
GENERATIONS = 4, 24
EXAMPLES = 3  # Of each branch.
MAX_MOVED = 1 << 20  # No integer is moved beyond this.


class Steering:
    """Breeds rows towards the branches that none has taken, by how nearly their tests hold.

    Attributes:
        examples: Rows without a fault that take each branch that has been reached.
        missed: The keys of the other branches.
    """

    def __init__(self, trial: Trial, name: str, layout: Layout) -> None:
        self._trial, self._rng, self._name = trial, trial.rng, name
        self._evaluator: Evaluator = trial.evaluators[name]
        program = self._evaluator.program
        self._size = 4 * trial.envs  # Of a generation.
        self.missed = list(program.branches)
        self.examples: list[Arrays] = []
        self._genes = [
            (span.key, span.start, span.size, span.dtype)
            for span in layout.spans.values()
            if span.dtype is not None and span.size
        ]
        tests = (x for x in program.nodes() if x.op in COMPARISONS)
        limits_met = [x.detail[0] for test in tests for x in test.args if x.is_constant and x.size]
        self._constants = np.array(
            [0, *(x for x in limits_met if abs(float(x)) < MAX_MOVED)], float
        )
        pool = joined(trial.samples[name].inputs)
        if count := len(pool[INTEGERS]):
            self._search(taken(pool, self._rng.integers(count, size=self._size)))

    def _search(self, rows: Arrays) -> None:
        evaluator = self._evaluator
        for generation in range(np.clip(WORK // (len(evaluator) + 1), *GENERATIONS)):
            outputs = evaluator(rows)
            is_sound, distances, parents = ~outputs[FAULT][:, 0], self._distances(), []
            for key in list(self.missed):
                flags = evaluator.program.branches[key]
                distance = np.min([distances[flag][1] for flag in flags], 0)
                is_in = np.any([evaluator.value(flag)[:, 0] for flag in flags], 0)
                if (hits := np.flatnonzero(is_in & is_sound)).size:
                    self.examples.append(taken(rows, hits[:EXAMPLES]))
                    self.missed.remove(key)
                else:
                    parents += list(np.argsort(distance + is_in, kind="stable")[:PARENTS])
            if not self.missed:
                return
            chosen = self._rng.choice(parents, self._size)
            chosen[-self._size // 4 :] = self._rng.integers(self._size, size=self._size // 4)
            rows = taken(rows, chosen)
            if self._name != "start":  # Some go on from where they have got to.
                moves_on = is_sound[chosen] & (self._rng.random(self._size) < 0.2)
                for part in (FLOATS, INTEGERS):
                    rows[part][moves_on] = outputs[part][chosen[moves_on]]
            self._mutate(rows, generation)

    def _distances(self) -> dict[Node, tuple[Any, Any]]:
        """For each flag: how far each row is from making it false, and from making it true."""
        evaluator, found = self._evaluator, dict[Node, tuple[Any, Any]]()
        flags = [x for key in self.missed for x in evaluator.program.branches[key]]
        for node in in_order(flags):
            if node.dtype.kind != "b":
                continue
            parts = [found.get(arg) for arg in node.args]
            if node.op == "logical_not":
                found[node] = found[node.args[0]][::-1]
            elif node.op in ("logical_and", "logical_or"):
                found[node] = _combined(node.op == "logical_and", *parts)
            elif node.op == "select":
                test, then, otherwise = (found[arg] for arg in node.args)
                arms = _combined(True, test, then), _combined(True, test[::-1], otherwise)
                found[node] = _combined(False, *arms)
            else:
                found[node] = self._of_test(node, found)
        return {
            node: (a.reshape(len(a), -1)[:, 0], b.reshape(len(b), -1)[:, 0])
            for node, (a, b) in found.items()
            if node.size == 1
        }

    def _of_test(self, node: Node, found: dict[Node, Any]) -> tuple[Any, Any]:
        holds, gap = self._evaluator.value(node), np.float32(1)
        if node.op == "reduce" and node.size == 1 and node.args[0] in found:
            to_false, to_true = found[node.args[0]]
            if node.detail[0] == "logical_and":
                return to_false.min(1, keepdims=True), to_true.sum(1, keepdims=True)
            return to_false.sum(1, keepdims=True), to_true.min(1, keepdims=True)
        if node.op in COMPARISONS:
            a, b = (self._evaluator.value(arg).astype(float) for arg in node.args)
            with np.errstate(all="ignore"):
                gap = np.fmin(0.01 + np.log1p(np.abs(a - b)) / 8, 4)
        return np.where(holds, gap, 0), np.where(holds, 0, gap)

    def _mutate(self, rows: Arrays, generation: int) -> None:
        rng = self._rng
        redraws = rng.random(self._size) < 0.3
        rows[INTEGERS][redraws, 0] = counters(1000 + generation, int(redraws.sum()))
        actions = self._trial.actions(self._size) if self._name == "step" else {}
        for key, values in actions.items():
            is_new = rng.random(values.shape) < rng.choice([0, 0.3, 1], self._size).reshape(
                -1, *[1] * (values.ndim - 1)
            )
            rows[key] = np.where(is_new, values, rows[key])
            if values.dtype.kind == "f":
                noise = rng.normal(size=values.shape) * 10 ** rng.uniform(-6, 0, values.shape)
                rows[key] = np.clip(rows[key] + noise, *self._trial.bounds[key]).astype(
                    values.dtype
                )
        if self._name == "start" or not self._genes:
            return
        genes = rng.integers(len(self._genes), size=(2, self._size))
        genes[1, rng.random(self._size) < 0.6] = -1
        for gene in np.unique(genes[genes >= 0]):
            self._move(rows, np.flatnonzero((genes == gene).any(0)), *self._genes[gene])

    def _move(self, rows: Arrays, which: Any, key: Key, start: int, size: int, dtype: Any) -> None:
        rng, count = self._rng, len(which)
        old = rows[key][which, start : start + size].astype(float)
        scale = 10 ** rng.uniform(-3, 1, (count, 1)) * (1 + np.abs(old))
        near = rng.choice(self._constants, (count, 1)) + rng.choice(
            [0, 0, -1, 1, 0.01, -0.01], (count, 1)
        )
        others = rows[key][which][:, rng.integers(rows[key].shape[1], size=size)]
        options = [
            old + scale * rng.normal(size=old.shape),
            old + rng.choice([-1, 1], old.shape),
            near + 0 * old,
            others,
        ]
        with np.errstate(all="ignore"):
            new = np.choose(rng.integers(len(options), size=(count, 1)), options)
        is_moved = rng.random(old.shape) < rng.choice([1 / size, 0.5, 1], (count, 1))
        new = np.nan_to_num(new).clip(-MAX_MOVED, MAX_MOVED)
        if dtype.kind != "f":
            new = np.rint(new).clip(*((0, 1) if dtype.kind == "b" else limits(dtype)))
        kept = rows[key][which, start : start + size]
        rows[key][which, start : start + size] = np.where(
            is_moved, new.astype(dtype).astype(kept.dtype), kept
        )


def _combined(needs_both: bool, a: Any, b: Any) -> tuple[Any, Any]:
    if needs_both:
        return np.minimum(a[0], b[0]), a[1] + b[1]
    return a[0] + b[0], np.minimum(a[1], b[1])
