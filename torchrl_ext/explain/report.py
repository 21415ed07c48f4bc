"""The text of the report."""

from __future__ import annotations

from collections.abc import Iterator

from torchrl_ext.explain.edits import Edit, find_edits
from torchrl_ext.explain.plans import Subject, obstacles_of, subjects_of
from torchrl_ext.explain.process import Run
from torchrl_ext.explain.profiler import RATE
from torchrl_ext.explain.samples import examine
from torchrl_ext.explain.shares import tabulate
from torchrl_ext.explain.unfused import Unfused

MAX_EDITS = 3
MIN_EDIT_PERCENT = 2  # Of the time after imports and set-up.


def report(run: Run) -> str:
    """Where the time went, every plan with its obstacles, and the edits that would gain most."""
    return "\n".join(_lines(run))


def _lines(run: Run) -> Iterator[str]:
    samples = [examine(stack, count) for stack, count in run.stacks.items()]
    subjects, unfused = subjects_of(run.entries), Unfused(samples)
    total = sum(sample.count for sample in samples)
    steady = sum(sample.count for sample in samples if sample.is_steady)

    ending = "was stopped at the time limit" if run.timed_out else f"ended with status {run.status}"
    yield f"The script {ending}."
    yield ""
    if run.failure:
        yield f"There are no times, as py-spy could not read the script's process: {run.failure}"
        yield "On macOS, use sudo. In a container, add the capability SYS_PTRACE."
    elif not total:
        yield "It ended before the profiler had taken a sample."
    else:
        yield f"Where the time went ({total / RATE:.1f} s, {total:,} samples)"
        for row in tabulate(samples, subjects, unfused):
            yield f"  {row.percent:3}%  {row.samples / RATE:6.1f} s  {row.title}"
        if 2 * steady < total:
            yield "  Imports and set-up come only once. A longer run says more about the rest."
    yield ""
    yield from _plans(subjects)
    if steady:
        yield ""
        yield from _edits(find_edits(samples, subjects, unfused), steady)


def _plans(subjects: list[Subject]) -> Iterator[str]:
    yield "Plans"
    if not subjects:
        yield "  No collector or fused function of torchrl_ext has run."
    for subject in subjects:
        for plan in subject.plans:
            compiled = ", compiled" if plan.compiled else ", not compiled"
            yield f"  {subject.title}: {plan.path}{'' if plan.path == 'stock' else compiled}"
            yield from (f"    - {part}" for part in obstacles_of(plan))


def _edits(edits: list[Edit], steady: int) -> Iterator[str]:
    edits = [edit for edit in edits if 100 * edit.samples >= MIN_EDIT_PERCENT * steady]
    yield "The edit that would gain most"
    if not edits:
        yield "  None was found. See docs/not-fast.md, under 'Fused, and still slow'."
    for rank, edit in enumerate(edits[:MAX_EDITS]):
        if rank == 1:
            yield "After that"
        yield f"  {edit.text}"
        yield f"    It bears on {edit.samples / steady:.0%} of the time after imports and set-up."
