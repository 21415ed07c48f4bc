"""All that happens to an env's programs between reading its source and using them."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.analysis import Analysis, Programs
from torchrl_ext.envs.compiled.checks.comparison import Comparison, one_row
from torchrl_ext.envs.compiled.checks.real_env import Arrays, RealEnv
from torchrl_ext.envs.compiled.checks.steering import Steering
from torchrl_ext.envs.compiled.checks.trial import Trial, joined, taken
from torchrl_ext.envs.compiled.errors import Disagreement, Reason, Refusal
from torchrl_ext.envs.compiled.graph.program import FAULT, INTEGERS, Fault, Key
from torchrl_ext.envs.compiled.state.rows import Misfit

MAX_TRIALS = 24
LONG_WORK, ALL_WORK = 400_000, 1_000_000  # To reach the ends of episodes, in one trial and in all.
MAX_LEFT = 0.05  # The share of a trial's steps that may be left to the real env.
PLAYED_ROWS = {"start": 16, "reset": 32, "step": 128}  # Compared, beside those of each branch.


def tried(
    analysis: Analysis, read: Callable[[], Programs], bounds: dict[Key, Any], initial: Arrays
) -> tuple[Programs, Trial]:
    """Programs whose loops and sizes are those that random play needs."""
    work = ALL_WORK
    for _ in range(MAX_TRIALS):
        programs = read()
        trial = Trial(programs, analysis.facts, bounds, initial, min(work, LONG_WORK))
        work -= trial.work
        if not trial.has_learnt:
            break
    return programs, trial


def steered(programs: Programs, trial: Trial) -> dict[str, Arrays]:
    """The rows to compare. A branch that none of them takes is left to the real env."""
    found = {}
    for name, sample in trial.samples.items():
        if not sample.inputs:
            continue
        program, played = getattr(programs, name), joined(sample.inputs)
        steering = Steering(trial, name, programs.before if name == "start" else programs.layout)
        some = trial.rng.permutation(len(played[INTEGERS]))[: PLAYED_ROWS[name]]
        found[name] = joined([taken(played, some), *steering.examples])
        text = "This branch could not be compared with the real env"
        for key in steering.missed:
            program.faults += (Fault(flag, key[0], text) for flag in program.branches[key])
    return found


def check_faults(comparison: Comparison, real: RealEnv, trial: Trial, name: str) -> None:
    """Refuse an env that would mostly run in Python. One that can only fail raises its error."""
    sample, program = trial.samples[name], comparison.program
    left, errors = {}, []
    for i, count in sample.faults.most_common():
        outputs = {
            key: np.zeros((1, *shape), dtype) for key, (shape, dtype) in program.outputs.items()
        }
        try:
            with quietly():
                comparison.run_really(one_row(sample.examples[i], 0), outputs)
            real.check_unchanged()
            left[i] = count
        except Misfit as misfit:
            fault = program.faults[i]
            text = (
                f"{fault.text}, so the real env would make that step. There, {misfit}. Write "
                "this line with plain arithmetic, on arrays of a fixed size."
            )
            raise Refusal.of(Reason(fault.line, text)) from None
        except Exception as error:
            errors.append(error)
    if sum(left.values()) > MAX_LEFT * sample.runs:
        fault = program.faults[next(iter(left))]
        text = f"{fault.text}, in {next(iter(left.values())) / sample.runs:.0%} of random play."
        raise Refusal.of(Reason(fault.line, f"{text} Only the real env can compute that."))
    if errors and not program.writes:
        raise errors[0]


def compare(comparison: Comparison, inputs: Arrays, outputs: Arrays) -> None:
    with quietly():
        for row in np.flatnonzero(~outputs[FAULT][:, 0]).tolist():
            if problem := comparison.difference(one_row(inputs, row), one_row(outputs, row)):
                raise Disagreement(
                    f"This env cannot be compiled, as the result would differ. {problem} It may "
                    "use something that the compiler cannot see. Use make_env for it."
                )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """These steps are no part of any episode, so what the env says in them would mislead."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        yield
